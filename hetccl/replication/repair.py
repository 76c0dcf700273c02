"""Makes the replicas equal to the oldest one: in their buffers, and where vendors have drifted."""

import logging
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from hetccl.elastic.data_plane import DataPlane
from hetccl.elastic.protocol.tasks import Request
from hetccl.elastic.session import Call
from hetccl.elastic.state import local_part
from hetccl.replication.buckets import Bucket, make_buckets
from hetccl.replication.members import Members
from hetccl.replication.options import DEFAULT_BUCKET_BYTES
from hetccl.training.drift import checksum

_log = logging.getLogger("hetccl")


class BufferBroadcast:
    """Gives every replica the oldest one's buffers, as DDP does, unless any is sharded."""

    def __init__(self, model: nn.Module, members: Members) -> None:
        self._members = members
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._buckets: list[Bucket] = []

    def receive(self, plane: DataPlane) -> None:
        self._buckets = []
        if not self._places or max(plane.shard_counts) > 1:
            return
        buffers = self._buffers()
        buckets = make_buckets(buffers, range(len(buffers)), plane, DEFAULT_BUCKET_BYTES)
        for bucket in buckets:
            bucket.fill(buffers)
        flats = [each for bucket in buckets for each in bucket.flats]
        self._members.finish([comm.start_broadcast(flat) for comm, flat in flats])
        self._buckets = buckets

    def store(self) -> None:
        """Call it once the call in which they were received stands."""
        buckets, self._buckets = self._buckets, []
        for bucket in buckets:
            bucket.copy_out(self._buffers())

    def _buffers(self) -> list[Tensor]:
        # Through `data`, since a graph that has yet to run backward may have saved them.
        return [getattr(module, name).data for module, name in self._places]


def drifting_tensors(
    parameters: Sequence[nn.Parameter], optimizer: Optimizer
) -> dict[str, list[Tensor]]:
    """The weights, and each kind of tensor that the optimizer keeps for every element of them."""
    kinds: dict[str, list[Tensor]] = {}
    for parameter in parameters:
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim:
                kinds.setdefault(f"optimizer's {key}", []).append(value)
    return {"weights": list(parameters), **dict(sorted(kinds.items()))}


def repair(members: Members, kind: str, tensors: Sequence[Tensor], step: int) -> None:
    """Compares checksums, and sends only the buckets that differ. It takes one more copy."""

    def body(plane: DataPlane) -> list[Bucket]:
        buckets = make_buckets(tensors, range(len(tensors)), plane, DEFAULT_BUCKET_BYTES)
        return [bucket for bucket in buckets if _copy_if_different(members, bucket, tensors)]

    signature = f"the check of the {kind} in step {step}"
    different, _ = members.run(Call(signature, body, Request(boundary=True), may_drain=True))
    for bucket in different:
        bucket.copy_out([local_part(each).data for each in tensors])  # A graph may still hold them.
    if different:
        _log.info("step %d: the %s had drifted apart, and are equal again", step, kind)


def _copy_if_different(members: Members, bucket: Bucket, tensors: Sequence[Tensor]) -> bool:
    bucket.fill(tensors)
    is_different = False
    for comm, flat in bucket.flats:
        checksums = np.empty(comm.size, np.int64)
        comm.all_gather(checksums, np.array([int(checksum(flat))], np.int64))
        if len(set(checksums.tolist())) > 1:
            members.finish([comm.start_broadcast(flat)])
            is_different = True
    return is_different
