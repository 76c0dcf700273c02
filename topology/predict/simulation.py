"""Predicts a collective's time by running its real schedules on a model of the hardware.

A step starts when all that it waits for has ended, on every rank that takes part. Streams, NICs
and uplinks serve steps in the order in which they become ready. A device's step also waits until
the host has enqueued it, and pays for its flags. A large message waits for its receiver's grant,
and its sender for the acknowledgement.

A *folded* simulation runs one border rank for each island. The others hold slices in proportion
to their rates and so keep step with it. Its messages to one island start together, and load
the uplinks for all.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hetccl.engine.program import calls_of
from hetccl.engine.schedule import (
    Action,
    Combine,
    ConsistencyCheck,
    Decode,
    Encode,
    Exchange,
    Primitive,
    Recv,
    Schedule,
    ScheduleStep,
    Send,
    VendorCall,
    footprint,
)
from hetccl.topology import tree
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology, Island, Uplink, crossed, latency
from hetccl.topology.planner.checker import predecessors
from hetccl.topology.planner.pipeline import carrying_rank
from hetccl.topology.planner.planner import plan
from hetccl.topology.planner.strategy import Strategy, choose
from hetccl.topology.planner.tuning import EAGER_BYTES, Tuning
from hetccl.topology.predict.overheads import Overhead, overheads

SEND = "send"
RECEIVE = "receive"
_STAGES = {
    Primitive.ALL_REDUCE: "all-reduce inside",
    Primitive.REDUCE: "reduce inside",
    Primitive.REDUCE_SCATTER: "reduce inside",
    Primitive.ALL_GATHER: "spread inside",
    Primitive.BROADCAST: "spread inside",
}


class Span(NamedTuple):
    """The time for which one step occupied a stream, a NIC or an uplink."""

    start: float
    stop: float
    nbytes: float


class Outcome(NamedTuple):
    seconds: float
    timelines: dict[tuple[int | Uplink, str], list[Span]]
    """The spans of each rank and uplink, by stage. A rank's `SEND` and `RECEIVE` are its NICs."""


@dataclass(eq=False)
class _Event:
    """The matched steps of one or more ranks, which start together."""

    steps: list[tuple[int, ScheduleStep]] = field(default_factory=list)
    overheads: list[Overhead] = field(default_factory=list)
    """Those of each step."""
    waiters: list["_Waiter"] = field(default_factory=list)
    pending: int = 0
    """The number of waits of this event that have not yet ended."""
    ready: float = 0


class _Waiter(NamedTuple):
    """An event that waits for another."""

    event: _Event
    for_acknowledgement: bool
    """Whether it waits for the sender's end of a message."""
    delay: float
    """The seconds from the end of the one to the start of the other."""


def simulate(
    topology: GroupTopology,
    call: Collective,
    folded: bool = False,
    strategy: Strategy | None = None,
) -> Outcome:
    """Simulates every rank making `call`. An all-to-all cannot be folded."""
    if call.kind is not Kind.ALL_TO_ALL:
        strategy = strategy or choose(topology, call, Tuning())
    return _Simulation(topology, call, strategy, folded).run()


