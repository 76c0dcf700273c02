"""The facts about a group that all its ranks agree on, and that every plan is derived from."""

from dataclasses import dataclass, field
from functools import cached_property

from hetccl.engine.datatypes import Capabilities


@dataclass(frozen=True, eq=False)
class Island:
    """Ranks that one vendor's library joins."""

    vendor: str
    capabilities: Capabilities = field(repr=False)
    ranks: tuple[int, ...]
    """In ascending order, which is also their order in the vendor's communicator."""
    border: tuple[int, ...]
    """Those that talk to other islands, in ascending order."""
    rate: float
    """Bytes a second that the island can send, over all its rails."""

    def __post_init__(self) -> None:
        members = set(self.ranks)
        if not self.border or self.ranks != tuple(sorted(members)):
            raise ValueError(f"an island needs ascending ranks and a border rank, got {self}")
        if self.border != tuple(sorted(members.intersection(self.border))):
            raise ValueError(f"border ranks {self.border} must be ascending ranks of their island")


@dataclass(frozen=True, eq=False)
class Cluster:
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
