"""Chooses an island's border ranks, and the vendor communicators that it needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hetccl.border.ports import PortCard
from hetccl.border.rails import Endpoint


class Border(NamedTuple):
    ranks: tuple[int, ...]
    rate: float
    """Bytes a second."""


def choose_border(
    hosts: Mapping[int, str], nics: Mapping[int, Sequence[Endpoint | PortCard]]
) -> Border:
    """On each host, a rank for each NIC, and more where one rank cannot fill it.

    An island gets two if it has two, so that the vendor's reduce has a partner.
    """
    by_host: dict[str, list[int]] = defaultdict(list)
    for rank, host in hosts.items():
        by_host[host].append(rank)
    chosen: set[int] = set()
    gbps = 0.0
    for ranks in by_host.values():
        ends = {end.nic: end for rank in ranks for end in nics[rank]}
        gbps += sum(end.gbps for end in ends.values())
        for nic, end in ends.items():
            free = [r for r in ranks if r not in chosen and any(e.nic == nic for e in nics[r])]
            chosen.update(free[: end.ranks])
    spare = [rank for rank in hosts if rank not in chosen]
    chosen.update(spare[: max(0, 2 - len(chosen))])
    return Border(tuple(sorted(chosen)), gbps * 1e9 / 8)


def memberships(
    ranks: tuple[int, ...], border: tuple[int, ...], rank: int
) -> list[tuple[int, ...]]:
    """The vendor communicators that a rank is in, in the order in which all must open them."""
    return [
        members for members in dict.fromkeys((ranks, border)) if rank in members and members[1:]
    ]
