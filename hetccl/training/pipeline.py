"""Shares a model's layers among the stages of a pipeline, by their speed and memory."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch.distributed.device_mesh import DeviceMesh

from hetccl.engine.errors import UsageError
from hetccl.topology import layer_split
from hetccl.training.balance import Capacity
from hetccl.training.exchange import all_gather_json
from hetccl.training.mesh import local_device


def split_layers(
    costs: Sequence[float],
    capacities: Sequence[Capacity],
    mesh: DeviceMesh,
    *,
    layer_bytes: Sequence[int] | None = None,
    memory: float | None = None,
) -> list[range]:
    """Returns each stage's layers, such that the slowest stage is as fast as it can be.

    Every rank calls it. `costs` are the layers' times in any unit, and `capacities` are all ranks'.
    The stages lie along the first dimension of `mesh`. With `layer_bytes`, which is what each layer
    takes on a device, no stage gets more than fits. `memory` is this rank's bytes for that, by
    default what is free on its device.
    """
    stages = mesh.mesh.view(mesh.size(0), -1).tolist()
    sizes = [0] * len(costs) if layer_bytes is None else [*map(int, layer_bytes)]
    _check(costs, sizes, len(stages))
    if len(capacities) <= max(map(max, stages)):
        raise UsageError(f"there are only {len(capacities)} capacities; give one for every rank")
    own = _free_memory() if memory is None else float(memory)
    request = [[*map(float, costs)], sizes, [float(each.speed) for each in capacities], stages]
    answers = all_gather_json([own if own < math.inf else None, request], None)
    for rank, (_, theirs) in enumerate(answers):
        if theirs != answers[0][1]:
            raise UsageError(
                f"ranks 0 and {rank} differ in costs, capacities, layer_bytes or mesh; give all "
                "the same, and the whole mesh"
            )
    memories = [math.inf if free is None else free for free, _ in answers]
    room = [min(memories[rank] for rank in ranks) for ranks in stages]
    speeds = [min(capacities[rank].speed for rank in ranks) for ranks in stages]
    ends = [0, *accumulate(sizes)]
    found = layer_split.split(
        costs, speeds, lambda stage, own: ends[own.stop] - ends[own.start] - room[stage]
    )
    if found.missing_bytes:
        raise UsageError(
            f"the layers do not fit {len(stages)} stages: at best, a device lacks "
            f"{math.ceil(found.missing_bytes):,} bytes; shard each stage, or add ranks"
        )
    return found.stages


def _check(costs: Sequence[float], sizes: Sequence[int], stages: int) -> None:
    if not stages <= len(costs) <= layer_split.MAX_LAYERS:
        raise UsageError(
            f"there are {len(costs)} layers for {stages} stages; give from {stages} to "
            f"{layer_split.MAX_LAYERS} layers, or use a mesh with fewer stages"
        )
    if len(sizes) != len(costs):
        raise UsageError(f"there are {len(sizes)} layer_bytes; give one for each of the costs")
    if not all(0 <= number < math.inf for number in (*costs, *sizes)):
        raise UsageError("a cost or a size is negative or not finite; give numbers from 0 up")


def _free_memory() -> float:
    device = local_device()
    if device.type == "cpu":
        return math.inf
    free, _ = torch.get_device_module(device).mem_get_info(device)
    return float(free)
