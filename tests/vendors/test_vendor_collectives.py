"""Every call of the three collective libraries gives what numpy does."""

import numpy as np
import pytest
from emulated_ranks import NCCL_VENDORS, every_vendor, run_ranks
from numpy.testing import assert_array_equal
from vendor_reference import reduced, sample, stored

from hetccl.engine.datatypes import BFLOAT16, FLOAT32, INT32, UINT8, Op, Reduction
from hetccl.vendors.base import Transfer

SUM = Reduction(INT32, Op.SUM)
# The largest takes several rounds through the libraries' shared memory, and ends part of the way.
COUNTS = (1, 37, 200_003)


def check_reducing_calls(rank, comm, how, count):
    inputs = [sample(how.dtype, count * rank.size, seed) for seed in range(rank.size)]
    expected = stored(reduced(how.op, inputs), how.dtype)
    share, whole, root = count * how.dtype.size, expected.nbytes, rank.size - 1
    src = rank.put(stored(inputs[rank.index], how.dtype))
    outputs = [rank.put(np.zeros(whole, np.uint8)) for _ in range(3)]

    comm.all_reduce(outputs[0], src, whole, how, rank.stream)
    comm.reduce(outputs[1], src, whole, how, root, rank.stream)
    comm.reduce_scatter(outputs[2], src, share, how, rank.stream)

    assert_array_equal(rank.get(outputs[0], whole), expected, str(how))
    assert_array_equal(rank.get(outputs[1], whole), expected * (rank.index == root), str(how))
    own = expected.reshape(rank.size, share)[rank.index]
    assert_array_equal(rank.get(outputs[2], whole), np.pad(own, (0, whole - share)), str(how))


def reduce_everything(rank):
    comm = rank.connect()
    for how in sorted(rank.vendor.capabilities.library):
        check_reducing_calls(rank, comm, how, 37)
    for count in COUNTS:
        check_reducing_calls(rank, comm, SUM, count)
        check_reducing_calls(rank, comm, Reduction(BFLOAT16, Op.SUM), count)
    comm.check()


@every_vendor
@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_reduction_in_the_table(vendor, size):
    run_ranks([vendor] * size, reduce_everything)


def spread(rank):
    comm = rank.connect()
    for count in (*COUNTS, 700_001):
        inputs = [sample(UINT8, count, seed) for seed in range(rank.size)]
        src, dst = rank.put(inputs[rank.index]), rank.runtime.allocate(count * rank.size)
        comm.all_gather(dst, src, count, rank.stream)
        assert_array_equal(rank.get(dst, count * rank.size), np.concatenate(inputs))
        for root in range(rank.size):
            buffer = rank.put(inputs[rank.index])
            comm.broadcast(buffer, count, root, rank.stream)
            assert_array_equal(rank.get(buffer, count), inputs[root])


@every_vendor
def test_all_gather_and_broadcast(vendor):
    run_ranks([vendor] * 3, spread)


def work_in_place(rank):
    comm, count = rank.connect(), COUNTS[-1]
    how, share = Reduction(BFLOAT16, Op.SUM), count * BFLOAT16.size
    whole = share * rank.size
    inputs = [sample(how.dtype, count * rank.size, seed) for seed in range(rank.size)]
    expected = stored(reduced(how.op, inputs), how.dtype)
    a, b, c = (rank.put(stored(inputs[rank.index], how.dtype)) for _ in range(3))

    comm.all_reduce(a, a, whole, how, rank.stream)
    assert_array_equal(rank.get(a, whole), expected)
    comm.reduce(b, b, whole, how, 1, rank.stream)
    kept = stored(inputs[rank.index], how.dtype)
    assert_array_equal(rank.get(b, whole), expected if rank.index == 1 else kept)
    if rank.vendor.capabilities.in_place:
        comm.reduce_scatter(c + rank.index * share, c, share, how, rank.stream)
        comm.all_gather(c, c + rank.index * share, share, rank.stream)
        assert_array_equal(rank.get(c, whole), expected)


@every_vendor
def test_in_place(vendor):
    run_ranks([vendor] * 3, work_in_place)


def exchange_with_all(rank):
    def message(sender, receiver, number):
        return sample(UINT8, 1 + 250_007 * sender + 13 * receiver, (sender, receiver, number))

    comm, sends, recvs, expected = rank.connect(), [], [], []
    for peer in set(range(rank.size)) - {rank.index}:
        for number in range(2 if 0 in (peer, rank.index) else 1):
            outgoing, incoming = (
                message(rank.index, peer, number),
                message(peer, rank.index, number),
            )
            sends.append(Transfer(peer, rank.put(outgoing), outgoing.nbytes))
            recvs.append(Transfer(peer, rank.runtime.allocate(incoming.nbytes), incoming.nbytes))
            expected.append(incoming)
    comm.exchange(sends, recvs, rank.stream)
    for (_, address, nbytes), incoming in zip(recvs, expected, strict=True):
        assert_array_equal(rank.get(address, nbytes), incoming)


@every_vendor
def test_uneven_exchange_with_several_messages_a_peer(vendor):
    run_ranks([vendor] * 3, exchange_with_all)


def send_past_a_bystander(rank):
    comm, data = rank.connect(), sample(UINT8, 1000, rank.index)
    buffer = rank.put(data)
    if rank.index == 0:
        comm.exchange([Transfer(2, buffer, 1000)], [], rank.stream)
    if rank.index == 2:
        comm.exchange([], [Transfer(0, buffer, 1000)], rank.stream)
    assert_array_equal(rank.get(buffer, 1000), sample(UINT8, 1000, rank.index % 2))


@every_vendor
def test_an_exchange_needs_only_its_own_ranks(vendor):
    run_ranks([vendor] * 3, send_past_a_bystander)


def reduce_host_arrays(rank):
    comm = rank.connect()
    inputs = [sample(INT32, 1001, seed) for seed in range(rank.size)]
    array = inputs[rank.index].copy()
    comm.all_reduce(array.ctypes.data, array.ctypes.data, array.nbytes, SUM, rank.stream)
    rank.finish()
    assert_array_equal(array, reduced(Op.SUM, inputs))


@every_vendor
def test_ordinary_memory_stands_in_for_device_memory(vendor):
    run_ranks([vendor] * 2, reduce_host_arrays)


def sum_noise(rank):
    values = np.random.default_rng(rank.index).standard_normal(1000, np.float32)
    buffer = rank.put(values)
    rank.connect().all_reduce(buffer, buffer, 4000, Reduction(FLOAT32, Op.SUM), rank.stream)
    return rank.get(buffer, 1000, np.float32)


def test_vendors_round_differently_but_a_vendors_ranks_agree():
    results = [run_ranks([vendor] * 3, sum_noise) for vendor in (*NCCL_VENDORS, "ascend")]
    assert [len({array.tobytes() for array in ranks}) for ranks in results] == [1, 1, 1]
    assert len({ranks[0].tobytes() for ranks in results}) == 3
    for ranks in results:
        np.testing.assert_allclose(ranks[0], results[0][0], atol=1e-5)
