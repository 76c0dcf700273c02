"""Where the bytes of a send and a receive go, on emulated device memory."""

import os
import random
import signal
import threading
from unittest import mock

import numpy as np
import pytest
from support.definitions import data
from support.emulated import Device
from support.gpu_jobs import MANY_QUEUES, ONE_QUEUE
from support.jobs import patch, ranks_of, run, until

import hetccl
from hetccl.communicator import group_of
from hetccl.core.process import this_process
from hetccl.device.buffers import Buffers
from hetccl.engine import pool
from hetccl.engine.errors import VendorError

MIB = 1 << 20


def message(rank, count, index=0):
    return np.resize(data(rank, 1009), count) + np.float32(index)


def empty(device, count):
    return device.array(np.zeros(count, "float32"))


def through_host(device):
    counters = device.emulator.counters()
    return counters.bytes_to_host + counters.bytes_to_device


def on_one_queue(layout):
    return [rank | ONE_QUEUE for rank in ranks_of(layout)]


def _either_first(job, first):
    comm, device = job.comm(), Device(job)
    counts = (1, 16_384, 16_385, 3_000_001, 70_000_000) if job.rank < 2 else ()
    for count in counts:
        x = empty(device, count) if job.rank else device.array(message(0, count))
        if job.rank != first:
            job.await_signal(f"posted {count}")
        work = comm.recv(x, 0) if job.rank else comm.send(x, 1)
        job.signal(f"posted {count}")
        work.synchronize()
        assert (x.get() == message(0, count)).all()
    assert through_host(device) == 0
    assert device.emulator.counters().bytes_on_device == 4 * sum(counts)


@pytest.mark.parametrize(("layout", "first"), [("nvidia:2", 0), ("amd:2,nvidia:1", 1)])
def test_no_byte_goes_through_the_host_inside_an_island(layout, first):
    run(layout, _either_first, first)


def _shuffled(job):
    """Each rank posts all its sends and receives in an order of its own, and waits in another."""
    comm, device, shuffler = job.comm(), Device(job), random.Random(job.rank)
    counts, peers = (3, 20_000, 700_000, 5) * 3, {0, 1, 2} - {job.rank}
    for step in range(4):
        pairs = [(peer, tag) for peer in peers for tag in range(len(counts))]
        got = {(peer, tag): empty(device, counts[tag]) for peer, tag in pairs}
        calls = [(comm.recv, got[peer, tag], peer, tag) for peer, tag in pairs]
        for peer, tag in pairs:
            x = device.array(message(job.rank, counts[tag], step + tag + peer))
            calls.append((comm.send, x, peer, tag))
        shuffler.shuffle(calls)
        job.meet(f"step {step}")
        works = [start(x, peer, tag, async_op=True) for start, x, peer, tag in calls]
        shuffler.shuffle(works)
        for work in works:
            work.wait()
        for (peer, tag), x in got.items():
            assert (x.get() == message(peer, counts[tag], step + tag + job.rank)).all()
    comm.barrier()
    return through_host(device)


def test_ends_that_race_to_post_agree_on_each_buffer():
    assert run(on_one_queue("nvidia:3"), _shuffled) == [0, 0, 0]


def _both_send_first(job, limit):
    comm, device, other, count = job.comm(), Device(job), 1 - job.rank, 5_000_000
    patch(pool, "DEVICE_OVERFLOW", limit)
    buffers = this_process().device.buffers
    patch(buffers, "allocate_shared", allocate := mock.Mock(wraps=buffers.allocate_shared))
    got = [empty(device, count) for _ in range(3)]
    for index in range(3):
        comm.send(device.array(message(job.rank, count, index)), other, async_op=True)
    job.meet("sent")
    for x in got:
        comm.recv(x, other)
    assert all((x.get() == message(other, count, index)).all() for index, x in enumerate(got))
    assert sum(call.args[0] for call in allocate.call_args_list) <= limit
    job.meet("received")
    return through_host(device) // (2 * 4 * count)


@pytest.mark.parametrize(("limit", "by_host"), [(96 * MIB, 0), (32 * MIB, 2), (0, 3)])
def test_both_send_first_and_only_what_exceeds_the_limit_goes_through_the_host(limit, by_host):
    assert run(on_one_queue("nvidia:2"), _both_send_first, limit) == [by_host] * 2


