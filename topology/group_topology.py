"""The facts about a group that all its ranks agree on, and that every plan is derived from.

Ranks on different hosts must round alike, so plans use only `+ - * /` and `math.fsum` on floats.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from hetccl.engine.datatypes import Capabilities

_WEIGHT_STEPS = 32  # Rates that differ by less than a step are equal, which takes fewer calls.


class Cost(NamedTuple):
    """The time that a transfer takes, as a fixed part and a part for each byte."""

    latency: float
    """The fixed part, in seconds."""
    rate: float
    """The bytes a second in each direction."""

    def seconds(self, nbytes: float) -> float:
        return self.latency + nbytes / self.rate


DEVICE_MEMORY = Cost(5e-6, 800e9)
"""The cost of a pass over a device's memory. It is that of the bus where NICs reach the device."""


class Costs(NamedTuple):
    """The costs of moving data in an island. The defaults suit a server with eight devices."""

    fabric: Cost = Cost(10e-6, 200e9)
    """The cost of a call of the vendor's library, inside a host or a fast domain."""
    bus: Cost = Cost(5e-6, 40e9)
    """The cost of a copy between a rank's arrays and the memory that the NIC reads."""
    network: float = 10e-6
    """The latency in seconds from one of the island's NICs to another island's."""


class Uplink(NamedTuple):
    """The link that all traffic takes on its way out of a domain, such as a site."""

    domain: str
    """The domain's whole path."""
    cost: Cost


@dataclass(frozen=True, eq=False)
class Island:
    """A set of ranks that one vendor's library joins."""

    vendor: str
    capabilities: Capabilities = field(repr=False)
    ranks: tuple[int, ...]
    """The ranks in ascending order, which is also their order in the vendor's communicator."""
    border: tuple[int, ...]
    """The ranks that can talk to other islands, in ascending order."""
    rate: float
    """The bytes a second that the island can send, over all its rails."""
    border_weights: tuple[float, ...] = ()
    """The proportions in which `rate` divides among the border ranks. Empty means equally."""
    uplinks: tuple[Uplink, ...] = ()
    """The uplinks of the domains that hold the whole island, outermost first."""
    costs: Costs = field(default_factory=Costs)
    domains: int = 1
    """The number of hosts or fast domains spanned. Between them, the library uses the NICs too."""
    unstriped: float = 1
    """The fraction of a border rank's rate that an eager message gets, as it takes one rail."""
    direct: bool = False
    """Whether its NICs should reach its devices' memory. Each rank still decides that alone."""
    over_tcp: bool = False
    """Whether its border ranks use sockets, so that their cores copy every byte."""
    delay: float = 0
    """The one-way latency to other islands that the group measured, if that is a long one."""

    def __post_init__(self) -> None:
        members = set(self.ranks)
        if not self.border or self.ranks != tuple(sorted(members)):
            raise ValueError(f"an island needs ascending ranks and a border rank, got {self}")
        if self.border != tuple(sorted(members.intersection(self.border))):
            raise ValueError(f"border ranks {self.border} must be ascending ranks of their island")
        weights = self.border_weights
        if weights and (len(weights) != len(self.border) or min(weights) < 0 or not any(weights)):
            raise ValueError(f"each border rank needs a weight, and one above 0, got {weights}")

    @cached_property
    def rates(self) -> dict[int, float]:
        """The bytes a second that each border rank can send."""
        weights = self.border_weights or (1.0,) * len(self.border)
        scale = self.rate / math.fsum(weights)
        return {rank: weight * scale for rank, weight in zip(self.border, weights, strict=True)}

    @cached_property
    def slice_weights(self) -> dict[int, int]:
        """The proportions of a chunk's slices, by border rank, without ranks that carry none."""
        fastest = max(self.rates.values())
        steps = ((rank, round(_WEIGHT_STEPS * rate / fastest)) for rank, rate in self.rates.items())
        return {rank: weight for rank, weight in steps if weight}

    @cached_property
    def width(self) -> float:
        """A chunk's size over its largest slice's: the effective number of border ranks."""
        return sum(self.slice_weights.values()) / _WEIGHT_STEPS

    @property
    def is_even(self) -> bool:
        """Whether all border ranks carry equal slices."""
        return self.width == len(self.border)

    @cached_property
    def fastest(self) -> int:
        """The border rank that carries the largest slice."""
        return max(self.slice_weights, key=self.slice_weights.__getitem__)

    def pair_of(self, rank: int) -> tuple[int, ...]:
        """The members of a rank's border communicator: two neighbours among the border ranks.

        It is empty for a rank that is not on the border, and for the last of an odd number.
        """
        if rank not in self.rates:
            return ()
        first = bisect_left(self.border, rank) // 2 * 2
        pair = self.border[first : first + 2]
        return pair if len(pair) == 2 else ()

    def communicator(self, rank: int, on_border: bool) -> tuple[int, ...]:
        """The members of the communicator on which a rank makes a call."""
        return self.pair_of(rank) if on_border else self.ranks

    def scaled(self, factors: Mapping[int, float]) -> "Island":
        rates = tuple(rate * factors.get(rank, 1) for rank, rate in self.rates.items())
        if not any(rates):
            return self
        return replace(self, rate=math.fsum(rates), border_weights=rates)

    def call_seconds(self, nbytes: float, members: int) -> float:
        """The time of a vendor call that scatters or gathers `nbytes` among `members` ranks."""
        fabric = self.costs.fabric
        hops = (self.domains - 1).bit_length()
        moving = max(nbytes * (members - 1) / members / fabric.rate, self.nic_seconds(nbytes))
        return fabric.latency + hops * self.costs.network + moving

    def pair_seconds(self, nbytes: float) -> float:
        """The time of a call in which a pair of border ranks send each other `nbytes`."""
        fabric = self.costs.fabric
        if self.domains == 1 or len(self.border) % (2 * self.domains) == 0:
            return fabric.seconds(nbytes)
        # Some pair has its ranks on two hosts.
        return fabric.latency + self.costs.network + nbytes * len(self.border) / self.rate

    def add_seconds(self, nbytes: float) -> float:
        """The time of an elementwise add, which touches three arrays where a copy touches two."""
        return self.costs.bus.seconds(1.5 * nbytes)

    def convert_seconds(self, nbytes: float, passes: int) -> float:
        """The time to encode or decode. A device takes several passes, and the host one."""
        if self.capabilities.on_host:
            return self.costs.bus.seconds(nbytes)
        return passes * DEVICE_MEMORY.seconds(nbytes)

    def nic_seconds(self, nbytes: float) -> float:
        """The time for which a vendor call on `nbytes` keeps the island's NICs busy."""
        return nbytes * (self.domains - 1) / self.rate


