"""The ranks that take their local steps together, and that share out the outer optimizer's rows."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hetccl.core.process import this_process
from hetccl.elastic.shards import Shard
from hetccl.elastic.state import ShardedTensor, local_part, split_dim
from hetccl.engine.errors import UsageError
from hetccl.islands import peer_info
from hetccl.replication.buckets import make_buckets
from hetccl.replication.fixed_members import FixedMembers
from hetccl.replication.local_replica import LocalReplica, Number
from hetccl.replication.options import DEFAULT_BUCKET_BYTES
from hetccl.training.exchange import all_gather_json


def island_ranks(local: LocalReplica) -> Sequence[int]:
    """This rank's shards, or else its island's ranks in torch's default group, if there is one."""
    if not dist.is_initialized():
        return [0]
    own = peer_info.publish(this_process().new_peer_info())
    topology = peer_info.form_topology(peer_info.read_peer_infos(all_gather_json(own, None)))
    is_sharded = hasattr(local.parameters[0], "device_mesh")
    return local.ranks if is_sharded else topology.island_of[dist.get_rank()].ranks


class IslandRanks:
    """To the other islands, these are one replica, of which each rank holds some rows."""

    def __init__(self, members: FixedMembers, local: LocalReplica) -> None:
        self._members, self._local = members, local
        everyone = members.view.members
        self.shard = Shard(everyone.index(members.plane.me), len(everyone))
        self.name = everyone[0].name
        self._is_sharded = local.shard.total > 1
        if self._is_sharded and any(split_dim(p) is None for p in local.parameters):
            raise UsageError("sync_every needs every parameter sharded, or none; use fully_shard")

    def gather(self, value: object) -> list[Any]:
        """Every rank's value. No device takes part."""
        return self._members.plane.control.all_gather_json(value)

    def add(self, numbers: Sequence[Number]) -> list[Number]:
        return [sum(column) for column in zip(*self.gather(numbers), strict=True)]

    def on_any_shard(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def own_rows(self, parameter: Tensor) -> ShardedTensor:
        """A copy of this rank's rows, on the host and in float32 at least."""
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        rows = self._rows_in(local_part(parameter).data).to("cpu", dtype, copy=True)
        return ShardedTensor(rows.contiguous(), parameter.shape or (1,), split_dim(parameter) or 0)

    def checksum_of_own_rows(self, parameter: Tensor) -> int:
        """The ranks' checksums add up to one that does not depend on how many ranks there are."""
        own = self.own_rows(parameter)
        rows = own.local.movedim(own.dim, 0).float().contiguous().numpy()
        numbers = self.shard.rows(own.shape[own.dim])
        return sum(zlib.crc32(row, number) for row, number in zip(rows, numbers, strict=True))

    def spread(self, rows: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
        """From every rank's rows, makes tensors like this rank's part of each parameter."""
        parts = [torch.zeros_like(local_part(parameter).data) for parameter in parameters]
        for part, own in zip(parts, rows, strict=True):
            self._rows_in(part).copy_(own)
        if not self._is_sharded and self.shard.total > 1:
            plane = self._members.plane
            for bucket in make_buckets(parts, range(len(parts)), plane, DEFAULT_BUCKET_BYTES):
                bucket.fill(parts)
                self._members.finish(bucket.start_all_reduce("none"))
                bucket.copy_out(parts)
        return parts

    def _rows_in(self, part: Tensor) -> Tensor:
        if self._is_sharded:
            return part
        part = torch.atleast_1d(part)
        rows = self.shard.rows(len(part))
        return part[rows.start : rows.stop]
