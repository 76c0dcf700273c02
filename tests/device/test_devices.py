"""The rules for devices, on emulated device memory, which the host cannot touch."""

import gc
import os
import signal
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
from support.definitions import data, reduced
from support.emulated import Device
from support.gpu_jobs import MANY_QUEUES
from support.jobs import patch, ranks_of, run

import hetccl
from hetccl.communicator import group_of
from hetccl.core.process import this_process
from hetccl.device import streams
from hetccl.engine import pool
from hetccl.engine.datatypes import FLOAT32, Op
from hetccl.engine.schedule import Exchange
from hetccl.topology.collective import Collective, Kind

COUNT = 4 << 20
S = 4 * COUNT
layouts = pytest.mark.parametrize(
    "layout", ["nvidia:2", "ascend:2", "nvidia:2,amd:2", "amd:1,ascend:1"]
)


def _ordering(job):
    comm, device = job.comm(), Device(job)
    source, x, result = (device.array(data(job.rank, 300_001) * k) for k in (1, 0, 0))
    device.hold()
    x.assign(source)
    work = comm.all_reduce(x)
    result.assign(x)
    assert not work.done()
    assert not device.emulator.is_idle(device.stream)
    job.meet("all have returned")
    device.release()
    assert (result.get() == reduced(job.size, 300_001)).all()
    work.synchronize()


@layouts
def test_a_call_returns_before_the_device_runs_it_in_stream_order(layout):
    run(layout, _ordering)


def _transfers(job):
    comm, device, other = job.comm(), Device(job), 1 - job.rank
    for count in (1000, 15_000_000):
        source, x, got, result = (
            device.array(np.resize(data(job.rank, 1009), count) * k) for k in (1, 0, 0, 0)
        )
        device.hold()
        x.assign(source)
        works = [comm.recv(got, other, async_op=True), comm.send(x, other, async_op=True)]
        for work in works:
            work.wait()
        result.assign(got)
        assert not any(work.done() for work in works)
        job.meet(f"all have returned {count}")
        device.release()
        assert (result.get() == np.resize(data(other, 1009), count)).all()


@pytest.mark.parametrize("layout", ["nvidia:2", "amd:1,ascend:1"])
def test_sends_and_receives_are_ordered_on_the_stream_too(layout):
    run(layout, _transfers)


def _holding(job):
    comm, device = job.comm(), Device(job)
    x = device.array(data(job.rank, 1000))
    alive = weakref.ref(x)
    device.hold()
    comm.all_reduce(x)
    del x
    gc.collect()
    assert alive()
    device.release()
    for _ in range(3):
        comm.barrier()
    assert not alive()


@layouts
def test_arrays_are_held_until_the_device_is_done(layout):
    run(layout, _holding)


def _deep_queue(job):
    comm, device = job.comm(), Device(job)
    x = device.array(np.arange(5) + job.rank)
    for _ in range(600):
        work = comm.all_reduce(x, "max")
    work.synchronize()
    assert (x.get() == np.arange(5) + job.size - 1).all()


@layouts
def test_the_host_can_run_far_ahead_of_the_device(layout):
    run(layout, _deep_queue)


def _count(job):
    comm, device = job.comm(), Device(job)
    x = device.array(data(job.rank, COUNT))
    device.emulator.reset_counters()
    comm.all_reduce(x).synchronize()
    counters = device.emulator.counters()
    assert (x.get() == reduced(job.size, COUNT)).all()
    call = Collective(Kind.ALL_REDUCE, FLOAT32, COUNT, Op.SUM, alias=0)
    compiled = group_of(comm).plans.compiled(call)
    # The emulation does not count the calls that open and close a batch, and HCCL's is one call.
    uncounted = 3 if os.environ["HETCCL_VENDOR"] == "ascend" else 2
    batches = sum(isinstance(step, Exchange) for step in compiled.stream)
    # On Ascend, each of the three streams that wait for a flag first subscribes its thread.
    subscriptions = 3 if os.environ["HETCCL_VENDOR"] == "ascend" else 0
    return counters, compiled.calls - uncounted * batches + subscriptions