@dataclass(frozen=True, eq=False)
class GroupTopology:
    """The islands of one group, which between them hold each of its ranks once."""

    islands: tuple[Island, ...]

    def __post_init__(self) -> None:
        ranks = sorted(rank for island in self.islands for rank in island.ranks)
        if not ranks or ranks != list(range(len(ranks))):
            raise ValueError("the islands must hold each rank from 0 up exactly once")

    @cached_property
    def island_of(self) -> dict[int, Island]:
        return {rank: island for island in self.islands for rank in island.ranks}

    @property
    def size(self) -> int:
        return len(self.island_of)

    def scaled(self, factors: Mapping[int, float]) -> "GroupTopology":
        """The same topology, with the rates of some border ranks times a factor from 0 to 1.

        Other ranks' factors are ignored. An island that would have no rate left stays as it is.
        """
        if not all(0 <= factor <= 1 for factor in factors.values()):
            raise ValueError(f"factors must be from 0 to 1, got {factors}")
        return GroupTopology(tuple(island.scaled(factors) for island in self.islands))

    def delayed(self, seconds: float) -> "GroupTopology":
        """The same topology, with its islands at least that far apart."""
        return GroupTopology(tuple(replace(island, delay=seconds) for island in self.islands))


def crossed(source: Island, target: Island) -> tuple[list[Uplink], list[Uplink]]:
    """The uplinks by which a message leaves domains, and those by which it enters others."""
    ours, theirs = ({uplink.domain for uplink in end.uplinks} for end in (source, target))
    return (
        [uplink for uplink in source.uplinks if uplink.domain not in theirs],
        [uplink for uplink in target.uplinks if uplink.domain not in ours],
    )


def latency(source: Island, target: Island) -> float:
    """The one-way latency. Each level's is from end to end, so the largest one counts."""
    leaves, enters = crossed(source, target)
    uplinks = (uplink.cost.latency for uplink in (*leaves, *enters))
    return max(source.costs.network, target.costs.network, source.delay, *uplinks)