def _long_stream(job):
    comm, device, count = job.comm(), Device(job), 2_000_000
    buffers = this_process().device.buffers
    patch(buffers, "allocate_shared", allocate := mock.Mock(wraps=buffers.allocate_shared))
    x = empty(device, count)
    for index in range(24):
        if job.rank == 0:
            device.emulator.upload(x.address, message(0, count, index).tobytes())
        if job.rank != index // 12:
            job.await_signal(f"posted {index}")
        work = comm.recv(x, 0) if job.rank else comm.send(x, 1)
        job.signal(f"posted {index}")
        work.synchronize()
        assert (x.get() == message(0, count, index)).all()
        job.meet(f"done {index}")
    assert allocate.call_count == 1 and through_host(device) == 0


def test_buffers_come_back_to_whichever_end_has_lent_them():
    run("nvidia:2", _long_stream)


def _refused(job, method):
    def refuse(*_):
        raise VendorError("out of memory")

    if method == "open" and job.rank == 1:
        patch(Buffers, method, refuse)
    comm, device, count = job.comm(), Device(job), 100_000
    patch(Buffers, method, refuse)
    x = empty(device, count) if job.rank else device.array(message(0, count))
    (comm.recv(x, 0) if job.rank else comm.send(x, 1)).synchronize()
    assert (x.get() == message(0, count)).all()
    assert through_host(device) == 4 * count


@pytest.mark.parametrize("method", ["open", "allocate_shared"])
def test_a_device_that_cannot_map_or_allocate_falls_back_on_the_host(method):
    run("nvidia:2", _refused, method)


def _late_copy_of_a_failed_group(job):
    """Rank 0's device writes to rank 1's buffer after their group has failed and been closed."""
    comm, held, device, count = job.comm(), Device(job), Device(job), 100_000
    doomed = comm.subgroup(range(2))
    stale, got = held.array(message(0, count, 1)), empty(device, count)
    if job.rank == 1:
        doomed.recv(stale, 0, async_op=True)
    job.meet("posted")
    if job.rank == 0:
        held.hold()
        doomed.send(stale, 1, async_op=True)
    job.meet("sent")
    doomed.abort()
    doomed.close()
    if job.rank == 1:
        work = comm.recv(got, 0, async_op=True)
    job.meet("posted again")
    if job.rank == 0:
        streams = group_of(doomed).vendor_comms.streams
        comm.send(device.array(message(0, count, 2)), 1).synchronize()
        held.release()
        until(streams.is_idle)
    job.meet("both have landed")
    if job.rank == 1:
        work.wait()
        assert (got.get() == message(0, count, 2)).all()


def test_a_buffer_is_not_used_again_while_a_failed_peer_may_write_to_it():
    run([rank | MANY_QUEUES for rank in ranks_of("nvidia:2")], _late_copy_of_a_failed_group)


def _sender_exits(job):
    comm, device = job.comm(), Device(job)
    if job.rank == 1:
        job.await_signal("exiting")
        comm.recv(x := empty(device, 100), 0)
        assert (x.get() == message(0, 100)).all()
        return job.await_signal("exited")
    comm.send(device.array(message(0, 100)), 1).synchronize()
    exiting = threading.Thread(target=this_process().device.transfer_buffers.await_readers)
    exiting.start()
    exiting.join(0.2)
    assert exiting.is_alive()
    job.signal("exiting")
    exiting.join()
    job.signal("exited")


def test_an_exit_waits_until_the_receiver_has_read_the_senders_buffer():
    run("nvidia:2", _sender_exits)


def _lender_dies(job):
    comm, device = job.comm(3600), Device(job)
    x = empty(device, 100_000)
    if job.rank == 1:
        device.hold()
        comm.send(x, 0)
        os.kill(os.getpid(), signal.SIGKILL)
    until(lambda: group_of(comm).links.mailbox.has_left(1, grace=0))
    with pytest.raises(hetccl.PeerLostError, match=r"rank 1 on \S+ died"):
        comm.recv(x, 1).synchronize()


def test_a_sender_that_dies_with_its_buffer_is_named():
    run("nvidia:2", _lender_dies, may_die=[1])


