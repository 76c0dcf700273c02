"""Cuts a collective into chunks, and says where each starts, is finished, and ends up."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology, Island
from hetccl.topology.planner.compression import codec_for
from hetccl.topology.planner.layout import ALIGNMENT
from hetccl.topology.planner.strategy import Strategy, crosses_once
from hetccl.topology.planner.tuning import MAX_SEGMENTS, RAMP, Tuning

Run = tuple[int, int]
"""An offset into a user's array, and a length."""


class End(NamedTuple):
    """A chunk's source or sink in the users' arrays: on every rank, or on some of one island."""

    runs: tuple[Run, ...]
    """The runs that each of the ranks has. The chunk is those runs, rank after rank."""
    ranks: tuple[int, ...] | None = None
    """The ranks, or None if every rank has the whole chunk. A source's copies are then reduced."""


class Chunk(NamedTuple):
    """A part of a collective that moves through the pipeline as one."""

    nbytes: int
    source: End
    owners: tuple[Island, ...]
    """The islands that finish the chunk. There are several only if they all round alike."""
    sink: End


Round = list[Chunk]
"""The chunks that move at the same time, in different directions."""


def cut(
    topology: GroupTopology, call: Collective, strategy: Strategy, tuning: Tuning
) -> list[Round]:
    """Cuts a collective into rounds, each with at most one chunk for each island."""
    if not call.kind.has_blocks:
        return _cut_whole(topology, call, strategy)
    queues = [_cut_blocks(island, call, strategy, tuning) for island in topology.islands]
    return [[chunk for chunk in heads if chunk] for heads in zip_longest(*queues)]


def _cut_whole(topology: GroupTopology, call: Collective, strategy: Strategy) -> list[Round]:
    """Cuts an array that has no blocks.

    Owners take turns, which spreads the traffic and keeps both directions busy.
    """
    root = None if call.root is None else (call.root,)
    sources, sinks = (root, None) if call.kind is Kind.BROADCAST else (None, root)

    def chunk(offset: int, nbytes: int, owners: tuple[Island, ...]) -> Chunk:
        runs = ((offset, nbytes),)
        return Chunk(nbytes, End(runs, sources), owners, End(runs, sinks))

    if strategy.single_rank:
        return [[chunk(0, call.nbytes, _nearest_owners(topology, call, strategy))]]
    routes = strategy.routes
    owners = routes.owners if call.root is None else routes.relays(topology.island_of[call.root])
    widths = (len(ranks) for i in topology.islands for ranks in (i.ranks, i.slice_weights))
    codec = codec_for(topology, call)
    unit = max(ALIGNMENT, codec.block_bytes if codec else 0)
    runs = _runs(call, strategy.chunk_bytes, strategy.ramped, [*owners.values()], widths, unit)
    rounds = []
    for first in range(0, len(runs), len(owners)):
        owned = zip(owners, runs[first:], strict=False)
        rounds.append([chunk(at, nbytes, (owner,)) for owner, (at, nbytes) in owned if nbytes])
    return rounds


def _nearest_owners(
    topology: GroupTopology, call: Collective, strategy: Strategy
) -> tuple[Island, ...]:
    """The owners with which a collective of one chunk takes the fewest hops."""
    if call.root is not None:
        return (topology.island_of[call.root],)
    if crosses_once(topology, call, strategy):
        return topology.islands
    return topology.islands[:1]


def _cut_blocks(
    island: Island, call: Collective, strategy: Strategy, tuning: Tuning
) -> Iterator[Chunk]:
    """The chunks that hold the blocks of one island's ranks: the same range of each block."""
    size = strategy.chunk_bytes
    members = len(island.ranks)
    segment = max(size // min(members, MAX_SEGMENTS), tuning.min_segment_bytes)
    if members > MAX_SEGMENTS and call.nbytes <= size:
        segment = call.nbytes  # Whole blocks of neighbours need no packing.
    runs = _runs(call, min(size, segment), strategy.ramped and segment < call.nbytes)
    together = max(1, size // max(nbytes for _, nbytes in runs))
    if segment < call.nbytes:
        together = min(together, MAX_SEGMENTS)
    root = None if call.root is None else (call.root,)
    for offset, nbytes in runs:
        if not nbytes:
            continue
        for first in range(0, members, together):
            ranks = island.ranks[first : first + together]
            apart = End(((offset, nbytes),), ranks)
            joined = End(_merge((rank * call.nbytes + offset, nbytes) for rank in ranks), root)
            gathers = call.kind in (Kind.ALL_GATHER, Kind.GATHER)
            source, sink = (apart, joined) if gathers else (joined, apart)
            yield Chunk(nbytes * len(ranks), source, (island,), sink)


def _runs(
    call: Collective,
    max_bytes: int,
    ramped: bool,
    weights: Sequence[int] = (1,),
    widths: Iterable[int] = (),
    unit: int = ALIGNMENT,
) -> list[Run]:
    """Cuts the array into runs of at most `max_bytes`: one for each weight in each round.

    Some runs may be empty. Long ones are aligned to `unit`, and divide evenly by each of `widths`.
    """
    longest = min(max_bytes, call.nbytes // len(weights))
    steps = (unit * math.lcm(*widths), unit)
    alignment = next((step for step in steps if 32 * step <= longest), 1)
    step = math.lcm(alignment, call.dtype.size)
    count = -(-call.nbytes // step)
    # The rounds have relative sizes, in which a full round is `full`.
    *ramp, full = RAMP if ramped else (1,)
    steps_a_run = max(1, max_bytes // step)
    needed = -(-count * full * max(weights) // (steps_a_run * sum(weights)))
    full_rounds = max(1, -(-(needed - 2 * sum(ramp)) // full))
    rounds = [*ramp, *[full] * full_rounds, *reversed(ramp)]
    sums = [*accumulate((size * weight for size in rounds for weight in weights), initial=0)]
    edges = (min(call.nbytes, count * before // sums[-1] * step) for before in sums)
    return [(start, stop - start) for start, stop in pairwise(edges)]


def _merge(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for offset, nbytes in runs:
        if merged and sum(merged[-1]) == offset:
            start, length = merged[-1]
            merged[-1] = (start, length + nbytes)
        else:
            merged.append((offset, nbytes))
    return tuple(merged)
