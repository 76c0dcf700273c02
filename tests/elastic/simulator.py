"""Runs the real `Member`s of a job over a made-up network, store and clock. A seed fixes a run.

Every message, to a peer or to the store, has a number and a random delay, and a fault strikes when
the message with its number is sent. `Simulation.run` raises `AssertionError` on a broken promise.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from typing import NamedTuple

from hetccl.elastic.protocol.member import Member
from hetccl.elastic.protocol.records import MemberInfo, Reason, Rules, Timeouts
from hetccl.elastic.protocol.tasks import Request, Task
from hetccl.engine.errors import MismatchError, UsageError

TIMEOUTS = Timeouts(timeout=8.0)
SILENCE = 1.0  # After which the engine gives up a link that delivers nothing.
STORE = "store"
LOSSES = [why for why in Reason if why.is_loss]
KINDS = ("crash", "pause", "isolate", "split", "sever", "reset", "outage", "lag", "drain", "join")


class Fault(NamedTuple):
    message: int
    kind: str
    on_sender: bool = True
    seconds: float = 0.0


class Scenario(NamedTuple):
    seed: int
    ranks: int
    rules: Rules
    faults: tuple = ()
    collectives: int = 6
    step: int = 1
    """Collectives a step."""
    shards: tuple = (1,)
    """The sizes of the replicas, which repeat."""

    def replica_of(self, number):
        """The process's replica, its shard, and that replica's size."""
        for replica, size in enumerate(itertools.cycle(self.shards)):
            if number < size:
                return replica, number, size
            number -= size


def random_scenario(seed, kinds=KINDS):
    rng = random.Random(seed)
    shards = rng.choice(((1,),) * 6 + ((2,), (2, 1, 3)))
    replicas = rng.randint(2, 5 if shards == (1,) else 3)
    ranks = sum(itertools.islice(itertools.cycle(shards), replicas))
    least, most = rng.choice((1, 1, 2)), ranks + rng.choice((0, 2, 2))
    rules = Rules(least, most, rng.random() < 0.05, rng.choice((None, 0.3)))
    at, faults = 0, []
    for _ in range(rng.randint(1, 4)):  # Half of them strike the recovery from the one before.
        at += rng.randrange(rng.choice((12, 60)) * ranks)
        seconds = rng.choice((0.05, 0.6, 1.2, 2.5))
        faults.append(Fault(at, rng.choice(kinds), rng.random() < 0.5, seconds))
    return Scenario(seed, ranks, rules, tuple(faults), step=rng.choice((1, 1, 2)), shards=shards)


class Process:
    """What `HeartbeatThread`, `DataPlane` and a training loop do round a member."""

    def __init__(self, world, number, initial):
        self.world, self.name = world, f"p{number:02}"
        replica, shard, shards = world.scenario.replica_of(number)
        island = ("a", "b", "")[replica % 3]
        info = MemberInfo(self.name, f"r{replica:02}", shard, island, shards=shards)
        self.member = world.member_class(info, "terms", world.scenario.rules, initial, TIMEOUTS)
        self.alive, self.draining, self.paused_until, self.lag = True, False, 0.0, 0.0
        self.strays_at = None
        """The place in a step at which it calls another collective than the rest."""
        self.state = []
        """Every result so far, as the weights of a model are."""
        self.inbox, self.failed, self.suspects = {}, set(), ()
        self._waiting, self._dialling, self._nudged = {}, set(), False
        self._threads = {"caller": self._caller(), "agent": self._heartbeat_thread()}

    def _resume(self, thread):
        """A thread yields a condition to wait for."""
        while self.alive and (thread not in self._waiting or self._waiting[thread]()):
            self._waiting[thread] = next(self._threads[thread], lambda: False)

    def wake(self):
        self._resume("caller")
        before = self._waiting.get("agent")
        self._resume("agent")
        if self._waiting.get("agent") is not before:
            self._resume("caller")

    def _sleep(self, seconds, unless=lambda: False):
        until = self.world.now + seconds
        self.world.at(until, self, lambda: None)
        yield lambda: self.world.now >= until or unless()

    def _caller(self):
        world, member = self.world, self.member
        outcome = yield from self._call(joining=True)
        while outcome is not Task.RAISE and len(self.state) < world.scenario.collectives:
            if self.draining and len(self.state) % world.scenario.step == 0:
                break
            lag, self.lag = self.lag, 0.0
            yield from self._sleep(lag + world.rng.random() * 0.02)
            outcome = yield from self._call(joining=False)
            if outcome is Task.LEFT_OUT:
                world.seen.add("left out")
                outcome = yield from self._call(joining=True)
                if outcome is Task.RETURN:
                    world.seen.add("came back")
        world.check_error(self, member.error)
        member.end(UsageError("closed"))
        if world.rng.random() < 0.7:  # The rest exit without a word.
            yield from self._ask(lambda: world.heartbeats.update({self.name: member.heartbeat(-1)}))
        world.crash(self, cleanly=True)

    def _call(self, joining):
        world, member, value = self.world, self.member, None
        boundary = joining or len(self.state) % world.scenario.step == 0
        member.call(world.now, Request(boundary, joining))
        while True:
            task, view = member.next_task(world.now), member.view
            self._nudged = True
            if task is Task.WAIT:
                seen = member.detector.at
                yield from self._sleep(1.0, lambda seen=seen: member.detector.at != seen)
            elif task is Task.RETURN and joining:
                assert self.state == world.results[: member.done], "it got the wrong state"
                assert member.done % world.scenario.step == 0, "it joined inside a step"
                return task
            elif task is Task.RETURN:
                assert len(self.state) + 1 == member.done, "it lost count"
                world.check_result(len(self.state), value)
                self.state.append(value)
                return task
            elif task in (Task.LEFT_OUT, Task.RAISE):
                return task
            else:
                try:
                    got = yield from self._do(task, view)
                except ConnectionError:
                    member.failed(self.suspects)
                    self.fail(view)
                except MismatchError as error:  # The agent may have a new view by then.
                    yield from self._sleep(world.rng.choice((0, 0.5)))
                    member.disagreed(error)
                    self.fail(view)
                else:
                    value = got if task is Task.RUN else value
                    member.finished(world.now)

    def _do(self, task, view):
        me, names = view.find(self.name), [info.name for info in view.members]
        topic = (task, len(self.state))
        if task is Task.OPEN:
            self.suspects = ()
            yield from self._sleep(self.world.delay())
        elif task is Task.CONNECT:
            donor = next(info.name for info in view.members if not info.needs_state)
            if me.needs_state:
                self.state = list((yield from self._receive(view, task, [donor]))[0])
            elif donor == self.name:
                self._send(
                    view, task, [s.name for s in view.members if s.needs_state], tuple(self.state)
                )
        elif task is Task.RUN:
            self.world.runs[self.name, len(self.state)] += 1
            self._send(view, topic, names, (me.id, len(self.state)))
            inputs = yield from self._receive(view, topic, names)
            return tuple(inputs), tuple(info.id for info in view.members), view.epoch
        else:
            yield from self._vote(view, topic, names)

    def _vote(self, view, topic, names):
        """Up to the first member, and down again."""
        task, number = topic
        strays = task is Task.GATE and number % self.world.scenario.step == self.strays_at
        self._send(view, (topic, "ballot"), names[:1], strays)
        if self.name == names[0]:
            ballots = yield from self._receive(view, (topic, "ballot"), names)
            self._send(view, (topic, "verdict"), names, any(ballots))
        if any((yield from self._receive(view, (topic, "verdict"), names[:1]))):
            raise MismatchError("different collectives")

    def _send(self, view, topic, names, payload=None):
        for peer in map(self.world.processes.get, names):

            def deliver(peer=peer):
                peer.inbox[view.key, topic, self.name] = payload

            if peer is self:
                deliver()
            elif not self.world.send(self, peer, deliver):
                self.world.break_link(self, peer, view, SILENCE)

    def _receive(self, view, topic, names):
        keys = [(view.key, topic, name) for name in names]

        def has_all():
            return all(key in self.inbox for key in keys)

        yield from self._sleep(
            TIMEOUTS.timeout + TIMEOUTS.heartbeat_timeout,  # The engine's deadline.
            lambda: has_all() or view.key in self.failed or not self.member.runs(view.key),
        )
        if not has_all():
            raise ConnectionError
        return [self.inbox[key] for key in keys]

    def fail(self, view, suspects=()):
        """The engine floods a failure, though perhaps not to all."""
        if view.key in self.failed:
            return
        self.failed.add(view.key)
        self.suspects = suspects
        for peer in (self.world.processes[info.name] for info in view.members):
            if peer is not self and self.world.rng.random() < 0.5:
                self.world.send(self, peer, lambda peer=peer: peer.failed.add(view.key))

    def _heartbeat_thread(self):
        world, member, news, changed = self.world, self.member, None, 0.0
        while not member.error:
            heartbeat = member.heartbeat(world.now)
            if heartbeat.news != news:
                news, changed = heartbeat.news, world.now

            def exchange(heartbeat=heartbeat):
                world.heartbeats[self.name] = heartbeat
                return world.view, dict(world.heartbeats)

            answer = yield from self._ask(exchange)
            if answer and (proposal := member.observe(*answer, world.now)):
                yield from self._ask(lambda old=answer[0], new=proposal: world.swap(old, new))
                changed = world.now
            for name in member.probes():
                if (member.view.key, name) not in self._dialling:
                    self._dial(name)
            pause = min(max((world.now - changed) / 2, 0.02), TIMEOUTS.poll(1))
            self._nudged = True
            yield from self._sleep(pause, lambda news=news: self._has_news(news))

    def _has_news(self, news):
        nudged, self._nudged = self._nudged, False
        return nudged and self.member.heartbeat(0).news != news

    def _dial(self, name):
        world, peer, key = self.world, self.world.processes[name], self.member.view.key
        self._dialling.add((key, name))

        def report():
            self._dialling.discard((key, name))
            if self.member.view.key == key:
                self.member.probed(name, reached)
                self._nudged = True

        is_cut = world.is_cut(self, peer)
        reached = peer.alive and not is_cut
        slow = is_cut and world.rng.random() < 0.7  # The rest get "no route to host" at once.
        world.at(world.now + (TIMEOUTS.heartbeat_timeout if slow else world.delay()), self, report)

    def _ask(self, action):
        """A request that times out may still take effect, even after a later one."""
        world, answers = self.world, []

        def serve():
            answer = action()
            world.send(STORE, self, lambda: answers.append(answer))

        world.send(self, STORE, serve)
        yield from self._sleep(TIMEOUTS.heartbeat_timeout / 3, lambda: answers)
        return answers[0] if answers else None


class Simulation:
    def __init__(self, scenario, member_class=Member):
        self.scenario, self.member_class = scenario, member_class
        self.rng, self.now = random.Random(scenario.seed), 0.0
        self.view, self.heartbeats, self.processes = None, {}, {}
        self.results, self.runs, self.seen = [], Counter(), set()
        self.messages, self._faults = 0, list(scenario.faults)
        self._events, self._order, self._cuts, self._struck = [], itertools.count(), [], set()

    def run(self):
        self._start(self.scenario.ranks, self.scenario.ranks)
        awaits_all = self.scenario.seed % 8 == 0  # Those left outside take long to give up.
        while any(
            p.alive and (p.member.is_in or awaits_all or not self._is_done()) for p in self._all()
        ):
            self.now, _, process, action = heapq.heappop(self._events)
            assert self.now < 10 * TIMEOUTS.timeout, "it hangs"
            if process is STORE:
                action()
            elif process.alive and process.paused_until > self.now:
                self.at(process.paused_until, process, action)
            elif process.alive:
                action()
                process.wake()
        assert self._is_done() or self._had_to_end(), "it gave up with enough ranks left"
        return self

    def _all(self):
        return list(self.processes.values())

    def _is_done(self):
        return len(self.results) == self.scenario.collectives

    def _start(self, count, initial, **traits):
        for number in range(len(self.processes), len(self.processes) + count):
            self.processes[f"p{number:02}"] = process = Process(self, number, initial)
            vars(process).update(traits)
            self.at(self.now, process, lambda: None)

    def _start_a_replica(self):
        _, _, shards = self.scenario.replica_of(len(self.processes))
        self._start(shards, 99)

    def at(self, time, process, action):
        heapq.heappush(self._events, (time, next(self._order), process, action))

    def delay(self):
        return self.rng.random() * (0.4 if self.rng.random() < 0.004 else 0.004)

    def send(self, sender, receiver, deliver):
        """False if a partition eats it. What a crashing process has in flight may be lost."""
        self.messages += self.view is not None or "restart" in self.seen
        while self._faults and self._faults[0].message < self.messages:
            fault = self._faults.pop(0)
            ends = [end for end in (sender, receiver) if end is not STORE]
            self._strike(fault, ends[0 if fault.on_sender else -1])
        if self.is_cut(sender, receiver):
            return False
        is_fragile = self.rng.random() < 0.5

        def arrive():
            if not (
                is_fragile
                and sender is not STORE
                and sender.name in self._struck
                and not sender.alive
            ):
                deliver()

        self.at(self.now + self.delay(), receiver, arrive)
        return True

    def is_cut(self, a, b):
        return any(
            self.now < until and ((a in one and b in other) or (b in one and a in other))
            for until, one, other in self._cuts
        )

    def _strike(self, fault, victim):
        everyone, until = self._all(), self.now + fault.seconds
        peer = self.rng.choice(everyone)
        half = [victim, *self.rng.sample(everyone, len(everyone) // 2)]
        match fault.kind:
            case "crash":
                self.crash(victim)
            case "pause":
                victim.paused_until = until
            case "isolate":
                self._cuts.append((until, [victim], [STORE, *everyone]))
            case "split":  # Both sides still have the store.
                self._cuts.append((until, half, [p for p in everyone if p not in half]))
            case "sever":
                self._cuts.append((until, [victim], [self.rng.choice((peer, STORE))]))
            case "reset" if victim.member.view and peer is not victim:
                self.break_link(victim, peer, victim.member.view, 0)
            case "outage":
                self._cuts.append((until, [STORE], everyone))
            case "lag":
                victim.lag = fault.seconds
            case "drain":
                self._struck.add(victim.name)
                victim.draining = True
            case "join":
                self.at(self.now, STORE, self._start_a_replica)
            case "restart":  # The store comes back empty.
                self._cuts.append((until, [STORE], everyone))
                self.view, self.heartbeats = None, {}
                self.seen.add("restart")
            case "idle newcomer":
                self.at(self.now, STORE, lambda: self._start(1, 99, lag=fault.seconds))
            case "stray newcomer":
                last = self.scenario.step - 1
                self.at(self.now, STORE, lambda: self._start(1, 99, strays_at=last))

    def break_link(self, a, b, view, after):
        for end, other in ((a, b), (b, a)):
            when = self.now + after + self.delay()
            self.at(when, end, lambda end=end, other=other: end.fail(view, (other.name,)))

    def crash(self, process, cleanly=False):
        process.alive = False
        if cleanly:
            return
        self._struck.add(process.name)
        if (view := process.member.view) and process.member.is_in:
            for info in view.members:
                if self.rng.random() < 0.5:  # The rest have no link to it.
                    self.break_link(process, self.processes[info.name], view, 0)

    def swap(self, old, new):
        if self.view is old:
            is_restored = old is None and "restart" in self.seen
            assert is_restored or new.done >= len(self.results), (
                "a result that was returned is void"
            )
            self.view = new
            self.seen.update(why for _, why in new.history[-1].events)

    def check_result(self, number, value):
        inputs, contributors, _ = value
        assert inputs == tuple((member, number) for member in contributors), "a wrong sum"
        assert len(contributors) >= self.scenario.rules.min_ranks, "too few contributors"
        if number == len(self.results):
            self.results.append(value)
        assert self.results[number] == value, "members disagree"

    def check_error(self, process, error):
        assert "did not recover" not in str(error), f"{process.name}: {error}"

    def _had_to_end(self):
        """Whether the faults left no store, or the last view too few members or no state."""
        rules = self.scenario.rules
        if any(until == math.inf and one == [STORE] for until, one, _ in self._cuts):
            return True
        if self.view is None or (rules.raises and any(why in self.seen for why in LOSSES)):
            return True
        members = self.view.members
        broken = {info.replica for info in members if info.name in self._struck}
        left = [info for info in members if info.replica not in broken]
        return len(left) < rules.min_ranks or all(info.needs_state for info in left)
