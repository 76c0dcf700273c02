"""Two formulas to compare a prediction with: the least time possible, and a flat ring's time."""

import math
from collections import defaultdict
from typing import NamedTuple

from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology, Island, Uplink, crossed, latency
from hetccl.topology.planner.compression import codec_for
from hetccl.topology.planner.strategy import total_bytes


class _Part(NamedTuple):
    """The ranks on one side of a cut, and the rate of the links across it."""

    ranks: float
    has_root: bool | None
    """Whether the root is inside. It is None for like parts, of which at most one has it."""
    rate: float
    times: int = 1
    """The number of like parts that this one represents."""


def lower_bound(topology: GroupTopology, call: Collective) -> float:
    """The seconds that any algorithm needs to move the bytes that must cross the slowest cut."""
    islands = topology.islands
    nbytes = total_bytes(topology, call)
    under: dict[Uplink, list[Island]] = defaultdict(list)
    for island in islands:
        for uplink in island.uplinks:
            under[uplink].append(island)
    root_island = None if call.root is None else topology.island_of[call.root]
    by_island, by_fast_domain, by_rank = [], [], []
    for island in islands:
        ranks = len(island.ranks)
        domain_rate = island.rate / island.domains
        rank_rate = island.costs.fabric.rate + domain_rate
        by_island.append(_Part(ranks, has_root=island is root_island, rate=island.rate))
        by_fast_domain.append(
            _Part(ranks / island.domains, has_root=None, rate=domain_rate, times=island.domains)
        )
        by_rank.append(_Part(1, has_root=None, rate=rank_rate, times=ranks))
    partitions = [by_island, by_fast_domain, by_rank]
    domains = [
        _Part(sum(len(i.ranks) for i in inside), root_island in inside, uplink.cost.rate)
        for uplink, inside in under.items()
    ]
    parts = (part for parts in (*partitions, domains) for part in parts)
    least = [
        _crossing(call.kind, p, topology.size) / p.rate for p in parts if p.ranks < topology.size
    ]
    if call.kind is Kind.ALL_REDUCE:
        for partition in partitions:
            # K parts send 2(K - 1) times the array between them.
            rate = math.fsum(part.rate * part.times for part in partition)
            least.append(2 * (sum(part.times for part in partition) - 1) / rate)
    codec = codec_for(topology, call)
    return nbytes * max(least, default=0) * (codec.ratio if codec else 1)


def _crossing(kind: Kind, part: _Part, size: int) -> float:
    """The times that the array must cross into or out of a part, whichever is more."""
    inside = part.ranks / size
    if kind is Kind.ALL_TO_ALL:
        return part.ranks * (1 - inside)
    if kind in (Kind.GATHER, Kind.SCATTER):
        if part.has_root is None:
            return min(inside, 1 - inside)
        return 1 - inside if part.has_root else inside
    return max(inside, 1 - inside) if kind.has_blocks else 1


def flat_ring(topology: GroupTopology, call: Collective) -> float | None:
    """The seconds that an ideal ring of all ranks takes, or None if the collective has no ring.

    It goes island by island and uses every rail. It needs a library that joins all vendors, has no
    copies, and has latency only between hosts.
    """
    if call.kind in (Kind.ALL_TO_ALL, Kind.GATHER, Kind.SCATTER) or topology.size == 1:
        return None
    islands = sorted(topology.islands, key=lambda island: [u.domain for u in island.uplinks])
    rates = []
    lap = 0.0
    for island, after in zip(islands, [*islands[1:], islands[0]], strict=True):
        if len(island.ranks) > island.domains:
            rates.append(island.costs.fabric.rate)
        if len(islands) > 1 or island.domains > 1:
            rates.append(island.rate / island.domains)
            lap += latency(island, after) + (island.domains - 1) * island.costs.network
        rates += [uplink.cost.rate for side in crossed(island, after) for uplink in side]
    laps = 2 if call.kind is Kind.ALL_REDUCE else 1
    part = 1 if call.root is not None else (topology.size - 1) / topology.size
    return laps * (lap + part * total_bytes(topology, call) / min(rates))
