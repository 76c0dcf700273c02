"""Sums that are compressed where they cross a border."""

import os

import pytest
import torch
import torch.distributed as dist
from support import jobs
from support.compression import assert_within_bound, check_compression, input_of
from support.elastic_jobs import found, serving
from support.strategies import force

import hetccl


def _checked(job, islands, form):
    if form:
        force(form)
    return check_compression(job, islands)


@pytest.mark.parametrize(
    ("layout", "islands", "form"),
    [
        ("nvidia:2,amd:2", 2, "pairs"),
        ("nvidia:3,ascend:2,cpu:2", 3, None),
        ("cpu:2@a,cpu:1@b", 2, "elementwise"),
    ],
)
def test_the_bound_holds_and_all_ranks_get_the_same_bits(layout, islands, form):
    first, *rest = jobs.run(layout, _checked, islands, form)
    assert all(each == first for each in rest)


def _sent(comm):
    return sum(rail["sent"] for rail in comm.counters()["rails"])


def _bytes_and_bias(job):
    comm, sent = job.comm(), {}
    x = input_of(job.rank, 1 << 18)
    for compress in ("none", "bf16", "int8"):
        before = _sent(comm)
        comm.all_reduce(x, out=torch.empty_like(x), compress=compress)
        comm.barrier()
        sent[compress] = (_sent(comm) - before) / x.nbytes
    inputs, runs = [input_of(rank, 30_000) for rank in range(2)], torch.empty(100, 30_000)
    for out in runs:
        comm.all_reduce(inputs[job.rank], out=out, compress="int8")
    once, mean = (assert_within_bound(x, inputs, "int8", 2) for x in (runs[0], runs.mean(0)))
    return sent, float(mean.mean() / once.mean())


def test_fewer_bytes_cross_and_the_errors_of_int8_average_out():
    for sent, shrinking in jobs.run("nvidia@a,cpu@b", _bytes_and_bias):
        assert sent == pytest.approx({"none": 1, "bf16": 0.5, "int8": 132 / 512}, rel=0.01)
        assert shrinking < 0.13  # Without a bias, that is a tenth for a hundred runs.


def _by_setting(job):
    os.environ["HETCCL_COMPRESS"] = "int8"
    job.init_torch()
    inside = dist.new_group([0, 1])

    def is_exact(count, op=dist.ReduceOp.SUM, dtype=torch.float32, group=None):
        inputs = [(input_of(rank, count) * 1000).round().to(dtype) for rank in range(job.size)]
        dist.all_reduce(x := inputs[job.rank].clone(), op, group)
        stack = torch.stack(inputs[: dist.get_world_size(group)])
        return torch.equal(x, stack.amax(0) if op is dist.ReduceOp.MAX else stack.sum(0).to(dtype))

    assert not is_exact(100_000) and is_exact(60_000)
    assert is_exact(100_000, dist.ReduceOp.MAX) and is_exact(100_000, dtype=torch.int32)
    assert job.rank == 2 or is_exact(100_000, group=inside)


def test_the_setting_touches_only_large_floating_point_sums_across_a_border():
    jobs.run("nvidia:2,amd", _by_setting)


def _disagreeing(job):
    os.environ["HETCCL_COMPRESS"] = ("int8", "")[job.rank]
    comm, x = job.comm(), input_of(job.rank)
    for message, array, op, compress in (
        ("use 'bf16', 'int8' or 'none'", x, "sum", "fp8"),
        ("only sums and averages", x, "max", "int8"),
        ("only sums and averages", x.int(), "sum", "bf16"),
    ):
        with pytest.raises(hetccl.UsageError, match=message):
            comm.all_reduce(array, op, compress=compress)
    comm.all_reduce(x, compress="none")
    assert torch.equal(x, input_of(0) + input_of(1))
    with pytest.raises(hetccl.MismatchError, match="compress=int8"):
        comm.all_reduce(x)


def test_bad_and_differing_settings_are_refused():
    jobs.run("nvidia,amd", _disagreeing)


def _elastic(job, url):
    group, inputs = found(job, url), [input_of(rank) for rank in range(2)]
    result = group.all_reduce(inputs[job.rank].clone(), compress="int8").value
    assert assert_within_bound(result, inputs, "int8", 2).mean() > 1e-4


def test_an_elastic_group_compresses_too():
    with serving() as url:
        jobs.run("nvidia,amd", _elastic, url)
