"""What a training step costs in any layout: its arithmetic, its memory and its collectives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from hetccl.advice.devices import Devices
from hetccl.advice.model import Model
from hetccl.engine.compression import parse_compression
from hetccl.engine.datatypes import FLOAT32, Op
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology, Island
from hetccl.topology.predict.prediction import predict

VALUE_BYTES = FLOAT32.size
"""Weights, gradients and the activations between layers are fp32, as under autocast."""
STATE_BYTES = 4 * VALUE_BYTES
"""For each parameter: its weight, its gradient, and Adam's two moments."""
_ACTIVATION_BYTES = 34
"""For each token, layer and hidden unit, with flash attention (arXiv 2205.05198)."""
_LOGIT_BYTES = 10
"""A logit in bf16, in fp32, and its gradient."""
_MAX_SIMULATED_VALUES = 1 << 30
"""A larger all-reduce takes longer in proportion."""
COMPUTING, BORDER, INSIDE = "computing", "the border", "traffic inside an island"


@dataclass(frozen=True)
class Workload:
    """A model, and the batch of one step over all devices."""

    model: Model
    batch: int
    length: int
    recomputes: bool
    """Whether each layer's activations are computed again in backward, and not kept."""

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @cached_property
    def token_flops(self) -> float:
        return sum(self.model.layer_flops(self.length)) * (4 / 3 if self.recomputes else 1)

    @property
    def backward_share(self) -> float:
        return 3 / 4 if self.recomputes else 2 / 3

    def row_seconds(self, devices: Devices) -> float:
        return self.length / devices.tokens_per_second

    def row_bytes(self, layers: int, has_logits: bool) -> int:
        """The activations that one row keeps for backward."""
        kept = _ACTIVATION_BYTES * layers
        if self.recomputes:
            kept = VALUE_BYTES * layers + _ACTIVATION_BYTES
        logits = _LOGIT_BYTES * self.model.vocabulary if has_logits else 0
        return self.length * (kept * self.model.hidden + logits)


class Memory(NamedTuple):
    """What each device of an island needs."""

    devices: Devices
    needed: float

    @property
    def missing(self) -> float:
        return self.needed - self.devices.memory


class Estimate(NamedTuple):
    """One layout's prediction."""

    name: str
    tokens_per_second: float
    memory: Memory
    """On the devices that have the least to spare."""
    bottleneck: str
    lines: Sequence[str]
    changes_arithmetic: bool = False
    is_sharded: bool = False
    is_alone: bool = False
    """Whether it leaves all islands but one idle."""

    @property
    def fits(self) -> bool:
        return self.memory.missing <= 0


def tightest(memories: Sequence[Memory]) -> Memory:
    return max(memories, key=lambda memory: memory.missing)


@cache
def all_reduce_seconds(topology: GroupTopology, values: int, compress: str = "none") -> float:
    if topology.size == 1:
        return 0
    compression = parse_compression(compress)
    simulated = min(values, _MAX_SIMULATED_VALUES)
    call = Collective(Kind.ALL_REDUCE, FLOAT32, simulated, Op.SUM, compress=compression)
    return predict(topology, call).seconds * values / simulated


@cache
def alone(island: Island) -> GroupTopology:
    """The topology of a group that has only this island's ranks."""
    ranks = tuple(range(len(island.ranks)))
    return GroupTopology((replace(island, ranks=ranks, border=ranks, border_weights=()),))
