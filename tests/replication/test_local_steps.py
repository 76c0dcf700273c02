"""`sync_every`: islands train by themselves, and merge by DiLoCo's outer optimizer."""

import contextlib
import os
import signal
import threading
from functools import partial

import pytest
import torch
from support import jobs
from support.elastic_jobs import die
from support.jobs import patch
from support.replicas import (
    assert_close,
    batch,
    elastic,
    loss_of,
    model,
    optimize,
    own_replica,
    sharded,
    weights_of,
)

import hetccl
from hetccl.elastic import Drained
from hetccl.replication.local_steps.merger import Merger
from hetccl.training import shard_mesh

EVERY, FRAGMENTS, RATE, MOMENTUM = 8, 4, 0.7, 0.9


def _rows(rank):
    return 2 + rank


def _step(replicated, net, optimizer, rank):
    x = batch(rank, replicated.steps, _rows(rank))
    replicated.weigh(loss_of(net, x), len(x)).backward()
    optimizer.step()
    optimizer.zero_grad()


def _in_lockstep(job, shards, steps):
    """Each round ends before the next step, and all islands count as equally fast."""
    merge = Merger.merge
    patch(Merger, "merge", lambda self, rows, offer: merge(self, rows, offer._replace(speed=1)))
    job.init_torch()
    net = sharded(model(), shard_mesh()) if shards else model(job.rank)
    optimizer, _ = optimize(net)
    with hetccl.replicate(net, optimizer, sync_every=EVERY) as replicated:
        for _ in range(steps):
            _step(replicated, net, optimizer, job.rank)
            replicated._rounds.wait()
        fragments = replicated._rounds._outer.fragments
    return weights_of(net), fragments, replicated.contributors


