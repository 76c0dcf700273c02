"""Replicas that differ in their number of shards."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import jobs
from support.elastic_jobs import await_applicants, die
from support.replicas import (
    assert_close,
    assert_equals_replay,
    batch,
    elastic,
    in_mid_backward,
    loss_of,
    model,
    optimize,
    own_replica,
    sharded,
    train,
)
from torch.distributed.fsdp import fully_shard

import hetccl
from hetccl.elastic.shards import Shard, all_owners, segments
from hetccl.training import shard_mesh


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 70), st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_each_row_is_in_one_segment_with_the_owners_that_torch_gives_it(length, counts):
    chunks = [[each.tolist() for each in torch.arange(length).chunk(count)] for count in counts]
    found = [(row, owners) for rows, owners in segments(length, counts) for row in rows]
    assert [row for row, _ in found] == [*range(length)]
    for row, owners in found:
        assert owners in all_owners([length], counts)
        for owner, count, parts in zip(owners, counts, chunks, strict=True):
            assert row in parts[owner] and [*Shard(owner, count).rows(length)] == parts[owner]


def _by_island(job):
    job.init_torch()
    mesh = shard_mesh()
    net = sharded(model(), mesh)
    result = train(net, 4, resync_every=2)
    return *result, mesh.mesh.tolist(), len(net[2].weight.to_local())


@pytest.mark.parametrize(
    ("layout", "islands", "rows"),
    [
        ("nvidia:3,amd:2", [[0, 1, 2], [3, 4]], [4, 4, 3, 6, 5]),
        ("amd,nvidia:2,amd,nvidia:2,cpu", [[0, 3], [1, 2, 4, 5], [6]], [6, 3, 3, 5, 3, 2, 11]),
    ],
)
def test_each_island_is_one_replica(layout, islands, rows):
    weights, histories, meshes, held = zip(*jobs.run(layout, _by_island), strict=True)
    assert sorted(map(list, set(map(tuple, meshes)))) == islands and list(held) == rows
    assert histories[0][3] == tuple(range(len(rows)))
    for each in weights:
        assert_equals_replay(each, histories[0])


def _weighed_and_counted(job):
    job.init_torch()
    net = sharded(model(hidden=20_000), shard_mesh())
    optimizer, _ = optimize(net)
    replicated = hetccl.replicate(net, optimizer)

    def sent_across():
        rails = torch.distributed.group.WORLD.core_group._process.recorder.counters()["rails"]
        return sum(rail["sent"] for rail in rails if rail["host"] != job.vendor)

    job.meet("ready")
    before = sent_across()
    replicated.weigh(loss_of(net, batch(job.rank, 0, 1 + job.rank)), 1 + job.rank).backward()
    job.meet("reduced")
    return sent_across() - before, net[0].bias.grad.full_tensor()[::100].tolist()


def test_ranks_weigh_differently_and_each_byte_crosses_once():
    sent, gradients = zip(*jobs.run("nvidia:3@nvidia,amd:2@amd", _weighed_and_counted), strict=True)
    net = model(hidden=20_000)
    loss_of(net, torch.cat([batch(rank, 0, 1 + rank) for rank in range(5)])).backward()
    assert_close(gradients[0], net[0].bias.grad[::100].tolist())
    nbytes = sum(parameter.nbytes for parameter in net.parameters())
    assert nbytes <= sum(sent[:3]) < 1.05 * nbytes and nbytes <= sum(sent[3:]) < 1.05 * nbytes


def _two_agreed_passes(job, url):
    net = model()
    if job.rank:
        store = torch.distributed.PrefixStore("replica", job.store)
        torch.distributed.init_process_group("hetccl", store=store, rank=job.rank - 1, world_size=2)
        fully_shard(net)  # All its gradients are views of one buffer.
    with hetccl.replicate(net, optimize(net)[0], **elastic(job, url)):
        for part in range(2):
            loss_of(net, batch(job.rank, part)).backward()
    return None if job.rank else net[0].bias.grad.tolist()


def test_sharded_and_plain_replicas_accumulate_alike_without_no_sync(url):
    gradient, *_ = jobs.run("cpu:3", _two_agreed_passes, url)
    rows = [batch(rank, part) for rank in range(3) for part in range(2)]
    (2 * loss_of(net := model(), torch.cat(rows))).backward()
    assert_close(gradient, net[0].bias.grad.tolist())


SIZES = (2, 1, 3, 1)
"""The first two found the job. Then a sharded replica joins a plain one, and the reverse."""


def _changing(job, url):
    net = own_replica(job, SIZES, model(seed=int(job.rank > 1)))

    def script(replicated):
        step = replicated.steps
        if (job.rank, step) in ((1, 1), (2, 3)):
            in_mid_backward(net, die)
        if (step, job.rank) == (2, 2) or (step == 4 and job.rank in (3, 4, 5)):
            job.signal(f"room {step}")
            await_applicants(job, replicated, 3 if step == 2 else 1)

    if job.rank >= 3:
        job.await_signal("room 4" if job.rank == 6 else "room 2")
    with contextlib.suppress(*[hetccl.PeerLostError] * (job.rank == 0)):  # It has lost a shard.
        return train(net, 6, script, resync_every=5, **elastic(job, url, initial_ranks=3))


def test_a_newcomer_may_have_another_number_of_shards(url):
    results = jobs.run("nvidia:2,cpu:1,amd:3,cpu:1", _changing, url, may_die=[1, 2])
    (weights, history), (plain, _) = results[3], results[6]
    history |= {0: (0, 1, 2), 1: (2,)}
    assert [history[step] for step in (2, 3, 5)] == [(2, 3, 4, 5), (3, 4, 5), (3, 4, 5, 6)]
    assert_equals_replay(weights, history)
    assert_close(plain, weights)
