"""Splits a chunk into slices, one for each of some ranks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from hetccl.engine.schedule import Region

ALIGNMENT = 256
"""Large slices start at a multiple of this many bytes, which suits vector loads."""
_MAX_PADDING = 512 << 10
"""The most bytes that a remainder in one slice may add to a buffer with room for every slice."""


class Slice(NamedTuple):
    start: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Layout:
    """Says which rank holds which slice of a chunk.

    Look-ups are by bisection, so that the time to plan hardly grows with the island.
    """

    ranks: tuple[int, ...]
    """The ranks that hold a slice, in ascending order."""
    edges: tuple[int, ...]
    """The offset at which each slice starts, and then the chunk's size."""
    is_even: bool = True
    """Whether the slices are equal, but for a remainder in the last."""

    def __len__(self) -> int:
        return len(self.ranks)

    def __contains__(self, rank: int) -> bool:
        place = bisect_left(self.ranks, rank)
        return self.ranks[place : place + 1] == (rank,)

    def __getitem__(self, rank: int) -> Slice:
        """The rank's slice, which is empty if it holds none."""
        if rank not in self:
            return Slice(0, 0)
        return self._slice(bisect_left(self.ranks, rank))

    def items(self, start: int = 0) -> Iterator[tuple[int, Slice]]:
        """The ranks and their slices, from the one that holds byte `start`."""
        for index in range(bisect_right(self.edges, start) - 1, len(self)):
            yield self.ranks[index], self._slice(index)

    @property
    def largest(self) -> int:
        slices = (len(self) - 1,) if self.is_even else range(len(self))
        return max(self.edges[index + 1] - self.edges[index] for index in slices)

    def _slice(self, index: int) -> Slice:
        return Slice(self.edges[index], self.edges[index + 1] - self.edges[index])


def split(nbytes: int, ranks: tuple[int, ...], unit: int) -> Layout:
    """Splits into equal slices of whole elements. The last rank also takes the remainder."""
    each = nbytes // unit // len(ranks) * unit
    starts = range(0, each * len(ranks), each) if each else (0,) * len(ranks)
    return Layout(ranks, (*starts, nbytes))


def split_by(nbytes: int, weights: Mapping[int, int], unit: int) -> Layout:
    """Splits into slices of whole elements, in proportion to the ranks' weights."""
    padding = nbytes % (unit * len(weights)) * len(weights)
    if len(set(weights.values())) == 1 and padding <= _MAX_PADDING:
        return split(nbytes, tuple(weights), unit)
    step = max(ALIGNMENT, unit) if nbytes >= ALIGNMENT**2 * len(weights) else unit
    *sums, total = accumulate(weights.values(), initial=0)
    starts = [nbytes // step * before // total * step for before in sums]
    return Layout(tuple(weights), (*starts, nbytes), is_even=False)


def overlaps(mine: Slice, region: Region, others: Layout) -> Iterator[tuple[int, Region]]:
    """The parts of `region`, which holds the slice `mine`, that each rank has in `others`."""
    my_stop = mine.start + mine.nbytes
    for rank, theirs in others.items(mine.start):
        start = max(mine.start, theirs.start)
        stop = min(my_stop, theirs.start + theirs.nbytes)
        if start >= my_stop:
            return
        if start < stop:
            yield rank, region.part(start - mine.start, stop - start)