def _diloco(islands, fragments, steps):
    """The same in one process, with torch's own Nesterov momentum."""
    nets, merged = [model() for _ in islands], model()
    inner = [optimize(net)[0] for net in nets]
    outer = torch.optim.SGD(merged.parameters(), RATE, MOMENTUM, nesterov=True)
    weights = list(merged.parameters())
    tokens, corrections = torch.zeros(FRAGMENTS, len(islands), dtype=torch.float64), []

    @torch.no_grad()
    def correct():
        while corrections:
            parameter, correction = corrections.pop()
            parameter += correction

    @torch.no_grad()
    def merge(fragment):
        shares, copies = tokens[fragment], [list(net.parameters()) for net in nets]
        for i in fragments[fragment] if shares.any() else ():
            mean = sum(share * own[i] for share, own in zip(shares, copies, strict=True))
            weights[i].grad = weights[i] - mean / shares.sum()
        outer.step()
        outer.zero_grad()
        corrections.extend(
            (own[i], weights[i] - own[i]) for own in copies for i in fragments[fragment]
        )
        shares.zero_()

    rounds = 0
    for step in range(steps):
        for net, ranks in zip(nets, islands, strict=True):
            loss_of(net, torch.cat([batch(rank, step, _rows(rank)) for rank in ranks])).backward()
        correct()
        if step % (EVERY // FRAGMENTS) == 0:
            merge(rounds % FRAGMENTS)
            rounds += 1
        for optimizer in inner:
            optimizer.step()
            optimizer.zero_grad()
        tokens += torch.tensor([sum(map(_rows, ranks)) for ranks in islands])
    for last in range(rounds, rounds + FRAGMENTS):
        correct()
        merge(last % FRAGMENTS)
    return weights_of(merged)


@pytest.mark.parametrize("shards", [False, True])
def test_it_equals_diloco_in_one_process(shards):
    weights, fragments, contributors = zip(
        *jobs.run("nvidia:3,amd:2", _in_lockstep, shards, 21), strict=True
    )
    assert all(each == weights[0] for each in weights)
    assert contributors == ((0, 1, 2),) * 3 + ((3, 4),) * 2
    assert_close(weights[0], _diloco([(0, 1, 2), (3, 4)], fragments[0], 21))


def _one_stands_still(job):
    job.init_torch()
    optimizer, _ = optimize(net := model(hidden=9000))
    options = {"sync_every": EVERY, "compress": "int8", "outer_momentum": 0}
    optimizer.param_groups[0]["lr"] = 1e-4
    before = loss_of(net, batch(9, 9, 99)).item()
    with hetccl.replicate(net, optimizer, **options) as replicated:
        for step in range((40, 10)[job.rank]):
            if (job.rank, step) == (1, 5):
                job.await_signal("finished")
            _step(replicated, net, optimizer, job.rank)
        job.signal("finished")
    assert loss_of(net, batch(9, 9, 99)) < before
    return replicated.steps, weights_of(net)[::97]


def test_a_slower_island_holds_up_no_step_and_all_end_with_the_same_weights():
    (fast, weights), (slow, its_weights) = jobs.run("nvidia,amd", _one_stands_still)
    assert (fast, slow) == (40, 10) and weights == its_weights


SIZES = (2, 1, 3)


def _changing(job, url, folder):
    """A plain replica dies, and one of three shards joins. Each goes on until it has seen both."""
    net = own_replica(job, SIZES, model(seed=int(job.rank > 1)))
    optimizer, _ = optimize(net)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    if job.rank > 2:
        job.await_signal("room")
    options = elastic(job, url, initial_ranks=3, state={"scheduler": scheduler}, checkpoint=folder)
    with hetccl.replicate(net, optimizer, sync_every=4, outer_momentum=0, **options) as replicated:
        first = replicated.steps, scheduler.last_epoch, optimizer.param_groups[0]["lr"]
        island, is_over = replicated._island, False
        while not is_over:
            _step(replicated, net, optimizer, job.rank)
            scheduler.step()
            replicated._rounds.wait()
            if (job.rank, replicated.steps) == (2, 20):
                job.signal("room")
                die()
            is_over = all(island.gather(replicated.members == (0, 1, 3, 4, 5)))
    return weights_of(net), first


def _resumed(job, url, folder):
    optimizer, _ = optimize(net := model(7))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    options = elastic(job, f"{url}/again", state={"scheduler": scheduler}, checkpoint=folder)
    hetccl.replicate(net, optimizer, sync_every=4, **options).close()
    return weights_of(net)


def test_through_a_death_a_join_and_a_resume_with_unequal_shards(url, tmp_path):
    results = jobs.run("nvidia:2,cpu:1,amd:3", _changing, url, tmp_path, may_die=[2])
    (weights, _), (newcomers, (steps, scheduled, rate)) = results[0], results[5]
    assert newcomers == weights and steps == scheduled > 3
    assert rate == pytest.approx(0.05 * 0.99**steps)
    torch.nn.utils.vector_to_parameters(
        torch.tensor(weights).double(), (net := model()).parameters()
    )
    held_out = batch(9, 9, 99)
    assert loss_of(net, held_out) < 0.5 * loss_of(model(), held_out)
    assert jobs.run("cpu", _resumed, url, tmp_path) == [weights]


def _straggling(job, url):
    optimizer, _ = optimize(net := model())
    optimizer.param_groups[0]["lr"] = 1e-3  # It may take thousands of steps.
    options = elastic(job, url, straggler_timeout=1)
    with hetccl.replicate(net, optimizer, sync_every=2, outer_momentum=0, **options) as replicated:
        sizes = [2]
        while len(sizes) < 3:
            if (job.rank, replicated.steps) == (1, 9):
                job.await_signal("went on")
            _step(replicated, net, optimizer, job.rank)
            if len(replicated.members) != sizes[-1]:
                sizes.append(len(replicated.members))
                job.signal("went on")
    return weights_of(net)


def test_an_island_that_was_left_out_comes_back(url):
    first, second = jobs.run("cpu:2", _straggling, url)
    assert first == second


def _terminated(job, url, folder):
    if not url:
        job.init_torch()
    optimizer, _ = optimize(net := model())
    options = elastic(job, url, min_ranks=2, timeout=600) if url else {}
    replicated = hetccl.replicate(
        net, optimizer, sync_every=2, checkpoint=folder / str(job.rank), **options
    )
    with contextlib.suppress(Drained, *[hetccl.HetcclError] * (not url)):
        while True:
            _step(replicated, net, optimizer, job.rank)
            if replicated.steps == 9:
                job.meet("trained")
                os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("kind", ["fixed", "elastic"])
def test_sigterm_saves_in_mid_merge(url, tmp_path, kind):
    jobs.run("nvidia,amd", _terminated, url if kind == "elastic" else None, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("?/step-*")) == ["step-00000009"] * 2


def _saving(job, folder, steps, end="close", **options):
    """Trains up to that step, and returns the step and the weights with which the job ended."""
    job.init_torch()
    optimizer, _ = optimize(net := model())
    folder /= str(job.rank)
    replicated = hetccl.replicate(net, optimizer, checkpoint=folder, **options)
    while replicated.steps < steps:
        _step(replicated, net, optimizer, job.rank)
    if end == "drain":
        replicated.drain()
        with pytest.raises(Drained):
            _step(replicated, net, optimizer, job.rank)
    replicated.close()
    return replicated.steps, weights_of(net)


def test_the_last_checkpoint_has_the_merged_weights_also_at_a_step_that_was_due(tmp_path):
    run = partial(_saving, sync_every=EVERY, save_every=10)
    ended = jobs.run("nvidia,amd", run, tmp_path, 20)
    assert jobs.run("nvidia,amd", run, tmp_path, 20) == ended


def _ending_with_a_backward(job, folder):
    job.init_torch()
    optimizer, _ = optimize(net := model())
    options = {"checkpoint": folder / str(job.rank), "sync_every": FRAGMENTS, "save_every": 1}
    with hetccl.replicate(net, optimizer, **options) as replicated:
        restored = weights_of(net)
        while replicated.steps < 6:
            _step(replicated, net, optimizer, job.rank)
            replicated._rounds.wait()
            if replicated.steps == 6:
                loss_of(net, batch(job.rank, 6, 2)).backward()
    return restored, weights_of(net)


def test_the_last_checkpoint_has_the_merged_weights_after_a_backward_that_saved(tmp_path):
    ended = [weights for _, weights in jobs.run("nvidia,amd", _ending_with_a_backward, tmp_path)]
    restored = [weights for weights, _ in jobs.run("nvidia,amd", _ending_with_a_backward, tmp_path)]
    assert restored == ended


def test_a_resumed_job_merges_what_the_islands_had_learnt_alone(tmp_path):
    run = partial(_saving, sync_every=400, outer_lr=1, outer_momentum=0)
    learnt = [weights for _, weights in jobs.run("nvidia,amd", run, tmp_path, 20, "drain")]
    (_, merged), _ = jobs.run("nvidia,amd", run, tmp_path, 20)
    shares = torch.tensor([_rows(0), _rows(1)]).double()
    assert_close(
        merged, (shares @ torch.tensor(learnt, dtype=torch.float64) / shares.sum()).tolist()
    )


def _interrupted_while_closing(job, folder, how):
    job.init_torch()
    optimizer, _ = optimize(net := model())
    replicated = hetccl.replicate(net, optimizer, sync_every=4, checkpoint=folder / str(job.rank))
    if job.rank == 1:
        job.await_signal("closing" if how == "death" else "saved")
        die()
    for _ in range(7):
        _step(replicated, net, optimizer, job.rank)
    if how == "sigterm":
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
    job.signal("closing")
    with pytest.raises(Drained if how == "sigterm" else hetccl.PeerLostError):
        replicated.close()
    job.signal("saved")


@pytest.mark.parametrize("how", ["death", "sigterm"])
def test_an_island_that_waits_for_the_others_to_finish_still_saves(tmp_path, how):
    jobs.run("nvidia,amd", _interrupted_while_closing, tmp_path, how, may_die=[1])
    assert [path.name for path in tmp_path.glob("0/step-*")] == ["step-00000007"]


def _frozen(job):
    job.init_torch()
    mesh = shard_mesh()
    for change in (None, torch.neg, torch.flipud, torch.fliplr):
        weight = next((net := model()).parameters()).requires_grad_(False)
        if change and job.rank > 1:
            weight.copy_(change(weight))
        optimizer, _ = optimize(net := sharded(net, mesh))
        refusal = pytest.raises(hetccl.MismatchError, match=r"checksum .* of the frozen")
        with refusal if change else contextlib.nullcontext():
            hetccl.replicate(net, optimizer, sync_every=4).close()


def test_frozen_weights_must_be_equal_whatever_their_shards():
    jobs.run("nvidia:2,amd:1", _frozen)