class _Simulation:
    """A discrete-event simulation of one collective."""

    def __init__(
        self, topology: GroupTopology, call: Collective, strategy: Strategy | None, folded: bool
    ) -> None:
        self._topology = topology
        self._call = call
        self._folded = folded
        # The ranks that carry data, and how many times its own bytes each represents.
        self._represents = dict.fromkeys(range(topology.size), 1.0)
        if folded:
            assert strategy is not None
            self._represents = dict(self._representative(i, strategy) for i in topology.islands)
        self._free: dict[Hashable, float] = defaultdict(float)
        self._timelines: dict[tuple[int | Uplink, str], list[Span]] = defaultdict(list)
        self._events: dict[Hashable, _Event] = defaultdict(_Event)
        self._with_second_stream: set[int] = set()
        # A root's exchanges are longer than any other rank's, so the root is always simulated.
        roots = [] if call.root is None else [call.root]
        for rank in {*self._represents, *roots}:
            direct = topology.island_of[rank].direct
            self._add_schedule(rank, plan(topology, call, rank, Tuning(), strategy, direct))

    def _representative(self, island: Island, strategy: Strategy) -> tuple[int, float]:
        if not strategy.single_rank or len(self._topology.islands) == 1:
            return island.fastest, island.width
        root = self._call.root
        return carrying_rank(island, root if root in island.ranks else None), 1

    def _add_schedule(self, rank: int, schedule: Schedule) -> None:
        if schedule.overlaps_calls:
            self._with_second_stream.add(rank)
        flag = self._topology.island_of[rank].costs.bus.latency
        mine = [self._events[key] for key in self._keys(rank, schedule)]
        extra = overheads(schedule)
        for index, waits in enumerate(predecessors(schedule, one_queue=False)):
            event, step = mine[index], schedule.steps[index]
            event.steps.append((rank, step))
            event.overheads.append(extra[index])
            lead = flag * extra[index].waits
            if isinstance(step.action, Recv):
                lead = self._control_message(rank, step.action)
            event.ready = max(event.ready, extra[index].enqueued_at + lead)
            for earlier in (earlier for earlier in waits if mine[earlier] is not event):
                is_send = isinstance(schedule.steps[earlier].action, Send)
                delay = flag * extra[earlier].signals + lead
                mine[earlier].waiters.append(_Waiter(event, is_send, delay))
                event.pending += 1

    def _keys(self, rank: int, schedule: Schedule) -> Iterator[Hashable]:
        """Yields each step's key, which is equal for the steps of one event."""
        island_of = self._topology.island_of
        launched = Counter[tuple[int, ...]]()
        for index, (action, _, _) in enumerate(schedule.steps):
            if isinstance(action, Send | Recv):
                pair = (rank, action.peer) if isinstance(action, Send) else (action.peer, rank)
                yield (*(island_of[end] if self._folded else end for end in pair), action.tag)
            elif isinstance(action, VendorCall | Exchange):
                pair_of_call = island_of[rank].pair_of(rank) if action.on_border else ()
                launched[pair_of_call] += 1
                yield "call", island_of[rank], pair_of_call, launched[pair_of_call]
            else:
                yield action if isinstance(action, ConsistencyCheck) else (rank, index)

    def run(self) -> Outcome:
        queue: list[tuple[float, int, _Event]] = []
        sequence = itertools.count()
        seconds = 0.0
        left = len(self._events)

        def enqueue_if_ready(event: _Event) -> None:
            if not event.pending:
                heapq.heappush(queue, (event.ready, next(sequence), event))

        for event in self._events.values():
            enqueue_if_ready(event)
        while queue:
            ready, _, event = heapq.heappop(queue)
            stop, acknowledged = self._serve(event.steps, ready)
            seconds = max(seconds, acknowledged, self._note_flags(event, stop))
            left -= 1
            for waiter, for_acknowledgement, delay in event.waiters:
                ended = acknowledged if for_acknowledgement else stop
                waiter.ready = max(waiter.ready, ended + delay)
                waiter.pending -= 1
                enqueue_if_ready(waiter)
        assert not left, "the schedules deadlock"
        return Outcome(seconds, dict(self._timelines))

    def _note_flags(self, event: _Event, stop: float) -> float:
        """Puts an event's flags on the timelines, and returns when the last is written."""
        last = stop
        for (rank, _), (_, waits, signals) in zip(event.steps, event.overheads, strict=True):
            flag = self._topology.island_of[rank].costs.bus.latency
            if waits:
                self._timelines[rank, "flags"].append(
                    Span(event.ready - waits * flag, event.ready, 0)
                )
            if signals:
                self._timelines[rank, "flags"].append(Span(stop, stop + signals * flag, 0))
                last = max(last, stop + signals * flag)
        return last

    def _serve(self, steps: list[tuple[int, ScheduleStep]], ready: float) -> tuple[float, float]:
        """Runs an event. Returns when it ends, and when a sender learns that it has."""
        rank, (action, _, _) = steps[0]
        island = self._topology.island_of[rank]
        if isinstance(action, Send | Recv):
            return self._message(steps, ready)
        if isinstance(action, ConsistencyCheck):
            stop = ready + self._consistency_check_seconds()
        elif isinstance(action, VendorCall | Exchange):
            stop = self._vendor_call(island, steps, ready)
        elif isinstance(action, Encode | Decode):
            nbytes = max(action.src.nbytes, action.dst.nbytes)
            seconds = island.convert_seconds(nbytes, calls_of(action))
            stop = self._occupy(rank, type(action).__name__.lower(), ready, seconds, nbytes)
        else:
            nbytes = _nbytes(action)
            stage, seconds = "copy", island.costs.bus.seconds(nbytes)
            if isinstance(action, Combine):
                stage = "add"
                divisions = 0 if action.divisor == 1 else 1
                seconds = (len(action.sources) - 1) * island.add_seconds(
                    nbytes
                ) + divisions * seconds
            stop = self._occupy(rank, stage, ready, seconds, nbytes)
        return stop, stop

    def _control_message(self, rank: int, action: Send | Recv) -> float:
        """The seconds that a message's grant or acknowledgement takes. An eager one has neither."""
        here, there = (self._topology.island_of[end] for end in (rank, action.peer))
        is_eager = _nbytes(action) <= EAGER_BYTES and not (here.direct or there.direct)
        return 0 if is_eager else latency(here, there)

    def _message(self, steps: list[tuple[int, ScheduleStep]], start: float) -> tuple[float, float]:
        stop = start
        for rank, (action, _, _) in steps:
            assert isinstance(action, Send | Recv)
            here, there = (self._topology.island_of[end] for end in (rank, action.peer))
            direction = SEND if isinstance(action, Send) else RECEIVE
            nbytes = _nbytes(action)
            if rank not in self._represents:
                continue
            rate = self._rate(rank) * (here.unstriped if nbytes <= EAGER_BYTES else 1)
            stop = max(stop, self._occupy(rank, direction, start, nbytes / rate, nbytes))
            total = nbytes * self._represents[rank]
            leaves, _ = crossed(here, there)
            for uplink in leaves:
                seconds = total / uplink.cost.rate
                stop = max(stop, self._occupy(uplink, direction, start, seconds, total))
        assert isinstance(action, Send | Recv)
        arrival = stop + latency(here, there)
        acknowledgement = self._control_message(rank, action)
        return arrival, arrival + acknowledgement if acknowledgement else stop

    def _vendor_call(
        self, island: Island, steps: list[tuple[int, ScheduleStep]], ready: float
    ) -> float:
        _, (action, _, _) = steps[0]
        members = len(island.ranks)
        assert isinstance(action, VendorCall | Exchange)
        if action.on_border:
            stage, nics = "add", 0.0
            nbytes = action.dst.nbytes if isinstance(action, VendorCall) else _nbytes(action)
            seconds = island.pair_seconds(nbytes)
        elif isinstance(action, VendorCall):
            nbytes = _nbytes(action) * (2 if action.primitive is Primitive.ALL_REDUCE else 1)
            stage = _STAGES[action.primitive]
            seconds = island.call_seconds(nbytes, members)
            nics = island.nic_seconds(nbytes)
        else:
            sides = [side for _, step in steps for side in footprint(step.action)]
            nbytes = max(sum(region.nbytes for region in side) for side in sides)
            stage = "exchange inside"
            nics = island.nic_seconds(nbytes * members / island.domains)
            seconds = max(island.costs.fabric.seconds(nbytes), island.call_seconds(0, 1) + nics)
        ranks = [rank for rank, _ in steps]
        start = max(ready, *(self._free[self._resource(rank, stage)] for rank in ranks))
        stops = [self._occupy(rank, stage, start, seconds, nbytes) for rank in ranks]
        for rank in (rank for rank in ranks if nics and rank in island.slice_weights):
            sent = nics * island.rates[rank]
            stops += [
                self._occupy(rank, direction, start, nics, sent) for direction in (SEND, RECEIVE)
            ]
        return max(stops)

    def _occupy(
        self, actor: int | Uplink, stage: str, ready: float, seconds: float, nbytes: float
    ) -> float:
        """Queues work on a resource, and returns when it ends."""
        resource = self._resource(actor, stage)
        start = max(ready, self._free[resource])
        self._free[resource] = start + seconds
        self._timelines[actor, stage].append(Span(start, start + seconds, nbytes))
        return start + seconds

    def _resource(self, actor: int | Uplink, stage: str) -> Hashable:
        """A NIC or an uplink has one for each direction. A rank's other stages share streams."""
        if stage in (SEND, RECEIVE):
            return actor, stage
        return actor, actor in self._with_second_stream and stage in _STAGES.values()

    def _rate(self, rank: int) -> float:
        island = self._topology.island_of[rank]
        if self._call.kind is Kind.ALL_TO_ALL:
            return island.rate / len(island.ranks)
        return island.rates.get(rank) or island.rates[island.fastest]

    def _consistency_check_seconds(self) -> float:
        """The time to go up the tree, across its two roots, and down."""
        islands = self._topology.islands
        across = max(latency(islands[0], island) for island in islands)
        if len(islands) == 1:
            return (1 + 2 * _depth(self._topology.size, roots=2)) * across
        inside = max(_depth(len(i.ranks), roots=1) * i.costs.network for i in islands)
        return (1 + 2 * _depth(len(islands), roots=2)) * across + 2 * inside


def _depth(ranks: int, roots: int) -> int:
    """The number of levels below the roots of a tree."""
    levels, level = 0, roots
    while ranks > level:
        ranks -= level
        level *= tree.FAN_OUT
        levels += 1
    return levels


def _nbytes(action: Action) -> int:
    if isinstance(action, VendorCall):
        return max(action.src.nbytes, action.dst.nbytes)
    return max((region.nbytes for side in footprint(action) for region in side), default=0)
