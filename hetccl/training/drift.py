"""Finds and repairs replicas that are no longer equal.

Vendors' optimizers round differently, so replicas drift apart even with equal gradients.
"""

import functools
import hashlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hetccl.engine.errors import UsageError
from hetccl.training.exchange import all_gather_json

_CHUNK = 1 << 20  # The number of words hashed at once. Each takes 8 bytes of memory.
_WORDS = {1: torch.uint8, 2: torch.int16}


class _Fingerprint(NamedTuple):
    form: str
    """The tensor's type and shape, as text."""
    checksum: int


_ABSENT = _Fingerprint("absent", 0)


def find_drift(
    model: nn.Module, optimizer: Optimizer | None = None, group: dist.ProcessGroup | None = None
) -> dict[str, list[int]]:
    """Returns the tensors that differ in any bit, each with the ranks that differ from most.

    It covers parameters, buffers and the optimizer's tensors. `group` holds the replicas: all ranks
    for DDP, and the mesh's "replicate" dimension for HSDP. All its ranks call this between steps
    and get the same answer. While the replicas are equal, each sends 8 bytes.
    """
    return _outliers(_differences(_replicated(model, optimizer, group), group), group)


def resync(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    source: int = 0,
) -> dict[str, list[int]]:
    """Does what `find_drift` does, and copies those tensors from the group's rank `source`."""
    size = dist.get_world_size(group)
    if not 0 <= source < size:
        raise UsageError(f"the source is {source}; the replicas count from 0 to {size - 1}")
    tensors = _replicated(model, optimizer, group)
    differences = _differences(tensors, group)
    for name, fingerprints in differences.items():
        source_form = fingerprints[source].form
        for rank, (form, _) in zip(_ranks(group), fingerprints, strict=True):
            if form != source_form:
                raise UsageError(
                    f"{name} is {form} on rank {rank}, but {source_form} on the source; "
                    "build the same model and optimizer on every replica"
                )
    for name in differences:
        dist.broadcast(tensors[name], group=group, group_src=source)
    return _outliers(differences, group)


def _replicated(
    model: nn.Module, optimizer: Optimizer | None, group: dist.ProcessGroup | None
) -> dict[str, Tensor]:
    """This rank's part of each tensor, by name."""
    # After a forward with no backward, FSDP2 would show temporary copies of the root's parameters.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    tensors: dict[str, Any] = dict(model.named_parameters())
    if optimizer is not None:
        names = {parameter: name for name, parameter in tensors.items()}
        optimized = (p for entry in optimizer.param_groups for p in entry["params"])
        for index, parameter in enumerate(optimized):
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"{names.get(parameter, index)}:{key}"] = value
    tensors.update(model.named_buffers())
    others = set(_ranks(group)) - {dist.get_rank()}
    return {name: _local(name, tensor.detach(), others) for name, tensor in tensors.items()}


def _local(name: str, tensor: Tensor, replicas: set[int]) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    for dimension, placement in enumerate(tensor.placements):
        shard_ranks = _ranks(tensor.device_mesh.get_group(dimension))
        if not placement.is_replicate() and replicas.intersection(shard_ranks):
            raise UsageError(
                f"{name} is sharded over ranks {shard_ranks}, so those are not replicas; pass the "
                'group that holds copies of one shard, such as mesh.get_group("replicate")'
            )
    return tensor.to_local()


def _differences(
    tensors: dict[str, Tensor], group: dist.ProcessGroup | None
) -> dict[str, list[_Fingerprint]]:
    """Each rank's fingerprint of the tensors on which they disagree."""
    checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
    own = {
        name: _Fingerprint(f"{tensor.dtype}{list(tensor.shape)}", int(checksums[name]))
        for name, tensor in tensors.items()
    }
    digest = hashlib.sha256(repr(sorted(own.items())).encode()).digest()
    summary = torch.tensor(list(digest[:8]), dtype=torch.uint8, device="cpu")
    summaries = [torch.empty_like(summary) for _ in _ranks(group)]
    dist.all_gather(summaries, summary, group)
    if all(torch.equal(other, summary) for other in summaries):
        return {}
    tables = all_gather_json(own, group)
    names = dict.fromkeys(name for table in tables for name in table)
    fingerprints = {
        name: [_Fingerprint(*table.get(name, _ABSENT)) for table in tables] for name in names
    }
    return {name: each for name, each in fingerprints.items() if len(set(each)) > 1}


def _outliers(
    differences: dict[str, list[_Fingerprint]], group: dist.ProcessGroup | None
) -> dict[str, list[int]]:
    """For each tensor, the ranks that differ from most. In a tie, the earlier rank is right."""
    outliers = {}
    for name, fingerprints in differences.items():
        ((usual, _),) = Counter(fingerprints).most_common(1)
        outliers[name] = [
            rank for rank, own in zip(_ranks(group), fingerprints, strict=True) if own != usual
        ]
    return outliers


def _ranks(group: dist.ProcessGroup | None) -> list[int]:
    return dist.get_process_group_ranks(group)


def checksum(tensor: Tensor) -> Tensor:
    """Computes a checksum on the tensor's device. It uses integers, on which all vendors agree.

    Each word has a random odd factor, since drift goes up in one place and down in another.
    """
    words = tensor.contiguous().view(-1).view(_WORDS.get(tensor.element_size(), torch.int32))
    factors = _factors(tensor.device)
    total = factors.new_zeros(())
    for chunk in words.split(_CHUNK):
        total = total * factors[-1] + (chunk * factors[: len(chunk)]).sum()
    return total


@functools.cache
def _factors(device: torch.device) -> Tensor:
    stream = hashlib.shake_128(b"hetccl").digest(8 * (_CHUNK + 1))
    return torch.from_numpy(np.frombuffer(stream, "<i8") | 1).to(device)
