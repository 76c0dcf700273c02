"""Sums up a simulation: how busy each stage and link is, beside the bounds."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hetccl.engine.errors import UsageError
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology, Island, Uplink
from hetccl.topology.planner.strategy import Strategy, choose, total_bytes
from hetccl.topology.planner.tuning import Tuning
from hetccl.topology.predict import bounds
from hetccl.topology.predict.simulation import RECEIVE, SEND, Outcome, Span, simulate

# These two limit the number of chunks times the number of simulated ranks.
_MAX_IN_FULL = 1_000
_MAX_FOLDED = 10_000
_PIECE_BYTES = 768 << 10  # The size of one message of an all-to-all.


class Stage(NamedTuple):
    """One kind of work, on an uplink or on the rank of an island that does the most of it."""

    where: Island | Uplink
    name: str
    spans: list[Span]

    @property
    def seconds(self) -> float:
        return sum(span.stop - span.start for span in self.spans)


class Load(NamedTuple):
    """The bytes that an uplink moves, or each of an island's border ranks that have one rate."""

    where: Island | Uplink
    alike: int
    """The number of links that each have this load."""
    rate: float
    sent: float
    received: float


class Bottleneck(NamedTuple):
    where: Island | Uplink
    direction: str
    """`SEND` or `RECEIVE` for a link. It is empty for a rank's stream."""
    seconds: float


class Prediction(NamedTuple):
    """A simulated collective: its time, the bounds on that, and where the time goes."""

    topology: GroupTopology
    call: Collective
    strategy: Strategy | None
    """The strategy that was chosen, or None if no chunks cross a border."""
    folded: bool
    scale: float
    """How many times larger the call is than the part of it that was simulated."""
    seconds: float
    flat_ring: float | None
    lower_bound: float
    stages: list[Stage]
    loads: list[Load]

    @property
    def bottleneck(self) -> Bottleneck | None:
        """The busiest of the links and the ranks' streams."""
        busy: dict[tuple[Island | Uplink, str], list[Span]] = defaultdict(list)
        for stage in self.stages:
            direction = stage.name if stage.name in (SEND, RECEIVE) else ""
            busy[stage.where, direction] += stage.spans
        found = (Bottleneck(*resource, _covered(spans)) for resource, spans in busy.items())
        return max(found, key=lambda bottleneck: bottleneck.seconds, default=None)


def _covered(spans: list[Span]) -> float:
    """The seconds during which at least one of the spans lasts."""
    seconds = reached = 0.0
    for start, stop, _ in sorted(spans):
        seconds += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    return seconds


def predict(topology: GroupTopology, call: Collective) -> Prediction:
    """Simulates every rank if that is quick, and otherwise folds, and scales up from a part."""
    direct = call.kind is Kind.ALL_TO_ALL
    total = total_bytes(topology, call)
    strategy = None if direct else choose(topology, call, Tuning())
    if strategy is None:
        chunks = (topology.size + total // _PIECE_BYTES) // 4  # Its pieces take few steps each.
    else:
        chunks = len(topology.islands) + total // max(1, strategy.chunk_bytes)
    folded = not direct and chunks * topology.size > _MAX_IN_FULL
    work = chunks * (len(topology.islands) if folded else topology.size)
    scale = 1.0
    if work <= _MAX_FOLDED:
        outcome = simulate(topology, call, folded, strategy)
    elif strategy is None:
        raise UsageError(
            f"that is {work / _MAX_FOLDED:.2g} times as many steps as are simulated at most; "
            "lower --size, or describe fewer hosts"
        )
    else:  # The pipeline is full for nearly all of it, so the time is in proportion to the size.
        islands = len(topology.islands)
        part = max(_MAX_FOLDED // islands - islands, islands) * strategy.chunk_bytes / total
        shorter = call._replace(elements=max(1, int(call.elements * part)))
        scale = call.elements / shorter.elements
        outcome = _scaled(simulate(topology, shorter, folded, strategy), scale)
    by_weight = folded and not (strategy and strategy.single_rank)
    return Prediction(
        topology=topology,
        call=call,
        strategy=strategy if len(topology.islands) > 1 else None,
        folded=folded,
        scale=scale,
        seconds=outcome.seconds,
        flat_ring=bounds.flat_ring(topology, call),
        lower_bound=bounds.lower_bound(topology, call),
        stages=_stages(topology, outcome),
        loads=list(_loads(topology, outcome, by_weight)),
    )


def _scaled(outcome: Outcome, factor: float) -> Outcome:
    timelines = {
        key: [Span(*(value * factor for value in span)) for span in spans]
        for key, spans in outcome.timelines.items()
    }
    return Outcome(outcome.seconds * factor, timelines)


def _stages(topology: GroupTopology, outcome: Outcome) -> list[Stage]:
    busiest: dict[tuple[Island | Uplink, str], Stage] = {}
    for (actor, name), spans in outcome.timelines.items():
        where = actor if isinstance(actor, Uplink) else topology.island_of[actor]
        stage = Stage(where, name, spans)
        if stage.seconds > busiest.setdefault((where, name), stage).seconds:
            busiest[where, name] = stage
    places: dict[Island | Uplink, list[Stage]] = {island: [] for island in topology.islands}
    for stage in busiest.values():
        places.setdefault(stage.where, []).append(stage)
    return [stage for stages in places.values() for stage in stages if stage.seconds]


def _loads(topology: GroupTopology, outcome: Outcome, by_weight: bool) -> Iterator[Load]:
    def moved(actor: int | Uplink) -> list[float]:
        timelines = (outcome.timelines.get((actor, direction), ()) for direction in (SEND, RECEIVE))
        return [sum(span.nbytes for span in spans) for spans in timelines]

    for island in topology.islands:
        alike: dict[float, list[list[float]]] = defaultdict(list)
        most = moved(island.fastest)
        weights = island.slice_weights
        for rank, rate in island.rates.items():
            part = weights.get(rank, 0) / weights[island.fastest]
            alike[rate].append([part * nbytes for nbytes in most] if by_weight else moved(rank))
        # What other ranks send for themselves leaves by the same NICs.
        others = [moved(rank) for rank in island.ranks if rank not in island.rates]
        for rate, loads in sorted(alike.items(), reverse=True):
            sent, received = (
                sum(direction) / len(loads) for direction in zip(*loads, *others, strict=True)
            )
            yield Load(island, len(loads), rate, sent, received)
            others = []
    for uplink in dict.fromkeys(
        actor for actor, _ in outcome.timelines if isinstance(actor, Uplink)
    ):
        sent, received = moved(uplink)
        yield Load(uplink, 1, uplink.cost.rate, sent, received)
