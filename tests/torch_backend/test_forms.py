"""The coalesced, functional, object and sparse forms, and PREMUL_SUM."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support.definitions import data, tensor
from support.jobs import run
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.testing import assert_close

import hetccl

SIZE = 3
OPS = torch.ops._c10d_functional


def block(rank, count=6):
    return tensor(data(rank, count))


def total(count=6):
    return sum(block(rank, count) for rank in range(SIZE))


def joined(count=6):
    return torch.cat([block(rank, count) for rank in range(SIZE)])


def premul_sum(rank):
    weighted = sum(block(source) * (source + 0.5) for source in range(SIZE))
    for factor in (rank + 0.5, torch.tensor([rank + 0.5])):
        op = dist._make_nccl_premul_sum(factor)
        dist.all_reduce(x := block(rank), op)
        assert_close(x, weighted)
        dist.reduce(x := block(rank), 1, op)
        assert_close(x, weighted if rank == 1 else block(rank))
        dist.reduce_scatter_tensor(out := torch.zeros(2), x := block(rank), op)
        assert_close((out, x), (weighted.split(2)[rank], block(rank)))
        dist.reduce_scatter(out := torch.zeros(rank + 1), [*x.split([1, 2, 3])], op)
        assert_close((out, x), (weighted.split([1, 2, 3])[rank], block(rank)))
    with pytest.raises(hetccl.UsageError, match="PREMUL_SUM is for floating-point tensors"):
        dist.all_reduce(torch.ones(2, dtype=torch.int64), op)


def coalesced(rank):
    counts = (6, 3)
    for device in (None, torch.device("cpu")):
        xs = [block(rank, count) for count in counts]
        with _coalescing_manager(device=device, async_ops=True) as gathers:
            for out, x in zip(wholes := [torch.zeros(n * SIZE) for n in counts], xs, strict=True):
                dist.all_gather_into_tensor(out, x)
        gathers.wait()
        assert_close(wholes, [joined(count) for count in counts])
        with _coalescing_manager(device=device):
            for out, x in zip(parts := [torch.zeros(n // SIZE) for n in counts], xs, strict=True):
                dist.reduce_scatter_tensor(out, x)
        assert_close(parts, [total(count).chunk(SIZE)[rank] for count in counts])
        with _coalescing_manager(device=device):
            for x in xs:
                dist.all_reduce(x)
        assert_close(xs, [total(count) for count in counts])
    with _coalescing_manager(device=torch.device("cpu")):
        dist.irecv(out := torch.zeros(6), (rank - 1) % SIZE)
        dist.isend(block(rank), (rank + 1) % SIZE)
    assert_close(out, block((rank - 1) % SIZE))

    lists = [[torch.zeros(count) for count in counts] for _ in range(SIZE)]
    dist.all_gather_coalesced(lists, [block(rank, count) for count in counts])
    assert_close(lists, [[block(source, count) for count in counts] for source in range(SIZE)])
    with pytest.raises(hetccl.UsageError, match="for each of 3 ranks, a list like the input"):
        dist.all_gather_coalesced(lists, [block(rank)])


def functional_forms(rank):
    x, name, wait = block(rank), dist.group.WORLD.group_name, OPS.wait_tensor
    mine = total().chunk(SIZE)[rank]
    assert_close(functional.all_reduce(x, "avg", dist.group.WORLD) + 0, total() / SIZE)
    assert_close(wait(OPS.all_reduce_coalesced([x, 2 * x], "sum", name)[1]), 2 * total())
    assert_close(wait(OPS.broadcast(x, 2, name)), block(2))
    assert_close(wait(OPS.all_gather_into_tensor(x, SIZE, name)), joined())
    assert_close(wait(OPS.reduce_scatter_tensor(x, "sum", SIZE, name)), mine)
    shuffled = torch.cat([block(source).chunk(SIZE)[rank] for source in range(SIZE)])
    assert_close(wait(OPS.all_to_all_single(x, [2] * SIZE, [2] * SIZE, name)), shuffled)
    dist.all_gather_object(have_p2p_ops := [None] * SIZE, hasattr(OPS, "batch_p2p_ops"))
    # Gloo's groups must keep working beside ours.
    for group in (name, dist.new_group(backend="gloo").group_name):
        wait(OPS.all_gather_into_tensor_out(x, SIZE, group, out=(out := torch.zeros(18))))
        assert_close(out, joined())
        if all(have_p2p_ops):  # The ranks may differ in their version of torch.
            peers, out = [(rank - 1) % SIZE, (rank + 1) % SIZE], torch.zeros(6)
            got, sent = OPS.batch_p2p_ops(["irecv", "isend"], peers, [4, 4], [out, x], group)
            assert_close((wait(got), wait(sent)), (block(peers[0]), torch.zeros(0)))
    assert_close(x, block(rank))

    gathered = functional.all_gather_tensor_autograd(x.requires_grad_(), 0, dist.group.WORLD)
    (gathered * joined() * (rank + 1)).sum().backward()
    assert_close(x.grad, 6 * block(rank))


def objects(rank):
    def thing(source):
        return {"rank": source, "text": "é" * 1000 * source}

    everything = [thing(source) for source in range(SIZE)]
    dist.broadcast_object_list(held := [thing(rank), rank], 1)
    assert held == [thing(1), 1]
    dist.gather_object(thing(rank), held := [None] * SIZE if rank == 2 else None, 2)
    assert held == (everything if rank == 2 else None)
    dist.scatter_object_list(held := [None], everything if rank == 1 else None, 1)
    assert held == [thing(rank)]
    if rank == 0:
        dist.send_object_list(everything, 2)
    elif rank == 2:
        assert dist.recv_object_list(held := [None] * SIZE, 0) == 0
        assert held == everything


def sparse(rank):
    def entries(source, sparse_dims):
        """Rank 1 has none, and the others have some twice."""
        random, count = torch.Generator().manual_seed(source), (9, 0, 14)[source]
        indices = torch.randint(4, (sparse_dims, count), generator=random)
        values = torch.randn(count, *(5, 4, 3)[sparse_dims:], generator=random)
        return torch.sparse_coo_tensor(indices, values, (5, 4, 3), check_invariants=True)

    for sparse_dims in (1, 2):
        dist.all_reduce(x := entries(rank, sparse_dims), async_op=True).get_future().wait()
        assert_close(x.to_dense(), sum(entries(r, sparse_dims).to_dense() for r in range(SIZE)))
        assert x.is_coalesced()
    dist.all_reduce(x := entries(1, 1))
    assert x._nnz() == 0
    with pytest.raises(hetccl.UsageError, match="sparse tensors can be summed or averaged"):
        dist.all_reduce(x, dist.ReduceOp.MAX)
    with pytest.raises(hetccl.MismatchError, match=r"sparse tensor of rank \d on \S+ is not"):
        dist.all_reduce(entries(rank, 1 + (rank == 2)))


def unwaited(rank):
    before = dist.group.WORLD._get_sequence_number_for_group()
    dist.all_gather(outs := [torch.zeros(6) for _ in range(SIZE)], block(rank), async_op=True)
    dist.all_reduce((x := block(rank).view(2, 3)).T, async_op=True)
    dist.barrier()
    assert_close((torch.cat(outs), x.flatten()), (joined(), total()))
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 3


CHECKS = (premul_sum, coalesced, functional_forms, objects, unwaited, sparse)


def _forms(job):
    job.init_torch()
    for check in CHECKS:
        check(job.rank)


@pytest.mark.parametrize("layout", ["cpu:3", "nvidia:2,ascend:1"])
def test_every_form(layout):
    run(layout, _forms)
