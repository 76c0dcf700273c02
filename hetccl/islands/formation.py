"""Forms a group's islands, with their border ranks and the costs of their levels.

A figure is the measured one, or else the described one, or else a default. All come from what the
ranks have told each other, so all plan alike. `hetccl plan` forms a described cluster here too.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hetccl.border.border_ranks import NicAccess, choose_border
from hetccl.topology import measured
from hetccl.topology.fleet import LinkSpeed, Path, Place
from hetccl.topology.group_topology import DEVICE_MEMORY, Cost, Costs, GroupTopology, Island, Uplink
from hetccl.topology.measured import Figures
from hetccl.vendors import CAPABILITIES

SITES = ("region", "site", "datacenter")
"""Levels with a slow link out of each domain, whether or not its speed is known."""
_SPLITTING = (*SITES, "island")
_SITE_UPLINK = Cost(1e-3, 100e9 / 8)
_HOST_MEMORY = Costs(Cost(100e-6, 2e9), Cost(20e-6, 4e9))
_TCP_SECONDS = 50e-6


class RankHardware(NamedTuple):
    """All that the forming of islands needs to know of one rank."""

    vendor: str
    emulated: bool
    island: str
    """Equal for the ranks of this vendor that its library can join."""
    host: str
    nics: Sequence[NicAccess]
    rdma: bool
    direct: bool
    """Whether its NICs reach its device's memory."""
    place: Place
    figures: Figures
    """The costs that were measured or described, by level."""


def form(members: Sequence[RankHardware]) -> GroupTopology:
    by_island: dict[object, list[int]] = defaultdict(list)
    for rank, member in enumerate(members):
        apart = tuple(domain for domain in member.place.path if domain.level in _SPLITTING)
        by_island[member.vendor, member.island, apart].append(rank)
    uplinks: dict[str, Uplink] = {}  # The first island under a domain speaks for all.
    islands = []
    for ranks in by_island.values():
        island = [members[rank] for rank in ranks]
        first = island[0]
        hosts = {rank: members[rank].host for rank in ranks}
        rates = choose_border(hosts, {rank: _rated(members[rank]) for rank in ranks})
        # With no other island to face, every rank takes part in whatever the library leaves to do.
        border, weights = (rates, tuple(rates.values())) if len(by_island) > 1 else (ranks, ())
        islands.append(
            Island(
                vendor=first.vendor,
                capabilities=CAPABILITIES[first.vendor],
                ranks=tuple(ranks),
                border=tuple(border),
                rate=math.fsum(rates.values()),
                border_weights=weights,
                uplinks=tuple(uplinks.setdefault(each.domain, each) for each in _uplinks(island)),
                costs=_costs(first),
                domains=1 if first.emulated else len(set(map(_fast_domain, island))),
                unstriped=min((_unstriped(members[rank]) for rank in rates), default=1),
                direct=all(members[rank].direct for rank in rates),
                over_tcp=not all(members[rank].rdma for rank in rates),
            )
        )
    return GroupTopology(tuple(islands))


def _rated(member: RankHardware) -> Sequence[NicAccess]:
    """The rank's NICs, with their measured speeds where there are any."""
    figures = ((end, member.figures.get(measured.nic(end.nic))) for end in member.nics)
    return [end._replace(gbps=cost.rate * 8e-9) if cost else end for end, cost in figures]


def _unstriped(member: RankHardware) -> float:
    """The part of the rank's rate that a small message gets.

    RDMA stripes all but the tiniest messages. TCP sends eager ones on its fastest rail.
    """
    speeds = [end.gbps for end in _rated(member)]
    return 1 if member.rdma else max(speeds) / math.fsum(speeds)


def _costs(member: RankHardware) -> Costs:
    figures = member.figures
    costs = _HOST_MEMORY if member.vendor == "cpu" else Costs()
    bus = DEVICE_MEMORY if member.direct else costs.bus
    nics = (figures.get(measured.nic(end.nic)) for end in member.nics)
    network = costs.network if member.rdma else _TCP_SECONDS
    return Costs(
        figures.get(measured.FABRIC) or cost_of(member.place.fabric, costs.fabric),
        figures.get(measured.BUS, bus),
        max((cost.latency for cost in nics if cost), default=network),
    )


def _uplinks(island: Sequence[RankHardware]) -> Iterator[Uplink]:
    """The uplinks of the domains that hold the whole island. An unknown speed is no limit."""
    first, paths = island[0], {member.place.path for member in island}
    for depth, level in enumerate(first.place.levels, 1):
        if len({path[:depth] for path in paths}) > 1:
            return
        domain = ", ".join(" ".join(domain) for domain in first.place.path[:depth])
        if level.name in SITES or level.uplink != LinkSpeed():
            default = _SITE_UPLINK if level.name in SITES else Cost(0, math.inf)
            cost = first.figures.get(measured.uplink(domain)) or cost_of(level.uplink, default)
            yield Uplink(domain, cost)


def _fast_domain(member: RankHardware) -> Path | str:
    depths = (depth for depth, level in enumerate(member.place.levels, 1) if level.fast)
    return member.place.path[: next(depths, 0)] or member.host


def cost_of(link: LinkSpeed, default: Cost) -> Cost:
    return Cost(
        default.latency if link.latency_us is None else link.latency_us * 1e-6,
        link.gbps * 1e9 / 8 if link.gbps else default.rate,
    )
