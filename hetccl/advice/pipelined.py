"""The layout in which the islands hold different layers, and run them in a 1F1B schedule."""

import math
from collections.abc import Sequence
from itertools import pairwise

from hetccl.advice.devices import Devices
from hetccl.advice.workload import (
    BORDER,
    COMPUTING,
    STATE_BYTES,
    VALUE_BYTES,
    Estimate,
    Memory,
    Workload,
    all_reduce_seconds,
    alone,
    tightest,
)
from hetccl.topology import layer_split
from hetccl.topology.group_topology import Cost, Island, crossed, latency

_FILLING = "filling and draining the pipeline"
_MAX_STAGES = 64


def pipelined(work: Workload, pool: Sequence[Devices]) -> Estimate | None:
    """The stages are the rows of `island_mesh`, and a micro-batch is one row on each device.

    There is no such layout with more stages than layers, or than micro-batches.
    """
    width = math.gcd(*(devices.size for devices in pool))
    stages = [devices for devices in pool for _ in range(devices.size // width)]
    micro_batches = math.ceil(work.batch / width)
    if len(stages) > min(work.model.layers, micro_batches, _MAX_STAGES):
        return None
    # FSDP2 keeps a stage's weights and gradients whole from one micro-batch to the next.
    state_bytes = min(STATE_BYTES, 2 * VALUE_BYTES + STATE_BYTES / width)

    def memory(stage: int, layers: range) -> Memory:
        row_bytes = work.row_bytes(len(layers), has_logits=layers.stop == work.model.layers)
        in_flight = len(stages) - stage
        return Memory(stages[stage], state_bytes * _held(work, layers) + in_flight * row_bytes)

    flops = work.model.layer_flops(work.length)
    speeds = [devices.tokens_per_second for devices in stages]
    parts = layer_split.split(flops, speeds, lambda *each: memory(*each).missing).stages
    times = [
        work.row_seconds(devices) * sum(flops[part.start : part.stop]) / sum(flops)
        for devices, part in zip(stages, parts, strict=True)
    ]
    seconds, bottleneck = _step(work, stages, times, width, micro_batches)
    seconds += max(
        all_reduce_seconds(alone(devices.island), _held(work, part)) if width > 1 else 0
        for devices, part in zip(stages, parts, strict=True)
    )
    lines = [
        'mesh = hetccl.training.island_mesh("pipeline", data=-1)',
        f"layers = hetccl.training.split_layers(costs, capacities, mesh)  # {[*map(len, parts)]}",
        *(['fully_shard(stage_module, mesh=mesh["data"])'] if state_bytes < STATE_BYTES else []),
        f"schedule = Schedule1F1B(stage, n_microbatches={micro_batches}, loss_fn=loss)",
    ]
    memories = [memory(stage, part) for stage, part in enumerate(parts)]
    return Estimate("a pipeline", work.tokens / seconds, tightest(memories), bottleneck, lines)


def _held(work: Workload, layers: range) -> int:
    """The parameters of a stage. Tied weights are on both the first stage and the last."""
    model = work.model
    ends = (layers.start == 0) + (layers.stop == model.layers)
    return len(layers) * model.layer_parameters + ends * model.embedding_parameters


def _step(
    work: Workload, stages: Sequence[Devices], times: list[float], width: int, micro_batches: int
) -> tuple[float, str]:
    """The seconds of a step, and its bottleneck. `times` are the stages' for one micro-batch."""
    nbytes = VALUE_BYTES * work.model.hidden * work.length * width
    links = [_link(a.island, b.island) for a, b in pairwise(stages)]
    hops = [link.seconds(nbytes) for link in links]
    # A stage lets only as many micro-batches go as there are stages from it on. So each of them
    # takes that share of the way to the last stage and back.
    round_trips = [sum(times[stage:]) + 2 * sum(hops[stage:]) for stage in range(len(stages))]
    period = max(
        *times,
        *(nbytes / link.rate for link in links),
        *(trip / (len(stages) - stage) for stage, trip in enumerate(round_trips)),
    )
    seconds = round_trips[0] + (micro_batches - 1) * period
    if work.model.is_tied:
        gradient = VALUE_BYTES * work.model.embedding_parameters
        seconds += _link(stages[0].island, stages[-1].island).seconds(gradient)
    computing = micro_batches * max(times)
    if computing > 0.9 * seconds:
        return seconds, COMPUTING
    filling = sum(times) - max(times)
    return seconds, _FILLING if 2 * filling > seconds - computing else BORDER


def _link(source: Island, target: Island) -> Cost:
    if source is target:
        return Cost(source.costs.fabric.latency, math.inf)
    uplinks = [uplink.cost.rate for side in crossed(source, target) for uplink in side]
    return Cost(latency(source, target), min(source.rate, target.rate, *uplinks))
