"""Members come and go under the user's loop, and the weights equal a replay of who contributed."""

import contextlib
import logging
import os
import signal
from collections import Counter

import pytest
import torch
from support import jobs
from support.elastic_jobs import await_applicants, die, session_of
from support.replicas import (
    assert_close,
    assert_equals_replay,
    batch,
    elastic,
    in_mid_backward,
    loss_of,
    model,
    optimize,
    train,
    weights_of,
)
from support.scripts import free_port, start

import hetccl
from hetccl.elastic import Drained
from hetccl.elastic.protocol.member import Member
from hetccl.training import ElasticSampler


def _eventful(job, url):
    net = model(job.rank)

    def script(replicated):
        if (job.rank, replicated.steps) == (0, 1):
            in_mid_backward(net, die)
        if replicated.steps == 3 and job.rank != 3:
            job.signal("room")
            await_applicants(job, replicated)
        if (job.rank, replicated.steps) == (2, 5):
            os.kill(os.getpid(), signal.SIGTERM)

    if job.rank == 3:
        job.await_signal("room")
    with contextlib.suppress(Drained):
        return train(net, 7, script, resync_every=3, **elastic(job, url, initial_ranks=3))


def test_a_death_in_mid_backward_a_join_and_a_drain(url):
    _, (weights, history), drained, (newcomers, joined) = jobs.run(
        "nvidia:2,cpu:1,amd:1", _eventful, url, may_die=[0]
    )
    assert [*history.values()] == [(0, 1, 2), (1, 2), (1, 2), *[(1, 2, 3)] * 2, (1, 3), (1, 3)]
    assert_equals_replay(weights, history)
    assert newcomers == weights and [*joined] == [3, 4, 5, 6] and drained is None


def _replaced(job, url):
    net = model(job.rank)

    def script(replicated):
        if (job.rank, replicated.steps) == (1, 2):
            in_mid_backward(net, lambda: job.signal("room") or die())

    if job.rank == 2:
        job.await_signal("room")
    return train(net, 4, script, **elastic(job, url, initial_ranks=2, min_ranks=2))


def test_below_min_ranks_the_step_waits_for_a_newcomer(url):
    (weights, history), _, (newcomers, _) = jobs.run("cpu:3", _replaced, url, may_die=[1])
    assert [*history.values()] == [(0, 1), (0, 1), (0, 2), (0, 2)] and newcomers == weights
    assert_equals_replay(weights, history)


def _straggling(job, url):
    """Each step has two agreed passes, and the straggler is late for the second."""
    net, history = model(), {}
    optimizer, _ = optimize(net)
    with hetccl.replicate(net, optimizer, **elastic(job, url, straggler_timeout=2)) as replicated:
        while replicated.steps < 5:
            for part in range(2):
                if (job.rank, replicated.steps, part) == (0, 1, 1):
                    job.await_signal("went on")
                if (replicated.steps, part) == (3, 0):
                    job.signal("went on")
                    await_applicants(job, replicated)
                loss_of(net, batch(job.rank, 2 * replicated.steps + part)).backward()
                history[replicated.steps, part] = replicated.contributors
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(net), history


def test_a_straggler_catches_up_inside_its_backward(url):
    (late, its_history), (weights, history), _ = jobs.run("cpu:3", _straggling, url)
    assert [*its_history] == [(0, 0), (0, 1), (1, 0), (3, 1), (4, 0), (4, 1)]
    assert [len(each) for each in history.values()] == [3, 3, 3, 2, 2, 2, 2, 2, 3, 3]
    optimizer, _ = optimize(net := model())
    for (step, part), members in history.items():
        loss_of(net, torch.cat([batch(member, 2 * step + part) for member in members])).backward()
        if part:
            optimizer.step()
            optimizer.zero_grad()
    assert late == weights
    assert_close(weights, weights_of(net))


def _wrong_newcomers(job, url):
    if job.rank < 2:
        script = lambda each: each.steps == 1 and job.await_signal("refused")  # noqa: E731
        job.signal("founding")
        return train(model(), 3, script, **elastic(job, url, initial_ranks=2))
    job.await_signal("founding")
    wide, net = model(hidden=8), model()
    for message, (own, optimizer) in {
        r"model\.0\.bias as float64\[7\], not .*model\.0\.bias as float64\[8\]": (wide, None),
        r"optimizer \(SGD\).*not .*optimizer \(Adam\)": (net, torch.optim.Adam(net.parameters())),
        r"0\.weight as parameter 0 .*not 3\.bias as": (
            net,
            torch.optim.SGD([*net.parameters()][::-1]),
        ),
    }.items():
        optimizer = optimizer or optimize(own)[0]
        state = {"scheduler": optimize(own)[1]}
        with pytest.raises(hetccl.MismatchError, match=message):
            hetccl.replicate(own, optimizer, state=state, **elastic(job, url, initial_ranks=9))
    job.signal("refused")


