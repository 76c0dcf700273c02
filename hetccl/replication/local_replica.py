"""This rank's copy of the model, and the ranks with which it shares that copy, if it is sharded."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from hetccl.elastic.data_plane import Replica, new_name
from hetccl.elastic.shards import Shard
from hetccl.elastic.state import split_dim
from hetccl.engine.errors import UsageError

Number = TypeVar("Number", int, float)


class Shards(Protocol):
    """The ranks that hold one copy of some state between them."""

    name: str
    shard: Shard

    def add(self, numbers: Sequence[Number]) -> list[Number]:
        """The sums of these numbers over the shards. All of them must call it."""

    def on_any_shard(self, flag: bool) -> bool: ...


class LocalReplica:
    """Finds the parameters to train, and how `fully_shard` has split them."""

    def __init__(self, model: nn.Module) -> None:
        for module in model.modules():  # After a forward, FSDP2 shows copies of the root's.
            if hasattr(module, "reshard") and hasattr(module, "unshard"):
                module.reshard()  # type: ignore[operator]
        self._named = dict(model.named_parameters())
        self.parameters = [p for p in self._named.values() if p.requires_grad]
        self._group = _shard_group(self.parameters)
        self.shard = Shard(self._group.rank(), self._group.size()) if self._group else Shard()
        own_name = new_name().encode()
        letters = list(own_name) if self.shard.number == 0 else [0] * len(own_name)
        self.name = bytes(self.add(letters)).decode()

    @property
    def ranks(self) -> list[int]:
        """Those of its shards in torch's default group."""
        return dist.get_process_group_ranks(self._group) if self._group else [dist.get_rank()]

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    def add(self, numbers: Sequence[Number]) -> list[Number]:
        if self._group is None:
            return list(numbers)
        if all(isinstance(number, int) for number in numbers):
            dtype = torch.int64
        else:  # Not every device has float64.
            dtype = torch.float64 if self.device.type == "cpu" else torch.float32
        sums = torch.tensor(numbers, dtype=dtype, device=self.device)
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def on_any_shard(self, flag: bool) -> bool:
        return bool(self.add([int(flag)])[0])

    def describe(self, step: int, facts: Sequence[str]) -> Replica:
        lengths = frozenset(p.shape[split_dim(p) or 0] for p in self.parameters if p.ndim)
        return Replica(self.name, self.shard, lengths, step, [*facts, *self._facts()])

    def _facts(self) -> Iterator[str]:
        for name, parameter in self._named.items():
            dim = split_dim(parameter)
            if not parameter.requires_grad:
                yield f"{name} frozen"
            elif dim:
                yield f"{name} sharded along dimension {dim}"
            elif dim is None and self._group:
                yield f"{name} whole on each of {self.shard.total} shards"


def _shard_group(parameters: Sequence[Any]) -> dist.ProcessGroup | None:
    meshes = {getattr(parameter, "device_mesh", None) for parameter in parameters}
    if len(meshes) != 1 or any(mesh and mesh.ndim > 1 for mesh in meshes):
        raise UsageError(
            "the model needs parameters to train, either all plain or all sharded on one mesh of "
            "one dimension; hetccl is the replica dimension, so shard only inside a replica"
        )
    mesh = meshes.pop()
    return mesh.get_group() if mesh and mesh.size() > 1 else None
