"""Forms the topology of a job on all of a cluster's devices, and varies it for what-ifs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from hetccl.engine.errors import UsageError
from hetccl.islands import formation
from hetccl.islands.described import ranks_of_host
from hetccl.topology.fleet import HOST, Fleet, Host, LinkSpeed, by_domain
from hetccl.topology.group_topology import GroupTopology
from hetccl.topology.hostlists import expand
from hetccl.topology.measured import Measured
from hetccl.topology.placement import Group, place

MAX_RANKS = 1 << 17
MAX_ISLANDS = 64
_GBPS = (0.001, 1e7)
_MAX_LATENCY_US = 100e6


class Assumptions(NamedTuple):
    tcp: bool
    costs: Measured


def form(fleet: Fleet, assumed: Assumptions, down: Sequence[str] = ()) -> GroupTopology:
    """The topology of a group with a rank on every device.

    Each of `down` names a NIC that is down, either on all hosts or as `HOSTS:NIC`.
    """
    if all(host.devices == 0 for host in fleet.hosts):
        raise UsageError("the description has no hosts with devices; list some")
    ranks = sum(host.devices or 1 for host in fleet.hosts)
    if ranks > MAX_RANKS:
        raise UsageError(f"that is {ranks:,} ranks, and the limit is {MAX_RANKS:,}; describe fewer")
    _refuse_absurd_speeds(fleet, assumed.costs)
    members = [
        member
        for host in fleet.in_tree_order()
        for member in ranks_of_host(fleet, host, assumed.tcp, assumed.costs)
    ]
    topology = formation.form(members)
    if len(topology.islands) > MAX_ISLANDS:
        raise UsageError(
            f"that is {len(topology.islands):,} islands, and the limit is {MAX_ISLANDS}; a host "
            "with no vendor is a cpu island, so give the hosts their vendors"
        )
    return _without(topology, members, _lost(fleet, down)) if down else topology


def _refuse_absurd_speeds(fleet: Fleet, costs: Measured) -> None:
    speeds = {level.uplink: f"the level {level.name}" for level in fleet.levels}
    for host in fleet.hosts:
        speeds.setdefault(host.fabric, f"the fabric of {host.name}")
        for nic in host.nics:
            speeds.setdefault(nic.link, f"{nic.name} of {host.name}")
    for hosts in costs.figures.values():
        for name, figures in hosts.items():
            for level, cost in figures.items():
                speed = LinkSpeed(cost.rate * 8e-9, cost.latency * 1e6)
                speeds.setdefault(speed, f"{level} of {name}, in the costs file,")
    slowest, fastest = _GBPS
    for (gbps, latency_us), owner in speeds.items():
        if gbps is not None and not slowest <= gbps <= fastest:
            raise UsageError(f"{owner} has {gbps:g} Gb/s; give from {slowest} to {fastest:,.0f}")
        if latency_us is not None and latency_us > _MAX_LATENCY_US:
            raise UsageError(f"{owner} has a latency of {latency_us:g} us; give 100 s at most")


def _lost(fleet: Fleet, down: Sequence[str]) -> set[tuple[str, str]]:
    present = {(host.name, nic.name) for host in fleet.hosts for nic in host.nics}
    lost = set()
    for text in down:
        found = set(_named(text, present))
        if not found:
            example = ":".join(min(present, default=("HOST", "NIC")))
            raise UsageError(f"--down {text} names no NIC of the cluster; give one like {example}")
        lost |= found
    return lost


def _named(text: str, present: set[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Yields the (host, NIC) pairs that one `--down` names.

    Any colon may end the hosts, or none, since a port is named like `mlx5_0:1`.
    """
    parts = text.split(":")
    for cut in range(len(parts)):
        hosts, nics = (set(expand(":".join(side))) for side in (parts[:cut], parts[cut:]))
        yield from ((h, nic) for h, nic in present if nic in nics and (not hosts or h in hosts))


def _without(
    topology: GroupTopology, members: Sequence[formation.RankHardware], lost: set[tuple[str, str]]
) -> GroupTopology:
    """Takes NICs down. As in a running group, the border ranks stay, at what rate is left."""
    factors = {
        rank: sum(end.gbps for end in member.nics if (member.host, end.nic) not in lost)
        / sum(end.gbps for end in member.nics)
        for rank, member in enumerate(members)
    }
    for island in topology.islands:
        if not any(factors[rank] for rank in island.border):
            raise UsageError(f"--down cuts off the {island.vendor} island; leave it a NIC")
    return topology.scaled(factors)


def added(fleet: Fleet, request: str) -> Fleet:
    """The fleet with a copy of a domain or host: `LEVEL` for the last one, or `LEVEL=NAME`."""
    name, _, wanted = request.partition("=")
    level = fleet.level(name).name
    domains = by_domain(fleet.hosts, level)
    found = [path for path in domains if wanted in ("", path[-1].name)]
    if not found:
        raise UsageError(f"--add {request} names no {level}; see them with `hetccl topo`")
    depth = len(found[-1]) - 1
    suffix = f"+{len(fleet.hosts)}"

    def copy(host: Host) -> Host:
        path = list(host.path)
        if level != HOST:
            path[depth] = path[depth]._replace(name=path[depth].name + suffix)
        return host._replace(name=host.name + suffix, path=tuple(path))

    return replace(fleet, hosts=(*fleet.hosts, *map(copy, domains[found[-1]])))


def placements(fleet: Fleet, hosts: int | None) -> dict[str, Fleet]:
    """Two placements of a group, by title: packed into few fast domains, and scattered over all.

    By default the group is the largest that fits one domain and divides evenly among them.
    """
    level = next((level.name for level in fleet.levels if level.fast), None)
    domains = by_domain(fleet.hosts, level) if level else {}
    if level is None or len(domains) < 2:
        if hosts:
            raise UsageError("--group needs two or more domains of a level with `fast: true`")
        return {}
    largest = max(map(len, domains.values()))
    hosts = hosts or largest // len(domains) * len(domains) or largest
    found = {}
    for word, rule in (("packed", "PACK"), ("scattered", "SPREAD")):
        chosen = tuple(place(fleet, Group(hosts, rules={level: rule})).hosts)
        spans = len(by_domain(chosen, level))
        title = f"{hosts} hosts {word} in {spans} of {len(domains)} {level}s"
        found[title] = replace(fleet, hosts=chosen)
    return found
