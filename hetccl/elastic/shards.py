"""Which part of an array each shard holds, when replicas differ in their number of shards."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Owners = tuple[int, ...]
"""For each replica in turn, the shard that holds some part of an array."""


class Box(NamedTuple):
    """A block of an array: a range of indices in each dimension."""

    ranges: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        pairs = zip(self.ranges, other.ranges, strict=True)
        return Box(tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    def index_in(self, outer: "Box") -> tuple[slice, ...]:
        """Selects this block from an array that holds `outer`."""
        pairs = zip(self.ranges, outer.ranges, strict=True)
        return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


class Shard(NamedTuple):
    """A member's place in its replica."""

    number: int = 0
    total: int = 1

    def rows(self, length: int) -> range:
        """Its part of a dimension, as `torch.chunk` cuts it. The last shards may get nothing."""
        size = -(-length // self.total)
        return range(min(self.number * size, length), min((self.number + 1) * size, length))

    def box(self, shape: Sequence[int], dim: int | None) -> Box:
        """Its part of an array that is split along `dim`, or is whole on every shard."""
        return Box(tuple(self.rows(n) if d == dim else range(n) for d, n in enumerate(shape)))


def segments(length: int, shard_counts: Sequence[int]) -> list[tuple[range, Owners]]:
    """Cuts a dimension wherever any replica does, so that each segment has one owner in each."""
    cuts = {Shard(n, total).rows(length).start for total in shard_counts for n in range(total)}
    sizes = [len(Shard(0, total).rows(length)) for total in shard_counts]
    return [
        (range(start, stop), tuple(start // size for size in sizes))
        for start, stop in itertools.pairwise(sorted(cuts | {length}))
    ]


def all_owners(lengths: Iterable[int], shard_counts: Sequence[int]) -> list[Owners]:
    """The sets of shards that must talk to each other, for dimensions of these lengths."""
    if len(set(shard_counts)) == 1:
        return [(number,) * len(shard_counts) for number in range(shard_counts[0])]
    return sorted({owners for length in lengths for _, owners in segments(length, shard_counts)})
