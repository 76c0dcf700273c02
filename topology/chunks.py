"""Cuts a collective into chunks, and says where each starts, is finished, and ends up."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from hetccl.engine import datatypes as dt
from hetccl.topology.cluster import Cluster, Island
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.tuning import Tuning

_MOST_ISLANDS_IN_ONE_HOP = 8

Run = tuple[int, int]
"""An offset into a user's array, and a length."""


class End(NamedTuple):
    """Where a chunk is in the users' arrays: on every rank, or on some ranks of one island."""

    runs: tuple[Run, ...]
    """What each of these ranks has. The chunk is those runs, rank after rank."""
    ranks: tuple[int, ...] | None = None
    """None if every rank has all of the chunk. As a source, those copies are reduced."""


class Chunk(NamedTuple):
    nbytes: int
    source: End
    owners: tuple[Island, ...]
    """Where it is finished. More than one island only if they cannot round differently."""
    sink: End


Round = list[Chunk]
"""Chunks that move together, in different directions."""


def cut(cluster: Cluster, call: Collective, size: int, tuning: Tuning) -> list[Round]:
    """Chunks of at most `size` bytes, in rounds of at most one for each island."""
    if not call.kind.has_blocks:
        return _cut_whole(cluster, call, size, tuning)
    queues = [_cut_blocks(cluster, island, call, size, tuning) for island in cluster.islands]
    return [[chunk for chunk in heads if chunk] for heads in zip_longest(*queues)]


def is_small(cluster: Cluster, call: Collective, size: int, tuning: Tuning) -> bool:
    """Whether one rank an island carries everything, in one chunk."""
    widest = max(len(island.border) for island in cluster.islands)
    return total_bytes(cluster, call) <= min(tuning.small_bytes, size // widest)


def total_bytes(cluster: Cluster, call: Collective) -> int:
    return call.nbytes * (cluster.size if call.kind.has_blocks else 1)


def _cut_whole(cluster: Cluster, call: Collective, size: int, tuning: Tuning) -> list[Round]:
    """Owners take turns, which spreads the traffic evenly and keeps both directions busy."""
    root = None if call.root is None else (call.root,)
    sources, sinks = (root, None) if call.kind is Kind.BROADCAST else (None, root)

    def chunk(run: Run, owners: tuple[Island, ...]) -> Chunk:
        return Chunk(run[1], End((run,), sources), owners, End((run,), sinks))

    if is_small(cluster, call, size, tuning):
        return [[chunk((0, call.nbytes), _nearest_owners(cluster, call))]]
    owners = _rotating_owners(cluster, call)
    grain = math.lcm(*(len(island.border) for island in cluster.islands))
    runs = _even_runs(call, size, len(owners), grain)
    return [
        [chunk(run, (owner,)) for run, owner in zip(runs[first:], owners, strict=False)]
        for first in range(0, len(runs), len(owners))
    ]


def _nearest_owners(cluster: Cluster, call: Collective) -> tuple[Island, ...]:
    if call.root is not None:
        return (cluster.island_of[call.root],)
    exact = call.dtype not in dt.FLOATS + dt.COMPLEX
    same_kernels = all(island.capabilities.on_host for island in cluster.islands)
    if (exact or same_kernels) and len(cluster.islands) <= _MOST_ISLANDS_IN_ONE_HOP:
        return cluster.islands
    return cluster.islands[:1]


def _rotating_owners(cluster: Cluster, call: Collective) -> Sequence[Island]:
    if call.root is None:
        return cluster.islands
    home = cluster.island_of[call.root]
    # Among three or more, the others relay, so that the root's island moves each byte once.
    return [i for i in cluster.islands if i is not home] if len(cluster.islands) > 2 else [home]


def _cut_blocks(
    cluster: Cluster, island: Island, call: Collective, size: int, tuning: Tuning
) -> Iterator[Chunk]:
    """The chunks that hold the blocks of one island's ranks: the same stretch of each block."""
    segment = min(call.nbytes, size, max(size // len(island.ranks), tuning.min_segment_bytes))
    runs = _even_runs(call, segment)
    together = max(1, size // max(nbytes for _, nbytes in runs))
    root = None if call.root is None else (call.root,)
    for offset, nbytes in runs:
        for first in range(0, len(island.ranks), together):
            ranks = island.ranks[first : first + together]
            apart = End(((offset, nbytes),), ranks)
            joined = End(_merge((rank * call.nbytes + offset, nbytes) for rank in ranks), root)
            gathers = call.kind in (Kind.ALL_GATHER, Kind.GATHER)
            source, sink = (apart, joined) if gathers else (joined, apart)
            yield Chunk(nbytes * len(ranks), source, (island,), sink)


def _even_runs(call: Collective, most: int, multiple: int = 1, grain: int = 1) -> list[Run]:
    """Nearly equal runs of at most `most` bytes, a multiple of `multiple` of them.

    Long runs are aligned for vector loads, and divide evenly among `grain` ranks.
    """
    longest = min(most, call.nbytes // multiple)
    step = next((step for step in (256 * grain, 256) if 32 * step <= longest), 1)
    step = math.lcm(step, call.dtype.size)
    steps = -(-call.nbytes // step)
    pieces = -(-steps // (max(1, most // step) * multiple)) * multiple
    edges = (min(call.nbytes, steps * piece // pieces * step) for piece in range(pieces + 1))
    return [(start, stop - start) for start, stop in pairwise(edges) if stop > start]


def _merge(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for offset, nbytes in runs:
        if merged and sum(merged[-1]) == offset:
            merged[-1] = (merged[-1][0], merged[-1][1] + nbytes)
        else:
            merged.append((offset, nbytes))
    return tuple(merged)
