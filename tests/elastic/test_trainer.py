"""Whatever happens to the members, training equals one process on the whole batches."""

import contextlib
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import jobs
from support.elastic_jobs import TIMEOUT, await_applicants, before, die
from support.jobs import patch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hetccl
from hetccl.elastic import Drained
from hetccl.elastic.data_plane import DataPlane
from hetccl.elastic.protocol.records import Reason
from hetccl.elastic.protocol.tasks import Task
from hetccl.elastic.session import Session
from hetccl.elastic.store.membership_store import MembershipStore
from hetccl.elastic.training import ElasticTrainer
from hetccl.replication.reducer import Reducer
from hetccl.training import Capacity, Sampler

SAMPLES, BATCH, STEPS = 50, 12, 7  # The fifth batch is short, and a second epoch begins.
DATA = torch.randn(SAMPLES, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def _model(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)
    return torch.nn.Sequential(*layers).double()


def _loss(model, indices):
    return (model(DATA[indices, :5]) - DATA[indices, 5:]).square().sum()


def _optimize(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def _assert_equals_one_process(weights, steps):
    model, sampler = _model(0), Sampler(SAMPLES, BATCH, [Capacity()], rank=0)
    optimizer, scheduler = _optimize(model)
    losses = []
    for batch in map(sampler.batch, range(STEPS)):
        optimizer.zero_grad()
        (loss := _loss(model, batch) / len(batch)).backward()
        losses.append(loss.item())
        optimizer.step()
        scheduler.step()
    for actual, expected in zip(weights, model.parameters(), strict=True):
        torch.testing.assert_close(
            torch.tensor(actual, dtype=torch.float64), expected.data, rtol=1e-9, atol=1e-12
        )
    for step in steps:
        assert step.loss == pytest.approx(losses[step.number], rel=1e-9)
        assert step.terms == sum(step.shares.values()) == len(sampler.batch(step.number))


def _train(job, url, model, script, **options):
    """`script` is called before each step."""
    os.environ.update(RANK=str(job.rank), WORLD_SIZE=str(job.size))
    optimizer, scheduler = _optimize(model)
    options = {"timeout": TIMEOUT, "state": {"scheduler": scheduler}, "micro_batch": 2, **options}
    trainer = ElasticTrainer(url, model, optimizer, samples=SAMPLES, global_batch=BATCH, **options)
    steps = []
    while trainer.steps < STEPS:
        script(trainer)
        try:
            steps.append(trainer.backward(lambda indices: _loss(model, indices)))
        except Drained:
            return None, steps
        optimizer.step()
        scheduler.step()
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [parameter.tolist() for parameter in whole], steps


def _eventful(job, url):
    def script(trainer):
        if (job.rank, trainer.steps) == (0, 1):
            before(Task.RUN, die)
        if trainer.steps == 3 and job.rank != 3:
            job.signal("room")
            await_applicants(job, trainer)
        if (job.rank, trainer.steps) == (2, 5):
            os.kill(os.getpid(), signal.SIGTERM)

    if job.rank == 3:
        job.await_signal("room")
    speed = (1, 1, 2, 3)[job.rank]
    return _train(job, url, _model(job.rank), script, initial_ranks=3, speed=speed)


def test_data_parallel_through_a_death_a_join_and_a_drain(url):
    _, (weights, steps), (_, drained), (newcomers, joined) = jobs.run(
        "nvidia:2,cpu:1,amd:1", _eventful, url, may_die=[0]
    )
    _assert_equals_one_process(weights, steps)
    assert newcomers == weights and joined == steps[3:] and drained == steps[:6]
    assert [step.shares for step in steps] == [
        {0: 3, 1: 3, 2: 6},
        {1: 4, 2: 8},  # What member 0 had is made up for.
        {1: 4, 2: 8},
        {1: 4, 2: 8, 3: 0},
        {1: 0, 2: 1, 3: 1},
        {1: 2, 2: 4, 3: 6},
        {1: 3, 3: 9},
    ]


def _straggling(job, url):
    def script(trainer):
        if trainer.steps == 2 and job.rank == 0:
            job.await_signal("went on")
        if trainer.steps == 4 and job.rank != 0:
            job.signal("went on")
            await_applicants(job, trainer)

    return _train(job, url, _model(job.rank), script, straggler_timeout=2)


def test_a_straggler_catches_up_by_itself(url):
    (late, its_steps), (weights, steps), _ = jobs.run("cpu:3", _straggling, url)
    _assert_equals_one_process(weights, steps)
    assert late == weights and [step.number for step in its_steps] == [0, 1, 4, 5, 6]


def _sharded_model(job):
    replica, shard = divmod(job.rank, 2)
    store = dist.PrefixStore(f"replica{replica}", job.store)
    dist.init_process_group("hetccl", None, timedelta(seconds=60), 2, shard, store)
    model, mesh = _model(replica), init_device_mesh("cpu", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def _sharded(job, url):
    replica, model = job.rank // 2, _sharded_model(job)

    def script(trainer):
        if (job.rank, trainer.steps) == (3, 1):
            before(Task.RUN, die)
        if trainer.steps == 3 and replica == 0:
            job.signal("room")
            await_applicants(job, trainer, 2)

    if replica == 2:
        job.await_signal("room")
    with contextlib.suppress(*[hetccl.PeerLostError] * (replica == 1)):  # It lost a shard.
        return _train(job, url, model, script, initial_ranks=4, speed=(1, 1, 2)[replica])


def test_the_replica_dimension_of_hsdp(url):
    results = jobs.run("nvidia:2,amd:2,cpu:2", _sharded, url, may_die=[2, 3])
    (weights, steps), (newcomers, _) = results[0], results[4]
    _assert_equals_one_process(weights, steps)
    assert newcomers == weights
    assert [[*step.shares.values()] for step in steps] == [
        *([6, 6], [12], [12], [12, 0], [1, 1], [4, 8], [4, 8])
    ]


def _unequal_shards(job, url):
    speed = (1, 5, 3, 2)[job.rank]
    return _train(job, url, _sharded_model(job), lambda trainer: None, speed=speed)


def test_a_replica_has_the_speed_of_its_slowest_shard(url):
    for weights, steps in jobs.run("cpu:4", _unequal_shards, url):
        _assert_equals_one_process(weights, steps)
        assert [*steps[0].shares.values()] == [4, 8]


def _fall_silent(job, when):
    """Once, after the last send of a task, and until the others have gone on."""
    join, sessions = Session.join, []
    patch(Session, "join", lambda session: sessions.append(session) or join(session))
    owner, name = (DataPlane, "vote") if when == "joining" else (Reducer, "_run")
    task = getattr(owner, name)

    def then_pause(*arguments):
        value = task(*arguments)
        if (when == "running" and value[1]) or arguments[-1] == "settle":
            patch(owner, name, task)
            with sessions[0]._heartbeat_thread.changed:  # Which stops the heartbeats.
                job.await_signal("went on")
            jobs.until(lambda: not sessions[0].member.is_in)
            job.signal("resumed")
        return value

    patch(owner, name, then_pause)


def _hear_of_the_drop_late(job):
    """The store's answer is slow, so this shard sees the other's heartbeat move again first.

    Had it seen the other still silent, it would rightly have given the replica up.
    """
    read = MembershipStore.read

    def slow_read(store, heartbeat=None):
        view, heartbeats = read(store, heartbeat)
        events = view.history[-1].events if view else ()
        if any(why is Reason.SILENT for _, why in events):
            job.await_signal("resumed")
            return read(store)
        return view, heartbeats

    patch(MembershipStore, "read", slow_read)


def _pausing_shard(job, url, when):
    def script(trainer):
        if trainer.steps == 2 and job.rank < 2:
            job.signal("went on")
            await_applicants(job, trainer, 2)

    if job.rank == 2:
        _hear_of_the_drop_late(job)
    if job.rank == 3:
        _fall_silent(job, when)
    return _train(job, url, _sharded_model(job), script, speed=1, timeout=30)


@pytest.mark.parametrize("when", ["running", "joining"])
def test_a_replica_rejoins_whole_though_only_one_shard_finished(url, when):
    results = jobs.run("cpu:4", _pausing_shard, url, when)
    weights, steps = results[0]
    _assert_equals_one_process(weights, steps)
    for late, its_steps in results[2:]:
        assert late == weights and [step.number for step in its_steps] == [*range(2, STEPS)]
    assert len(steps[0].shares) == (2 if when == "running" else 1)  # Whether its round stood.


def _terminated_one_by_one(job, url):
    def terminate(trainer):
        jobs.until(lambda: job.rank == 0 or len(trainer.members) == 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def script(trainer):
        if trainer.steps == 1:
            (thread := threading.Thread(target=terminate, args=(trainer,))).start()
            thread.join(None if job.rank == 0 else 0)

    return _train(job, url, _model(0), script, min_ranks=2, timeout=600)


def test_sigterm_ends_a_member_that_waits_below_min_ranks(url):
    results = jobs.run("cpu:2", _terminated_one_by_one, url)
    assert [(weights, len(steps)) for weights, steps in results] == [(None, 2)] * 2


def _inside_a_step(job, url):
    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters())
    with ElasticTrainer(url, net, optimizer, samples=4, global_batch=2, initial_ranks=2) as trainer:
        trainer.backward(lambda indices: net(torch.ones(len(indices), 1)).sum())
        with trainer.step() as number:
            trainer.all_reduce(x := torch.tensor([job.rank + 1]))
        return number, trainer.steps, int(x)


def test_a_trainers_collectives_can_be_grouped_as_in_any_elastic_group(url):
    assert jobs.run("cpu:2", _inside_a_step, url) == [(1, 1, 3)] * 2
