"""Checks compressed sums against the documented error bound, on any device."""

import math
import zlib

import torch

COUNT = 150_001
STEP = {"int8": 1 / 125, "bf16": 2**-8}
"""The error of one rounding: of the largest magnitude within 127 elements, or of the element."""


def input_of(rank, count=COUNT, dtype=torch.float32):
    """Its magnitude changes by five orders along the array, so one scale for all would fail."""
    generator = torch.Generator().manual_seed(rank)
    noise = torch.randn(count, generator=generator)
    return (noise * torch.logspace(-3, 2, count)).to(dtype)


def assert_within_bound(got, inputs, compress, islands, part=slice(None), divisor=1):
    exact = sum(x.double() for x in inputs)
    reach = sum(x.double().abs() for x in inputs)
    if compress == "int8":
        reach = torch.nn.functional.max_pool1d(reach[None], 255, 1, 127)[0]
    rounding = len(inputs) * torch.finfo(got.dtype).eps
    bound = (islands * STEP[compress] + rounding) * reach * 1.02
    error = (got.cpu().double() * divisor - exact[part]).abs()
    assert (error <= bound[part]).all()
    return error / reach[part]


def digest(x):
    return zlib.crc32(x.cpu().view(torch.uint8).numpy())


def check_compression(job, islands, device="cpu"):
    """Returns digests of the all-reduces' results, which must be the same on every rank."""
    comm, ranks, digests = job.comm(), range(job.size), []
    cases = [("int8", dtype, "sum") for dtype in (torch.float32, torch.bfloat16)]
    cases += [("int8", torch.float16, "avg"), ("bf16", torch.float32, "avg")]
    for compress, dtype, op in cases:
        divisor = job.size if op == "avg" else 1
        inputs = [input_of(rank, dtype=dtype) for rank in ranks]
        comm.all_reduce(x := inputs[job.rank].clone().to(device), op, compress=compress)
        errors = assert_within_bound(x, inputs, compress, islands, divisor=divisor)
        assert errors.mean() > 1e-4  # So it was rounded.
        digests.append(digest(x))

        block = COUNT // job.size
        x, out = inputs[job.rank][: block * job.size].to(device), x[:block].clone()
        comm.reduce_scatter(out, x, op, compress=compress)
        own = slice(job.rank * block, (job.rank + 1) * block)
        # A chunk packs runs from several ranks' blocks, and one block of 128 may span two.
        inner = slice(own.start + 128, own.stop - 128)
        assert_within_bound(out[128:-128], inputs, compress, islands, inner, divisor)
        assert torch.equal(x.cpu(), inputs[job.rank][: len(x)])

    for compress in STEP:
        x = input_of(job.rank)
        specials = {5: math.inf, 70_000: -math.inf, COUNT - 1: math.nan}
        for number, (place, value) in enumerate(specials.items()):
            x[place] = value if job.rank == number % job.size else 0
        x[9] = {0: math.inf, job.size - 1: -math.inf}.get(job.rank, 0)
        comm.all_reduce(x := x.to(device), compress=compress)
        digests.append(digest(x))
        x = x.cpu()
        assert (~x.isfinite()).nonzero().flatten().tolist() == [5, 9, 70_000, COUNT - 1]
        assert x[[5, 70_000]].tolist() == [math.inf, -math.inf] and x[[9, -1]].isnan().all()
    comm.barrier()
    return digests
