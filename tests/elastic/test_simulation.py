"""The protocol's state machine, under faults that real processes could not be made to meet."""

import math
import os

import pytest
from simulator import TIMEOUTS, Fault, Scenario, Simulation, random_scenario

from hetccl.elastic.protocol import view_change
from hetccl.elastic.protocol.member import Member
from hetccl.elastic.protocol.records import Change, MemberInfo, Reason, Rules, View
from hetccl.elastic.protocol.tasks import Request, Task

RUNS = int(os.environ.get("SIMULATIONS", "2000"))


def _run(scenario, member_class=Member):
    try:
        return Simulation(scenario, member_class).run()
    except AssertionError as error:
        error.add_note(repr(scenario))
        raise


@pytest.mark.parametrize("part", range(4))
def test_random_faults(part):
    seen, finished, seeds = set(), 0, range(part * RUNS // 4, (part + 1) * RUNS // 4)
    for seed in seeds:
        world = _run(random_scenario(seed))
        seen |= world.seen
        finished += len(world.results) == world.scenario.collectives
    assert seen >= {*Reason, "left out", "came back"} - {
        Reason.HUNG,
        Reason.STATELESS,
        Reason.FAILED,
    }
    assert finished > 0.85 * len(seeds)


@pytest.mark.parametrize("kind", ["crash", "pause", "isolate", "split"])
def test_a_fault_at_every_message(kind):
    calm = Scenario(1, 3, Rules(1, 3), collectives=2)
    for message in range(_run(calm).messages):
        for on_sender in (True, False):
            world = _run(calm._replace(faults=(Fault(message, kind, on_sender, 1.2),)))
            assert len(world.results) == 2


def test_the_store_is_restarted_at_every_message_of_a_loss_and_a_join():
    calm = Scenario(1, 3, Rules(1, 4), (Fault(40, "crash"), Fault(90, "join")), collectives=14)
    for message in range(0, _run(calm).messages, 2):
        faults = sorted((*calm.faults, Fault(message, "restart", seconds=0.3)))
        assert len(_run(calm._replace(faults=tuple(faults))).results) == 14


def test_random_faults_with_restarts_of_the_store():
    kinds = ("restart", "restart", "crash", "lag", "drain", "join", "reset")
    worlds = [_run(random_scenario(seed, kinds)) for seed in range(RUNS // 5)]
    restarted = [world for world in worlds if "restart" in world.seen]
    assert sum(len(world.results) == 6 for world in restarted) > 0.85 * len(restarted) > 0


def test_a_crash_at_every_message_of_a_join():
    calm, seen = Scenario(1, 1, Rules(1, 2), (Fault(0, "join"),), collectives=12), set()
    assert len(_run(calm).results[-1][1]) == 2
    for message in range(_run(calm).messages):
        seen |= _run(calm._replace(faults=(*calm.faults, Fault(message, "crash")))).seen
    assert Reason.STATELESS in seen


def test_a_member_that_never_calls_is_dropped_at_the_timeout():
    world = _run(Scenario(0, 3, Rules(1, 3), (Fault(50, "lag", seconds=30),)))
    assert Reason.HUNG in world.seen and len(world.results[-1][1]) == 2


def test_a_store_that_is_lost_for_good_at_any_message_hangs_nobody():
    calm, ended = Scenario(1, 3, Rules(1, 3), (Fault(40, "crash"),), collectives=2), 0
    for message in range(_run(calm).messages):
        faults = sorted((*calm.faults, Fault(message, "outage", seconds=math.inf)))
        world = _run(calm._replace(faults=tuple(faults)))
        errors = [str(process.member.error) for process in world.processes.values()]
        assert len(world.results) == 2 or any("store was not to be had" in e for e in errors)
        ended += len(world.results) < 2
    assert ended


@pytest.mark.parametrize("seed", range(1, 4))
def test_an_idle_newcomer_is_dropped(seed):
    world = _run(Scenario(seed, 3, Rules(1, 4), (Fault(0, "idle newcomer", seconds=30),), 30))
    assert Reason.HUNG in world.seen and world.results[-1][1] == (0, 1, 2)


def test_a_hung_member_is_dropped_after_a_relink():
    relinked = 0
    for message in range(60, 1200, 200):
        faults = (Fault(50, "lag", seconds=30), Fault(message, "reset"))
        world = _run(Scenario(1, 3, Rules(1, 3), faults))
        assert Reason.HUNG in world.seen and len(world.results[-1][1]) == 2
        relinked += not world.view.history[1].events
    assert relinked


@pytest.mark.parametrize("step", [1, 2])
def test_a_newcomer_that_calls_another_collective_goes_alone(step):
    for seed in range(1, 6):
        world = _run(Scenario(seed, 3, Rules(1, 4), (Fault(0, "stray newcomer"),), 30, step))
        assert "different collectives" in str(world.processes["p03"].member.error)
        assert world.results[-1][1] == (0, 1, 2)


def _view(epoch):
    members = (
        MemberInfo("a", "a", id=0, needs_state=False),
        MemberInfo("b", "b", id=1, needs_state=False),
    )
    return View("job", "terms", Rules(1, 2), members, 2, (Change(epoch, 10 * epoch, ()),))


@pytest.mark.parametrize("stored", [None, _view(0)])
def test_a_store_that_was_emptied_or_set_back_is_as_none(stored):
    member = Member(MemberInfo("a", "a"), "terms", Rules(1, 2), 2, TIMEOUTS)
    member.call(0, Request(boundary=True))
    member.observe(_view(3), {}, 0)
    assert member.next_task(0) is Task.OPEN
    member.finished(0)
    for now, task in ((0, Task.WAIT), (TIMEOUTS.timeout + 1, Task.RAISE)):
        assert member.observe(stored, {}, now) is None
        assert (member.view.epoch, member.done, member.next_task(now)) == (3, 30, task)
    assert "store was not to be had" in str(member.error)


def test_a_spare_ends_with_its_job():
    world = _run(Scenario(0, 1, Rules(1, 1), (Fault(0, "join"),), 250))
    assert "ended before this rank was admitted" in str(world.processes["p01"].member.error)


def test_joining_and_draining_never_cost_a_retry():
    for seed in range(100):
        scenario = random_scenario(seed, ("join", "drain"))
        rules = scenario.rules._replace(straggler=None)  # Or one slow message could cost a retry.
        world = _run(scenario._replace(rules=rules))
        assert max(world.runs.values(), default=1) == 1


def test_a_seed_fixes_the_run():
    first, second = (_run(random_scenario(7)) for _ in range(2))
    assert (first.results, first.now, first.view) == (second.results, second.now, second.view)


class ReturnsWithoutTheVote(Member):
    def finished(self, now, ready=""):
        super().finished(now, ready)
        if self._stage is Task.COMMIT:
            super().finished(now)


class ForgetsWhatItHolds(Member):
    def heartbeat(self, timestamp):
        return super().heartbeat(timestamp)._replace(results=self.done)


class VotesAfterItsReport(Member):
    broken = None

    def runs(self, key):
        is_running = self._stage in (Task.RUN, Task.COMMIT) and self.broken != key
        return super().runs(key) or (is_running and self.view.key == key)

    def failed(self, suspects=()):
        self.broken = self.view.key
        super().failed(suspects)

    def heartbeat(self, timestamp):
        heartbeat = super().heartbeat(timestamp)
        if not self.stopped:
            self.reported = heartbeat.results
        return heartbeat._replace(results=self.reported)

    def _choose(self, now):
        task = super()._choose(now)
        return self._stage if task is Task.WAIT and self.held and self.runs(self.view.key) else task


class JoinsAnywhere(Member):
    def call(self, now, call):
        super().call(now, call._replace(boundary=True))


class IgnoresSilence(Member):
    def observe(self, view, heartbeats, now):
        self.detector.is_silent = lambda name: False
        return super().observe(view, heartbeats, now)


def _explore(member_class=Member):
    for seed in range(2000):
        _run(random_scenario(seed), member_class)


@pytest.mark.parametrize(
    ("planted", "symptom"),
    [
        (ReturnsWithoutTheVote, "is void"),
        (ForgetsWhatItHolds, "is void"),
        (VotesAfterItsReport, "is void|disagree"),
        (JoinsAnywhere, "inside a step"),
        (IgnoresSilence, "did not recover|hangs"),
    ],
)
def test_a_planted_bug_is_caught(planted, symptom):
    with pytest.raises(AssertionError, match=symptom):
        _explore(planted)


def test_a_verdict_of_the_furthest_member_is_caught(monkeypatch):
    monkeypatch.setattr(
        view_change,
        "committed_count",
        lambda heartbeats: max(heartbeat.results for heartbeat in heartbeats),
    )
    with pytest.raises(AssertionError, match=r"lost count|did not recover"):
        _explore()
