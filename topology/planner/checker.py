"""Proves that the schedules of all ranks, together, are one correct collective.

It shares nothing with the planner but the meaning of the steps. Time and memory grow with the
arrays' size over the largest unit that all regions are multiples of.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from hetccl.engine.datatypes import Op, Reduction
from hetccl.engine.schedule import (
    Combine,
    ConsistencyCheck,
    Decode,
    Encode,
    Exchange,
    Primitive,
    Recv,
    Region,
    Schedule,
    ScheduleStep,
    Send,
    Space,
    VendorCall,
    footprint,
)
from hetccl.topology.collective import Collective
from hetccl.topology.group_topology import GroupTopology, Island
from hetccl.topology.planner.symbolic import Machine, MatchedSteps, ScheduleError

__all__ = ["ScheduleError", "check"]


def check(
    topology: GroupTopology, calls: Sequence[Collective], schedules: Sequence[Schedule]
) -> None:
    """Raise `ScheduleError` unless the schedules are legal, race-free, deadlock-free and right.

    Free of races, they give the same result in every order, so one order is run symbolically.
    """
    for rank, schedule in enumerate(schedules):
        for index, step in enumerate(schedule.steps):
            if fault := _illegal(topology.island_of[rank], step, schedule.needs_direct):
                raise ScheduleError(f"rank {rank}, step {index}: {fault}: {step.action}")
        _check_races(rank, schedule)
    machine = Machine(topology, calls, schedules)
    for steps in _order(topology, schedules):
        machine.run(steps)
    machine.verify()


def _illegal(island: Island, step: ScheduleStep, direct: bool) -> str | None:
    """Says why the island cannot run this step, or returns None if it can."""
    action = step.action
    capabilities = island.capabilities
    regions = [region for side in footprint(action) for region in side if region.nbytes]
    host_beside_device = not (capabilities.on_host or step.on_device)
    if host_beside_device and any(region.space is not Space.STAGING for region in regions):
        return "the host touches device memory"
    computes = (
        isinstance(action, VendorCall | Exchange | Combine | Encode | Decode) and step.on_device
    )
    if direct and isinstance(action, Combine) and not step.on_device:
        return "the host computes on device memory"
    if computes and not direct and any(region.space is Space.STAGING for region in regions):
        return "the device computes on host memory"
    if isinstance(action, VendorCall):
        if action.how is not None and action.how not in capabilities.library:
            return "the library lacks this reduction"
        nests = action.primitive in (Primitive.ALL_GATHER, Primitive.REDUCE_SCATTER)
        if nests and not capabilities.in_place and action.dst.overlaps(action.src):
            return "the library cannot work in place"
    if isinstance(action, Combine):
        if any(source != action.dst and source.overlaps(action.dst) for source in action.sources):
            return "the result partly overlaps an operand"
        if step.on_device and action.dst in action.sources[2:]:
            return "the result overwrites an operand that is yet to be read"
        needs = {action.how} if len(action.sources) > 1 else set()
        if action.divisor != 1:
            needs.add(Reduction(action.how.dtype, Op.AVG))
        if step.on_device and not needs <= capabilities.elementwise:
            return "the array library lacks this operation"
    return None


def predecessors(schedule: Schedule, one_queue: bool) -> Iterator[tuple[int, ...]]:
    """Yields the steps that each step waits for, with the one before it on its stream.

    On `one_queue` the device runs the steps of both streams in sequence.
    """
    previous: dict[bool, tuple[int, ...]] = {False: (), True: ()}
    for index, (action, after, on_device) in enumerate(schedule.steps):
        if not on_device:
            yield after
            continue
        stream = not one_queue and schedule.is_on_second_stream(action)
        yield after + previous[stream]
        previous[stream] = (index,)


def _check_races(rank: int, schedule: Schedule) -> None:
    # A set of steps is an integer here, with one bit for each step.
    ancestors: list[int] = []
    calls = 0
    accesses = _Accesses(schedule)
    for index, waits in enumerate(predecessors(schedule, one_queue=False)):
        if any(not 0 <= earlier < index for earlier in waits):
            raise ScheduleError(f"rank {rank}, step {index} waits for a step that is not earlier")
        before = 0
        for earlier in waits:
            before |= ancestors[earlier] | 1 << earlier
        ancestors.append(before)
        action = schedule.steps[index].action
        if isinstance(action, VendorCall | Exchange):
            if calls & ~before:
                raise ScheduleError(f"race: rank {rank}, step {index} has no fixed launch order")
            calls |= 1 << index
        for regions, writing in zip(footprint(action), (False, True), strict=True):
            for region in regions:
                conflicts = accesses.add(region, 1 << index, writing) & ~before
                if conflicts:
                    step = conflicts.bit_length() - 1
                    raise ScheduleError(f"race: rank {rank}, steps {step} and {index}, on {region}")


class _Accesses:
    """Records, as sets of bits, the steps that have touched each range between regions' ends."""

    def __init__(self, schedule: Schedule) -> None:
        regions = {r for step in schedule.steps for side in footprint(step.action) for r in side}
        ends = sorted({(r.space, at) for r in regions for at in (r.offset, r.stop)})
        self._place = {end: place for place, end in enumerate(ends)}
        self._users = [0] * len(ends)
        self._writers = [0] * len(ends)

    def add(self, region: Region, step: int, writing: bool) -> int:
        """Records an access, and returns the other steps that it conflicts with."""
        space = region.space
        conflicts = 0
        for place in range(self._place[space, region.offset], self._place[space, region.stop]):
            conflicts |= (self._users if writing else self._writers)[place]
            self._users[place] |= step
            if writing:
                self._writers[place] |= step
        return conflicts & ~step


