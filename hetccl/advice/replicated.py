"""The layouts in which each island holds the whole model: on every device, or sharded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hetccl.advice.devices import Devices
from hetccl.advice.workload import (
    BORDER,
    COMPUTING,
    INSIDE,
    STATE_BYTES,
    VALUE_BYTES,
    Estimate,
    Memory,
    Workload,
    all_reduce_seconds,
    alone,
    tightest,
)
from hetccl.topology.group_topology import GroupTopology

_BUCKET_BYTES = 25 << 20
_LEAST_SYNC_EVERY = 32
_SHARDING = (
    "mesh = hetccl.training.shard_mesh()",
    "for module in (*layers, model): fully_shard(module, mesh=mesh)",
)


class _Step(NamedTuple):
    """One island's step, but for the all-reduce of the gradients."""

    seconds: float
    last_backward: float
    """The seconds in which gradients become final, and which the all-reduce can overlap."""
    memory: Memory
    bottleneck: str
    rows: int
    rows_at_once: int


class Replicated:
    """Predicts the variants of DDP, or those of sharding in islands."""

    def __init__(self, work: Workload, is_sharded: bool) -> None:
        self._work, self._is_sharded = work, is_sharded
        self._name = "sharding in islands" if is_sharded else "DDP"

    def on_one_island(self, devices: Devices) -> Estimate:
        step = self._island_step(devices, math.ceil(self._work.batch / devices.size))
        seconds, bottleneck = self._without_border(step)
        name = f"{devices.name} alone, {'sharded' if self._is_sharded else 'with DDP'}"
        lines = self._lines([step], "")
        rate = self._work.tokens / seconds
        return Estimate(
            name, rate, step.memory, bottleneck, lines, is_sharded=self._is_sharded, is_alone=True
        )

    def in_lock_step(
        self, topology: GroupTopology, pool: Sequence[Devices], compress: str
    ) -> Estimate:
        """Gradients cross the border in every step."""
        steps = self._island_steps(pool)
        crossing = all_reduce_seconds(topology, self._work.model.parameters, compress)
        slowest = max(steps, key=lambda step: self._with_all_reduce(step, crossing))
        seconds = self._with_all_reduce(slowest, crossing)
        is_exact = compress == "none"
        return Estimate(
            self._name if is_exact else f"{self._name}, {compress}",
            self._work.tokens / seconds,
            tightest([step.memory for step in steps]),
            _bottleneck(slowest, seconds, BORDER),
            self._lines(steps, "" if is_exact else f', compress="{compress}"'),
            changes_arithmetic=not is_exact,
            is_sharded=self._is_sharded,
        )

    def with_local_steps(self, topology: GroupTopology, pool: Sequence[Devices]) -> Estimate:
        """Each island goes at its own pace, and `sync_every` is long enough to hide a merge."""
        steps = self._island_steps(pool)
        paces = [self._without_border(step) for step in steps]
        rate = sum(
            step.rows * devices.size * self._work.length / seconds
            for devices, step, (seconds, _) in zip(pool, steps, paces, strict=True)
        )
        rows = sum(step.rows * devices.size for devices, step in zip(pool, steps, strict=True))
        rate *= self._work.batch / rows  # Rows that only pad the batch do not count.
        merge = all_reduce_seconds(topology, self._work.model.parameters, "int8")
        sync_every = _LEAST_SYNC_EVERY
        while sync_every * min(paces)[0] < 2 * merge:
            sync_every *= 2
        return Estimate(
            f"{self._name}, local steps",
            rate,
            tightest([step.memory for step in steps]),
            max(paces)[1],
            self._lines(steps, f', compress="int8", sync_every={sync_every}'),
            changes_arithmetic=True,
            is_sharded=self._is_sharded,
        )

    def _island_steps(self, pool: Sequence[Devices]) -> list[_Step]:
        """Splits the batch by speed. Every device takes a row at least, if only a stand-in."""
        work = self._work
        total = sum(devices.size * devices.tokens_per_second for devices in pool)
        rows = [int(work.batch * devices.tokens_per_second / total) for devices in pool]
        while sum(n * devices.size for n, devices in zip(rows, pool, strict=True)) < work.batch:
            ends = [(n + 1) * work.row_seconds(each) for n, each in zip(rows, pool, strict=True)]
            rows[ends.index(min(ends))] += 1
        return [self._island_step(each, max(1, n)) for n, each in zip(rows, pool, strict=True)]

    def _island_step(self, devices: Devices, rows: int) -> _Step:
        """Takes the rows in as few passes as memory allows."""
        work, model = self._work, self._work.model
        held: float = (STATE_BYTES + VALUE_BYTES) * model.parameters  # With the buckets.
        if self._is_sharded:
            gathered = 2 * model.layer_parameters + model.embedding_parameters
            held = held / devices.size + 2 * VALUE_BYTES * gathered
        row_bytes = work.row_bytes(model.layers, has_logits=True)
        passes = math.ceil(rows / max(1, (devices.memory - held) // row_bytes))
        at_once = math.ceil(rows / passes)
        seconds, bottleneck = rows * work.row_seconds(devices), COMPUTING
        if self._is_sharded:
            # Two all-gathers and a reduce-scatter, of which all but a layer's overlap.
            moving = 1.5 * passes * all_reduce_seconds(alone(devices.island), model.parameters)
            bottleneck = INSIDE if moving > seconds else COMPUTING
            seconds = max(seconds, moving) + min(seconds, moving) / model.layers
        memory = Memory(devices, held + at_once * row_bytes)
        backward = work.backward_share * seconds / passes
        return _Step(seconds, backward, memory, bottleneck, rows, at_once)

    def _without_border(self, step: _Step) -> tuple[float, str]:
        """The seconds and the bottleneck of a step whose gradients stay in the island."""
        if self._is_sharded:
            return step.seconds, step.bottleneck
        inside = all_reduce_seconds(alone(step.memory.devices.island), self._work.model.parameters)
        seconds = self._with_all_reduce(step, inside)
        return seconds, _bottleneck(step, seconds, INSIDE)

    def _with_all_reduce(self, step: _Step, all_reduce: float) -> float:
        """Backward must make the first bucket, and the last one crosses after it has ended."""
        model = self._work.model
        buckets = math.ceil(VALUE_BYTES * model.parameters / _BUCKET_BYTES)
        if self._is_sharded:
            buckets = min(buckets, model.layers)
        shorter, longer = sorted((step.last_backward, all_reduce))
        return step.seconds - step.last_backward + longer + shorter / buckets

    def _lines(self, steps: Sequence[_Step], arguments: str) -> list[str]:
        lines = [*_SHARDING] if self._is_sharded else []
        lines.append(f"job = hetccl.replicate(model, optimizer{arguments})")
        for step in steps:
            at_once = f", {step.rows_at_once} at a time" if step.rows_at_once < step.rows else ""
            lines.append(f"# Rows a device in {step.memory.devices.name}: {step.rows}{at_once}")
        if len({step.rows for step in steps}) > 1:
            lines.append("job.weigh(loss, rows).backward()")
        return lines


def _bottleneck(step: _Step, seconds: float, waited_for: str) -> str:
    """Names what is waited for, if that takes over a tenth of the step."""
    return waited_for if seconds - step.seconds > seconds / 10 else step.bottleneck
