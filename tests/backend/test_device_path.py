"""Tensors that live on a device, which emulation with host tensors hides. See fake_device.py."""

import contextlib
import gc
import itertools
import os
import signal
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from definitions import data, tensor
from fake_device import FakeDevice
from jobs import run
from torch.testing import assert_close

import hetccl
from hetccl.node import this_node

COUNT = 60_000


def block(rank):
    return tensor(data(rank, COUNT))


def zeros(device, *shape):
    return device.tensor(torch.zeros(*shape))


def nothing_blocks_the_host(job, device):
    """Every call and wait returns while this rank's stream stands still."""
    size, rank, blocks = job.size, job.rank, [block(r) for r in range(job.size)]
    release, total = device.current_stream().hold(), sum(blocks)

    def mine():
        return device.tensor(blocks[rank])

    dist.all_reduce(summed := mine())
    dist.all_reduce((strided := mine().view(300, -1)).T, async_op=True).wait()
    dist.reduce_scatter_tensor(
        scaled := zeros(device, COUNT // size), mine(), dist._make_nccl_premul_sum(0.5)
    )
    dist.all_gather(gathered := [zeros(device, COUNT) for _ in blocks], mine())
    dist.all_to_all(swapped := [*zeros(device, size, COUNT // size)], [*mine().chunk(size)])
    dist.broadcast(copied := mine(), 1)
    got, own = zeros(device, COUNT), zeros(device, COUNT)
    batch = [(dist.irecv, got, (rank - 1) % size), (dist.isend, mine(), (rank + 1) % size)]
    batch += [(dist.irecv, own, rank), (dist.isend, mine(), rank)]
    for work in dist.batch_isend_irecv([dist.P2POp(*op) for op in batch]):
        work.wait()
    results = [x * 1 for x in (summed, strided.flatten(), scaled, copied, got, own)]
    results += [torch.cat(gathered), torch.cat(swapped)]
    job.meet("all have returned")
    release()
    assert_close(
        [x.cpu() for x in results],
        [
            *(total, total, total.chunk(size)[rank] / 2, blocks[1], blocks[rank - 1], blocks[rank]),
            *(torch.cat(blocks), torch.cat([each.chunk(size)[rank] for each in blocks])),
        ],
    )


def with_a_late_peer(job, name, start):
    """Rank 0 runs `start` as far as it can before the others begin."""
    if job.rank:
        job.await_signal(name)
    result = start()
    job.signal(name)
    return result


def only_the_waiting_stream_waits(job, device):
    def start():
        work = dist.all_reduce((x := device.tensor(block(job.rank))).view(2, -1).T, async_op=True)
        future = work.get_future().then(lambda done: done.value()[0].T.flatten() / 2)
        with device.stream(device.Stream()) as waiter:
            work.wait()
            doubled = x * 2
        device.current_stream().synchronize()
        assert job.rank or not (work.is_completed() or waiter.is_idle())
        return future.wait() * 4, doubled, waiter

    chained, doubled, waiter = with_a_late_peer(job, "waiting", start)
    device.current_stream().wait_stream(waiter)
    total = sum(block(rank) for rank in range(job.size))
    assert_close([chained.cpu(), doubled.cpu()], [2 * total, 2 * total])


def memory_outlives_the_callers_references(job, device):
    def start():
        x, out = device.tensor(block(job.rank)), zeros(device, job.size, COUNT)
        alive = weakref.ref(x.block)
        work = dist.all_gather_into_tensor(out, x, async_op=True)
        # These are copied out on other streams, after the caller has let go of them.
        dist.all_gather([zeros(device, COUNT) for _ in out], x * 1, async_op=True)
        dist.all_reduce(zeros(device, 8, 8).T, async_op=True)
        dist.isend(x * 1, job.rank)
        receives = [
            dist.irecv(zeros(device, COUNT), job.rank),
            dist.irecv(zeros(device, 2, 2).T, (job.rank - 1) % job.size),
        ]
        dist.isend(zeros(device, 4), (job.rank + 1) % job.size)
        with device.stream(device.Stream()):
            while receives:
                receives.pop().wait()
        work.wait()
        del x, work
        gc.collect()
        assert job.rank or alive()
        return out, alive

    out, alive = with_a_late_peer(job, "dropped", start)
    assert_close(out.cpu(), torch.stack([block(rank) for rank in range(job.size)]))
    for _ in range(4):
        dist.group.WORLD.barrier().wait()
    assert not alive()


def host_tensors_and_any_source(job, device):
    dist.all_reduce(x := block(job.rank), async_op=True).get_future().wait()
    assert_close(x, sum(block(rank) for rank in range(job.size)))
    dist.all_gather_object(names := [None] * job.size, f"rank {job.rank}")
    assert names == [f"rank {rank}" for rank in range(job.size)]
    with device.stream(device.Stream()):
        release = device.current_stream().hold()
        work = dist.irecv(got := zeros(device, 2, COUNT // 2).T)
        future = work.get_future()
        release()
        dist.send(device.tensor(block(job.rank)), (job.rank + 1) % job.size)
        assert_close(future.wait()[0].cpu().flatten(), block((job.rank - 1) % job.size))
        assert got is future.value()[0]


def spilled_messages(job, device):
    """With no parcel, and more tags than streams."""
    source, target, tags = (job.rank - 1) % job.size, (job.rank + 1) % job.size, range(1, 12)
    this_node().device.parcels.take = lambda *_: None
    outs = [zeros(device, COUNT) for _ in tags]
    futures = [dist.irecv(x, source, tag=t).get_future() for t, x in zip(tags, outs, strict=True)]
    for tag in reversed(tags):
        dist.isend(device.tensor(block(job.rank)) * tag, target, tag=tag)
    for tag, future in zip(tags, futures, strict=True):
        assert_close(future.wait()[0].cpu(), block(source) * tag)
    dist.group.WORLD.barrier().wait()


def _device_path(job):
    device = FakeDevice(job.vendor)
    job.init_torch()
    assert dist.group.WORLD._device_types[0].type == device.device.type
    for check in (
        nothing_blocks_the_host,
        only_the_waiting_stream_waits,
        memory_outlives_the_callers_references,
        host_tensors_and_any_source,
        spilled_messages,
    ):
        check(job, device)
        assert not device.faults, (check, device.faults)
    dist.destroy_process_group()


@pytest.mark.parametrize("layout", ["nvidia:2", "amd:2,ascend:1"])
def test_streams_futures_and_memory(layout):
    run(layout, _device_path)


def _backward(job, how):
    device = FakeDevice(job.vendor)
    job.init_torch(3600)
    weight, steps = torch.ones(1, requires_grad=True), itertools.count(1)

    def reduce_bucket(_):
        how(dist.all_reduce(device.tensor(block(job.rank)), async_op=True))
        job.signal(f"started {job.rank} {next(steps)}")

    weight.register_hook(reduce_bucket)
    weight.sum().backward()
    if job.rank == 1:
        job.await_signal("started 0 2")
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(hetccl.PeerLostError, match="rank 1 died"):
        weight.sum().backward()


def _wait(work):
    work.wait()


def _chain(work):
    work.get_future().then(lambda done: done.value()[0] / 2)


@pytest.mark.parametrize("how", [_wait, _chain])
def test_backward_raises_what_the_device_finds_after_the_last_call(how):
    run("nvidia:1,amd:1", _backward, how, may_die=[1])


def _unanswered_receive(job, spills):
    device = FakeDevice(job.vendor)
    job.init_torch()
    if job.rank == 1:
        with contextlib.suppress(hetccl.DeadlineError):
            dist.group.WORLD.barrier().wait()
        return job.await_signal("raised")
    if spills:
        this_node().device.parcels.take = lambda *_: None
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    with device.stream(device.Stream()):
        dist.irecv(zeros(device, COUNT), 1).wait()
    with pytest.raises(hetccl.DeadlineError):
        dist.group.WORLD.barrier().wait()
    job.signal("raised")


@pytest.mark.parametrize("spills", [False, True])
def test_barrier_raises_for_a_receive_that_only_a_stream_waited_for(spills):
    run("nvidia:1,amd:1", _unanswered_receive, spills)