@pytest.mark.parametrize("layout", ["nvidia:2,amd:2", "ascend:2,amd:2"])
def test_the_vendors_reduce_and_the_stages_overlap(layout):
    for counters, planned_calls in run(layout, _count):
        # S inside the island, and a cell for each border rank of the half that it finishes.
        assert counters.library_reduced == pytest.approx(S + S // 2, rel=1e-3)
        assert counters.elementwise_reduced == 0
        assert counters.bytes_to_host == counters.bytes_to_device == S // 2
        assert counters.first["to_host"] < counters.first["spread"] < counters.last["reduce"]
        assert counters.first["to_device"] < counters.last["to_host"]
        assert planned_calls - 3 <= counters.calls <= planned_calls
        assert counters.threads == 1


def test_one_rank_islands_reduce_on_their_devices():
    for counters, _ in run("nvidia:1,ascend:1", _count):
        assert counters.elementwise_reduced == S // 2
        assert counters.bytes_to_host == counters.bytes_to_device == S


def test_one_island_is_just_the_vendors_call():
    for counters, _ in run("amd:3", _count):
        assert counters.library_reduced == S
        assert counters.bytes_to_host == counters.bytes_to_device == counters.bytes_on_device == 0
        assert counters.calls <= 6


def _capture(job):
    comm, device = job.comm(), Device(job)
    x = device.array(np.ones(3))
    device.emulator.begin_capture(device.stream)
    with pytest.raises(hetccl.UsageError, match="cannot be captured in a graph"):
        comm.all_reduce(x)
    device.emulator.end_capture(device.stream)
    comm.all_reduce(x).synchronize()
    assert (x.get() == job.size).all()


@layouts
def test_graph_capture_is_refused(layout):
    run(layout, _capture)


def _repeated(job):
    comm = job.comm()
    plans, x = group_of(comm).plans, np.full(1 << 18, job.rank, "float32")
    assert plans.may_change
    comm.all_reduce(x, "max")
    patch(plans, "compiled", mock.Mock(wraps=plans.compiled))
    comm.all_reduce(x, "max")
    assert not plans.compiled.called
    this_process().connections.links.rdma_changes += 1
    comm.all_reduce(x, "max")
    assert plans.compiled.called
    comm.all_reduce(x, "max")
    plans.compiled.reset_mock()
    comm.all_reduce(x, "max")
    assert not plans.compiled.called and (x == job.size - 1).all()


def test_a_repeated_call_looks_for_its_plan_only_after_a_change():
    ranks = ranks_of("nvidia@a,nvidia@b,amd@c")
    run([rank | {"HETCCL_FIXED_SHARES": "1"} for rank in ranks], _repeated)


def _late_error(job):
    comm, device = job.comm(3600), Device(job)
    x = device.array(np.ones(200_000 + (job.rank == 1)))
    with pytest.raises(hetccl.MismatchError, match=r"rank 1 called all_reduce\(float64\[200001"):
        comm.all_reduce(x).synchronize()
    device.emulator.synchronize(device.stream, 30)
    with pytest.raises(hetccl.MismatchError):
        comm.all_reduce(x)


@layouts
def test_a_mismatch_frees_the_stream_and_raises_at_the_next_call(layout):
    run(layout, _late_error)


def _fault(job):
    comm, device = job.comm(3600), Device(job)
    x = device.array(np.ones(200_000))
    device.hold()
    if job.rank == 1:
        device.emulator.fault(device.stream)
    work = comm.all_reduce(x, async_op=True)
    job.meet("all have called")
    device.release()
    with pytest.raises(hetccl.VendorError, match=r"rank 1: its device has faulted.*emulated fault"):
        work.synchronize()
    job.meet("all have raised")


@layouts
def test_a_device_fault_is_reported_as_itself(layout):
    run(layout, _fault)


def _fault_with_a_full_queue(job):
    comm, device = job.comm(3600), Device(job)
    x = device.array(np.ones(3))
    device.hold()
    device.emulator.fault(device.stream)
    with mock.patch.object(streams, "_MAX_IN_FLIGHT", 4):
        while len(group_of(comm).vendor_comms.streams.collectives.unfinished()) < 4:
            comm.all_reduce(x, async_op=True)
        threading.Timer(0.2, device.release).start()  # By then the next call is waiting for room.
        with pytest.raises(hetccl.VendorError, match="emulated fault"):
            comm.all_reduce(x, async_op=True)


def test_a_device_fault_ends_the_wait_for_room_on_the_stream():
    run("nvidia:1", _fault_with_a_full_queue)


def _with_concurrent_streams(layout):
    """A test of overlap needs a hardware queue for each stream, whatever the suite runs with."""
    return [rank | MANY_QUEUES for rank in ranks_of(layout)]


def _sends_from_two_streams(job):
    comm, first, second = job.comm(), Device(job), Device(job)
    x, y = first.array(data(job.rank, 1000)), second.array(data(job.rank, 1000))
    if job.rank == 0:
        comm.recv(x, 1)
        comm.send(x, 2)
        comm.send(y, 1)
    else:
        comm.recv(x, 0)
    if job.rank == 1:
        comm.send(x, 0)
    assert (x.get() == data(0, 1000)).all()
    comm.barrier()


def test_a_send_does_not_wait_for_the_stream_of_an_earlier_one():
    run(_with_concurrent_streams("nvidia:2,amd:1"), _sends_from_two_streams)


def _crossing_groups(job):
    """The last stage of a pipeline meets the first only after its own stage's collective."""
    comm, device = job.comm(), Device(job)
    ends, stage = comm.subgroup([0, 2]), comm.subgroup([0, 1])
    shared, own = (device.array(data(job.rank, 200_000)) for _ in range(2))
    if job.rank == 2:
        comm.recv(own, 0)
        assert (own.get() == reduced(2, 200_000)).all()
    pending = ends and ends.all_reduce(shared, async_op=True)
    if stage:
        stage.all_reduce(own)
    if job.rank == 0:
        comm.send(own, 2)
    if pending:
        pending.wait()
        assert (shared.get() == data(0, 200_000) + data(2, 200_000)).all()
    comm.barrier()


def test_a_group_does_not_queue_behind_another():
    run(_with_concurrent_streams("nvidia:2,amd:1"), _crossing_groups)


def _one_failure_among_groups(job):
    comm, device = job.comm(), Device(job)
    doomed = comm.subgroup(range(job.size))
    x, y = (device.array(data(job.rank, COUNT)) for _ in range(2))
    device.hold()
    failing = doomed.all_reduce(x, async_op=True)
    work = comm.all_reduce(y, async_op=True)
    job.meet("all have called")
    doomed.abort()
    device.release()
    with pytest.raises(hetccl.PeerLostError):
        failing.synchronize()
    work.synchronize()
    assert (y.get() == reduced(job.size, COUNT)).all()
    comm.barrier()


@layouts
def test_a_groups_failure_leaves_the_work_of_the_others_alone(layout):
    run(layout, _one_failure_among_groups)


def _sender_runs_ahead(job):
    comm, device, count, messages = job.comm(), Device(job), 4 << 20, 12
    buffers = this_process().device.buffers
    x = device.array(data(0, count) * (job.rank == 0))
    with (
        mock.patch.multiple(pool, MIN_OVERFLOW=32 << 20, OVERFLOW=32 << 20),
        mock.patch.object(buffers, "pin_overflow", wraps=buffers.pin_overflow) as pin,
    ):
        if job.rank:
            job.await_signal("sent 4")  # Three fit the pool, and two the overflow.
        for index in range(messages):
            comm.recv(x, 0) if job.rank else comm.send(x, 1)
            job.signal(f"sent {index}")
        assert (x.get() == data(0, count)).all()
    assert pin.call_count == 1 or job.rank
    comm.barrier()


def test_a_sender_that_runs_ahead_pins_a_bounded_amount_of_memory():
    run("nvidia:1,amd:1", _sender_runs_ahead)


def _dies_in_the_library(job):
    comm, device = job.comm(3600), Device(job)
    x = device.array(np.ones(200_000))
    device.hold()
    comm.all_reduce(x)
    job.meet("all have voted")
    if job.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    device.release()
    device.emulator.synchronize(device.stream, 20)  # The caller does nothing to help.
    with pytest.raises(hetccl.PeerLostError, match="rank 1 died"):
        comm.all_reduce(x)


@layouts
def test_a_death_frees_the_streams_of_the_others(layout):
    run(layout, _dies_in_the_library, may_die=[1])


def _aborted(job):
    comm, device = job.comm(), Device(job)
    x = device.array(data(job.rank, COUNT))
    if job.rank == 0:
        comm.all_reduce(x)  # The caller's stream now waits for work that will be dropped.
        comm.abort()
        assert x.get().size == COUNT
    job.meet("released")


def test_on_ascend_the_callers_stream_goes_on_after_an_abort():
    run("ascend:2", _aborted)
