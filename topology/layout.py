"""A layout says which rank holds which slice of a chunk."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hetccl.engine.schedule import Region


class Slice(NamedTuple):
    start: int
    nbytes: int


Layout = dict[int, Slice]
"""By rank, in the order of the slices."""

EMPTY = Slice(0, 0)


def split(nbytes: int, ranks: Sequence[int], unit: int) -> Layout:
    """Equal slices of whole elements. The last rank also takes the remainder."""
    share = nbytes // unit // len(ranks) * unit
    layout = {rank: Slice(index * share, share) for index, rank in enumerate(ranks)}
    layout[ranks[-1]] = Slice(layout[ranks[-1]].start, nbytes - share * (len(ranks) - 1))
    return layout


def rotate(layout: Layout, shift: int) -> Layout:
    """The same slices, each on the rank `shift` places further on."""
    ranks = list(layout)
    return dict(zip(ranks[shift:] + ranks[:shift], layout.values(), strict=True))


def shared(mine: Slice, region: Region, others: Layout) -> Iterator[tuple[int, Region]]:
    """The parts of `region`, which holds the slice `mine`, that each rank has in `others`."""
    for rank, theirs in others.items() if mine.nbytes else ():
        start = max(mine.start, theirs.start)
        stop = min(mine.start + mine.nbytes, theirs.start + theirs.nbytes)
        if start < stop:
            yield rank, region.part(start - mine.start, stop - start)
