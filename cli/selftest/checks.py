"""What each rank does in each check. A check raises if the hardware breaks an assumption."""

import contextlib
import copy
import io
import json
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hetccl.bootstrap.rendezvous import Gather
from hetccl.cli.bench import measure, sweep
from hetccl.cli.doctor.checks import examine
from hetccl.cli.doctor.findings import Severity
from hetccl.communicator import Communicator, group_of
from hetccl.device import use_in_torch
from hetccl.engine.errors import HetcclError, PeerLostError, VendorError
from hetccl.training import local_device
from hetccl.training.drift import checksum

_ELEMENTS = 1 << 18
_ROUNDS = 100
_ALLOCATED_BYTES = 64 << 20


class CheckError(HetcclError):
    """A result was wrong."""


class NotApplicableError(HetcclError):
    """This job cannot show what the check claims."""


class Rank(NamedTuple):
    """One rank of one check, in a process of its own."""

    store: Any
    number: int
    size: int
    gather: Gather
    """Goes through the store, and so works whatever has become of the group."""
    timeout: float
    nbytes: int

    @property
    def is_last(self) -> bool:
        return self.number == self.size - 1

    def join(self) -> tuple[Communicator, torch.device]:
        comm = Communicator(self.store, self.number, self.size, timeout=self.timeout)
        return comm, use_in_torch(group_of(comm).device)


def setup(rank: Rank) -> object:
    """The devices, the NICs and the links between hosts work"""
    report = examine(rank.number, rank.gather)
    for finding in report["findings"]:
        if finding["level"] == Severity.FAIL:
            raise CheckError(f"{finding['subject']}: {finding['text']}; {finding['fix']}")
    return report["findings"]


def collectives(rank: Rank) -> object:
    """Every collective is right, on small and large arrays"""
    return _bench(rank, [*sweep.COLLECTIVES], ["float"], ["sum"], [4096, rank.nbytes])


def reductions(rank: Rank) -> object:
    """Every type and operation is reduced correctly"""
    _bench(rank, ["all_reduce"], [*sweep.TYPES], [*sweep.OPS], [min(rank.nbytes, _ELEMENTS)])
    return None


def compression(rank: Rank) -> object:
    """Sums that cross as int8 are within their error bound"""
    with rank.join()[0] as comm:
        islands = len(group_of(comm).topology.islands)
        comm.barrier()
    if islands == 1:
        raise NotApplicableError("there is no border; add a vendor, as in --vendors nvidia,cpu")
    kinds, nbytes = ["all_reduce", "reduce_scatter"], max(rank.nbytes, 4 * _ELEMENTS)
    return _bench(rank, kinds, ["float"], ["sum"], [nbytes], compress="int8")


def ordering(rank: Rank) -> None:
    """Results are right with no wait by the host between calls"""
    comm, device = rank.join()
    base = _pattern(device)
    wrong = torch.zeros((), dtype=torch.int64, device=device)
    for number in range(_ROUNDS):
        x = (base + number) * (rank.number + 1)
        comm.all_reduce(x)
        wrong += (x != (base + number) * (rank.size * (rank.size + 1) // 2)).sum()
    comm.barrier()
    _require(not int(wrong), f"{int(wrong)} elements were stale or wrong")


def late_peer(rank: Rank) -> None:
    """Memory can be allocated while a stream waits for a late peer"""
    comm, device = rank.join()
    x = _pattern(device)
    comm.all_reduce(x.clone()).synchronize()
    work = None if rank.is_last else comm.all_reduce(x, op="max", async_op=True)
    torch.empty(_ALLOCATED_BYTES, dtype=torch.uint8, device=device)
    rank.gather("allocated", None)
    (work or comm.all_reduce(x, op="max")).synchronize()
    _require(torch.equal(x, _pattern(device)), "the result was wrong")


def abort(rank: Rank) -> None:
    """An abort ends a stuck collective, and frees the device"""
    comm, device = rank.join()
    x = _pattern(device)
    comm.all_reduce(x).synchronize()
    work = None if rank.is_last else comm.all_reduce(x, async_op=True)
    rank.gather("called", None)
    if work is None:
        comm.abort()
    else:
        _require_loss(work.synchronize)
    comm.close()
    _require_working(device)


def death(rank: Rank) -> None:
    """A killed rank is an error on the others, whose devices go on working"""
    comm, device = rank.join()
    x = _pattern(device)
    comm.all_reduce(x).synchronize()
    rank.gather("connected", None)
    if rank.is_last:  # It lives long enough to say that it has come this far.
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return
    _require_loss(lambda: comm.all_reduce(x).synchronize())
    comm.close()
    _require_working(device)


def training(rank: Rank) -> None:
    """DDP's gradients equal one process's, with the same bits on all ranks"""
    timeout = timedelta(seconds=rank.timeout)
    dist.init_process_group("hetccl", None, timeout, rank.size, rank.number, rank.store)
    device = local_device()
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(256, 1024), nn.Tanh(), nn.Linear(1024, 256))
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(alone).to(device))
    rows = torch.randn(rank.size, 8, 256)
    alone(rows).square().mean().backward()
    ddp(rows[rank.number].to(device)).square().mean().backward()
    got, want = (
        torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
        for model in (ddp, alone)
    )
    error = float((got.cpu() - want).norm() / want.norm())
    sums = rank.gather("checksums", [int(checksum(got)), int(checksum(got.cpu()))])
    _require(error < 0.01, f"the gradient is off by {error:.1%}")  # Devices may use TF32.
    _require(len({on_host for _, on_host in sums}) == 1, "the ranks' gradients differ")
    _require(all(a == b for a, b in sums), "64-bit arithmetic on a device does not wrap")


CHECKS: list[Callable[[Rank], object]] = [
    setup,
    collectives,
    reductions,
    compression,
    ordering,
    late_peer,
    abort,
    death,
    training,
]
"""Each one's docstring is its line in the output. What it returns goes into the report."""


def _bench(
    rank: Rank, kinds: list[str], types: list[str], ops: list[str], sizes: list[int], **more: Any
) -> object:
    """Runs `hetccl bench`. Rank 0 returns its document."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = Path(folder, "bench.json")
        cases = sweep.Sweep(
            kinds, types, ops, 0, sizes, 3, 1, 1, None, rank.timeout, output_file=path, **more
        )
        wrong = measure.run_rank(cases, True, rank.store, rank.number, rank.size)
        _require(not wrong, f"{wrong} elements were wrong; `hetccl bench` shows which call")
        return json.loads(path.read_text()) if rank.number == 0 else None


def _pattern(device: torch.device) -> Tensor:
    """Whole numbers, so that their sums are exact in any order."""
    return (torch.arange(_ELEMENTS, dtype=torch.int32) % 251).to(device)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise CheckError(problem)


def _require_loss(call: Callable[[], object]) -> None:
    with contextlib.suppress(PeerLostError, VendorError):
        call()
        raise CheckError("a collective succeeded without one of its ranks")


def _require_working(device: torch.device) -> None:
    doubled = (2 * _pattern(device)).cpu()
    _require(torch.equal(doubled, 2 * _pattern(doubled.device)), "the device computes wrongly")