def _half_sent(job, aborts):
    """The sender's stream stops after half of its copies, while the receiver's host waits."""
    comm, device, count = job.comm(), Device(job), 2 * MIB
    if job.rank == 0:
        runtime, gate, copies = this_process().device.runtime, Device(job), []

        def copy(*arguments, plain=runtime.copy):
            if len(copies) == 4:
                gate.stream = arguments[-1]
                gate.hold()
            copies.append(plain(*arguments))

        patch(runtime, "copy", copy)
        comm.send(device.array(message(0, count)), 1, async_op=True)
        job.await_signal("half has been copied in")
        comm.abort() if aborts else gate.release()
        return job.await_signal("over")

    def watch():
        until(lambda: device.emulator.counters().bytes_to_device == 2 * count)
        until(group_of(comm).vendor_comms.streams.is_idle)  # No stream waits for the other half.
        job.signal("half has been copied in")

    work = comm.recv(x := empty(device, count), 0, async_op=True)
    threading.Thread(target=watch).start()
    if aborts:
        with pytest.raises(hetccl.PeerLostError):
            work.synchronize()
        assert not work.needs_arrays()
    else:
        work.synchronize()
        assert (x.get() == message(0, count)).all()
    job.signal("over")


@pytest.mark.parametrize("aborts", [False, True])
def test_a_receive_that_the_host_waits_for_is_copied_in_as_it_arrives(aborts):
    run(on_one_queue("nvidia:1,amd:1"), _half_sent, aborts)


def _small_send_with_no_room(job):
    comm, device = job.comm(), Device(job)
    x, count = empty(device, 16_384), pool.SMALL_SENDS // (4 * 16_384)
    if job.rank == 0:
        for index in range(count):
            comm.send(device.array(message(0, 16_384, index)), 1, async_op=True)
        comm.send(device.array(message(0, 16_384, count)), 2).synchronize()
    comm.barrier()
    for index in ([], range(count), [count])[job.rank]:
        comm.recv(x, 0).synchronize()
        assert (x.get() == message(0, 16_384, index)).all()
    comm.barrier()


def test_a_small_send_ends_early_even_if_another_peers_messages_fill_the_device_memory():
    run("nvidia:3", _small_send_with_no_room)


def _send_first_with_fragmented_memory(job):
    patch(pool, "DEVICE_OVERFLOW_STEP", MIB)
    patch(pool, "DEVICE_OVERFLOW", 32 * MIB)
    comm, device, other = job.comm(), Device(job), 1 - job.rank
    for mib in range(1, 8):  # Each size leaves an allocation that is too small for the next.
        x, got = device.array(message(job.rank, mib * MIB // 4)), empty(device, mib * MIB // 4)
        send = comm.send(x, other, async_op=True)
        job.meet(f"sent {mib}")
        comm.recv(got, other).synchronize()
        send.synchronize()
        job.meet(f"received {mib}")
    comm.send(x, other)
    comm.send(x, other)
    for _ in range(2):
        comm.recv(got := empty(device, 7 * MIB // 4), other).synchronize()
        assert (got.get() == message(other, 7 * MIB // 4)).all()
    comm.barrier()


def test_no_send_waits_for_its_peer_just_to_get_device_memory():
    run("nvidia:2", _send_first_with_fragmented_memory)


def _send_and_return(job):
    comm, device = job.comm(), Device(job)
    if job.rank == 0:
        comm.send(device.array(message(0, 100)), 1).synchronize()
        comm.close()
        buffers = this_process().device.transfer_buffers
        wait = buffers.await_readers
        patch(buffers, "await_readers", lambda: (job.signal("exiting"), wait()))
    else:
        job.await_signal("exiting")
        comm.recv(x := empty(device, 100), 0).synchronize()
        assert (x.get() == message(0, 100)).all()


def test_a_child_of_multiprocessing_also_waits_for_its_readers():
    run("nvidia:2", _send_and_return)


def _receive_first(job):
    comm, device, other = job.comm(), Device(job), Device(job)
    peer, count = 1 - job.rank, 3_000_001
    received = empty(device, count)
    arrival = comm.recv(received, peer, async_op=True)
    arrival.wait()  # Its stream now waits for the peer, whose send must still be able to run.
    comm.send(other.array(message(job.rank, count)), peer).synchronize()
    assert (received.get() == message(peer, count)).all()


def test_on_ascend_a_stream_that_waits_does_not_hold_up_the_others():
    run([rank | MANY_QUEUES for rank in ranks_of("ascend:2")], _receive_first, deadline=60)