def _order(topology: GroupTopology, schedules: Sequence[Schedule]) -> list[MatchedSteps]:
    """Matches the steps that run together, and orders the matches. A cycle is a deadlock.

    This is the worst case: no send is buffered, no rank leaves a vendor's call early, and no
    streams overlap.
    """
    keys = [list(_matching_keys(topology, rank, s)) for rank, s in enumerate(schedules)]
    matched: dict[Hashable, MatchedSteps] = defaultdict(dict)
    graph: TopologicalSorter[Hashable] = TopologicalSorter()
    for rank, schedule in enumerate(schedules):
        for index, waits in enumerate(predecessors(schedule, one_queue=True)):
            key, ranks = keys[rank][index]
            if rank in matched[key] or rank not in ranks:
                raise ScheduleError(f"rank {rank}, step {index} is one too many for {key}")
            matched[key][rank] = schedule.steps[index]
            graph.add(key, *(keys[rank][earlier][0] for earlier in waits))
    for key, ranks in {key: ranks for row in keys for key, ranks in row}.items():
        if absent := set(ranks) - matched[key].keys():
            raise ScheduleError(f"deadlock: ranks {sorted(absent)} never come to {key}")
    try:
        return [matched[key] for key in graph.static_order()]
    except CycleError as cycle:
        raise ScheduleError(f"deadlock: each waits for the one before: {cycle.args[1]}") from None


def _matching_keys(
    topology: GroupTopology, rank: int, schedule: Schedule
) -> Iterator[tuple[Hashable, Sequence[int]]]:
    """Yields each step's key, which matches it with other ranks' steps, and the ranks involved."""
    island = topology.island_of[rank]
    launched: dict[tuple[int, ...], int] = defaultdict(int)
    for index, (action, _, _) in enumerate(schedule.steps):
        if isinstance(action, Send | Recv):
            pair = (rank, action.peer) if isinstance(action, Send) else (action.peer, rank)
            yield ("message", pair, action.tag), pair
        elif isinstance(action, VendorCall | Exchange):
            ranks = island.communicator(rank, action.on_border)
            launched[ranks] += 1
            yield ("call", ranks, launched[ranks]), ranks
        elif isinstance(action, ConsistencyCheck):
            yield ("consistency check", action.round), range(topology.size)
        else:
            yield ("step", rank, index), (rank,)
