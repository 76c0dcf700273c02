"""Flat copies of a model's tensors, cut so that each part has one owner in every replica."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hetccl.core.work import Work
from hetccl.elastic.data_plane import DataPlane
from hetccl.elastic.shards import Owners, Shard, segments
from hetccl.elastic.state import local_part, split_dim
from hetccl.elastic.view_communicator import ViewCommunicator

_FIRST_BUCKET_BYTES = 1 << 20  # A small one gets the wire going early.


class _Segment(NamedTuple):
    """A run of rows of this rank's part of one tensor. With no `rows`, it is all of that part."""

    tensor: int
    dim: int = 0
    rows: range | None = None

    def of(self, tensor: Tensor) -> Tensor:
        local: Tensor = local_part(tensor)
        if self.rows is None:
            return local
        return local.narrow(self.dim, self.rows.start, len(self.rows))


class Bucket:
    """Tensors of one type that travel together, in one flat buffer for each replica group."""

    def __init__(self, indices: list[int], like: Sequence[Tensor], plane: DataPlane) -> None:
        self.indices = indices
        self.flats: list[tuple[ViewCommunicator, Tensor]] = []
        self._views: list[tuple[_Segment, Tensor]] = []
        by_owners: dict[Owners, list[_Segment]] = defaultdict(list)
        for index in indices:
            for owners, segment in _own_segments(index, like[index], plane):
                by_owners[owners].append(segment)
        for owners, comm in plane.replica_groups.items():
            own = by_owners[owners]
            shapes = [segment.of(like[segment.tensor]).shape for segment in own]
            sizes = [shape.numel() for shape in shapes]
            if sum(sizes):
                flat = local_part(like[indices[0]]).new_empty(sum(sizes))
                self.flats.append((comm, flat))
                views = map(Tensor.view, flat.split(sizes), shapes)
                self._views += zip(own, views, strict=True)

    @torch.no_grad()
    def fill(self, tensors: Sequence[Tensor | None], factor: float = 1) -> None:
        """Copies the tensors in, times the factor. One that is None counts as zeros."""
        targets, sources = [], []
        for segment, view in self._views:
            tensor = tensors[segment.tensor]
            if tensor is None or not factor:
                view.zero_()
            else:
                targets.append(view)
                sources.append(segment.of(tensor.to_dense() if tensor.is_sparse else tensor))
        if targets:
            torch._foreach_copy_(targets, sources)
            self._scale(factor)

    @torch.no_grad()
    def copy_out(self, tensors: Sequence[Tensor | None], factor: float = 1) -> None:
        """Writes the buffers, times the factor, into the tensors that are not None."""
        self._scale(factor)
        targets, sources = [], []
        for segment, view in self._views:
            tensor = tensors[segment.tensor]
            if tensor is not None:
                targets.append(segment.of(tensor))
                sources.append(view)
        if targets:
            torch._foreach_copy_(targets, sources)

    def start_all_reduce(self, compress: str | None) -> list[Work]:
        return [
            comm.start_all_reduce(flat, None if flat.is_complex() else compress)
            for comm, flat in self.flats
        ]

    def _scale(self, factor: float) -> None:
        if factor != 1:
            for _, flat in self.flats:
                flat.mul_(factor)


def make_buckets(
    like: Sequence[Tensor], order: Iterable[int], plane: DataPlane, bucket_bytes: int
) -> list[Bucket]:
    """Groups the tensors in that order. All members get the same buckets, however they shard."""
    limit = bucket_bytes * min(plane.shard_counts)
    full: list[list[int]] = []
    filling: dict[torch.dtype, list[int]] = defaultdict(list)
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for index in order:
        tensor = like[index]
        filling[tensor.dtype].append(index)
        sizes[tensor.dtype] += tensor.numel() * tensor.itemsize
        if sizes[tensor.dtype] >= (limit if full else min(limit, _FIRST_BUCKET_BYTES)):
            full.append(filling.pop(tensor.dtype))
            del sizes[tensor.dtype]
    return [Bucket(indices, like, plane) for indices in (*full, *filling.values())]


def _own_segments(
    index: int, tensor: Tensor, plane: DataPlane
) -> Iterator[tuple[Owners, _Segment]]:
    me = plane.me
    if plane.has_equal_replicas:
        yield (me.shard,) * len(plane.replicas), _Segment(index)
        return
    own_replica = next(n for n, members in enumerate(plane.replicas) if me in members)
    dim = split_dim(tensor) or 0
    first = Shard(me.shard, me.shards).rows(tensor.shape[dim]).start
    for rows, owners in segments(tensor.shape[dim], plane.shard_counts):
        if owners[own_replica] == me.shard:
            yield owners, _Segment(index, dim, range(rows.start - first, rows.stop - first))