def test_another_model_or_optimizer_is_refused_by_name(url):
    (weights, history), _, _ = jobs.run("cpu:3", _wrong_newcomers, url)
    assert [*history.values()] == [(0, 1)] * 3
    assert_equals_replay(weights, history)


SAMPLES = 61
DATA = batch(0, 0, SAMPLES)


def _sampled(job, url, log):
    torch.multiprocessing.set_start_method("fork", force=True)
    net, sampler = model(), ElasticSampler(SAMPLES, 2 + job.rank, seed=1)
    optimizer, _ = optimize(net)
    if job.rank == 3:
        job.await_signal("room")
    options = elastic(job, url, initial_ranks=3, state={"sampler": sampler})
    with hetccl.replicate(net, optimizer, **options) as replicated:
        while sampler.epoch < 2:
            epoch = sampler.epoch
            for indices, count in sampler.load(range(SAMPLES), num_workers=job.rank % 3):
                if (job.rank, replicated.steps) == (0, 2):
                    in_mid_backward(net, die)
                if replicated.steps == 4 and job.rank != 3:
                    job.signal("room")
                    await_applicants(job, replicated)
                replicated.weigh(loss_of(net, DATA[indices]), count).backward()
                with open(log, "a") as file:
                    print(replicated.steps, epoch, *indices.tolist()[:count], file=file)
                optimizer.step()
                optimizer.zero_grad()
    return weights_of(net)


def test_the_sampler_visits_each_sample_once_an_epoch(url, tmp_path):
    log = tmp_path / "log"
    weights = jobs.run("cpu:2,amd:2", _sampled, url, log, may_die=[0])[1:]
    rows = sorted([*map(int, line.split())] for line in log.read_text().splitlines())
    visits = Counter((epoch, index) for _, epoch, *indices in rows for index in indices)
    assert visits == Counter((epoch, index) for epoch in range(2) for index in range(SAMPLES))
    optimizer, _ = optimize(net := model())
    for step in range(rows[-1][0] + 1):
        loss_of(net, DATA[[i for row in rows if row[0] == step for i in row[2:]]]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert weights[0] == weights[1] == weights[2]
    assert_close(weights[0], weights_of(net))


def _through_restarts(job, port):
    if job.rank == 4:
        return _serve_and_kill(job, port)
    net, lines = model(job.rank), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("hetccl").addHandler(handler)

    def script(replicated):
        step, thread = replicated.steps, session_of(replicated)._heartbeat_thread
        if step in (1, 4):
            job.meet(f"at {step}", replicated.members)
            job.signal(f"stop {step // 4}")
            jobs.until(lambda: thread.problem)
        if step == 2:  # A step has run with no store. Now it is needed.
            job.meet("at 2", replicated.members)
            if job.rank == 0:
                in_mid_backward(net, die)
            job.signal("start 1")
        if step == 5 and job.rank != 3:
            job.signal("room")
            job.await_signal("start 2")
            await_applicants(job, replicated)

    if job.rank == 3:  # It comes while the store is down, and must not found a job of its own.
        job.await_signal("room")
        missed = Member.missed_store
        jobs.patch(Member, "missed_store", lambda *a: job.signal("start 2") or missed(*a))
    options = elastic(job, f"tcp://127.0.0.1:{port}", timeout=30)
    options["initial_ranks"] = 1 if job.rank == 3 else 3
    result = *train(net, 7, script, **options), list(lines)
    job.meet("done", range(1, 4))
    job.signal("stop 2")
    return result


def _serve_and_kill(job, port):
    for life in range(3):
        with start(["-m", "hetccl.cli", "store", "--bind", f"127.0.0.1:{port}"]) as store:
            try:
                job.await_signal(f"stop {life}")
            finally:
                store.kill()
        if life < 2:
            job.await_signal(f"start {life + 1}")


def test_the_job_loses_and_admits_members_after_the_store_was_killed():
    results = jobs.run("cpu:5", _through_restarts, free_port(), may_die=[0])
    (weights, history, lines), (newcomers, _, _) = results[1], results[3]
    assert [*history.values()] == [(0, 1, 2)] * 2 + [(1, 2)] * 3 + [(1, 2, 3)] * 2
    assert_equals_replay(weights, history)
    assert newcomers == weights
    said = [line.split(" (")[0] for line in lines if "store" in line]
    assert said == ["the job's store is down", "the job's store is back"] * 2
