"""What this rank's gradient holds so far in a step: how many terms, and how many agreed passes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from hetccl.elastic.state import local_part
from hetccl.engine.errors import UsageError
from hetccl.replication.local_replica import LocalReplica


class Weight:
    """How much this rank's gradient counts in the mean. Unless it is told otherwise, that is 1."""

    def __init__(self, local: LocalReplica) -> None:
        self._local = local
        self._usual = 0.0
        """A typical count, by which losses are divided so that gradients keep their usual range."""
        self.reset()

    def reset(self) -> None:
        self.count, self.is_given = 1.0, False
        self._unit = 1.0

    @property
    def scale(self) -> float:
        """Turns the gradient into a sum over its terms. FSDP2 has divided it among the shards."""
        return self._unit * self._local.shard.total

    def add(self, count: float) -> float:
        """Counts a pass over so many terms, and returns the factor for the mean of their losses."""
        if not 0 <= count < math.inf:
            raise UsageError(f"the count is {count}; give a number of samples or tokens, 0 or more")
        if not self._usual:
            self._usual = self._local.add([count])[0] / self._local.shard.total
        self.count = self.count + count if self.is_given else count
        self._unit, self.is_given = self._usual or 1.0, True
        return count / self._unit

    def set(self, count: float) -> None:
        """Says that the whole gradient is a mean over so many terms. It must not be sharded."""
        self.count = self._unit = count


class _Witness(NamedTuple):
    """An agreed gradient, which shows later whether the user has cleared the gradients."""

    parameter: int
    gradient: Tensor
    version: int


class Passes:
    """Counts the backward passes of a step that ended in an agreed gradient.

    There are several if the user accumulates without `no_sync`. A step ends with the optimizer's,
    or with clearing the gradients, since `GradScaler` may skip the optimizer.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.count = 0
        self._parameters = parameters
        self._by_size = sorted(range(len(parameters)), key=lambda index: parameters[index].numel())
        self._witness: _Witness | None = None

    def on_agreed(self) -> None:
        self.count += 1
        for index in self._by_size:
            if (gradient := self._parameters[index].grad) is not None:
                self._witness = _Witness(index, gradient, local_part(gradient)._version)
                return

    def on_gradient(self, index: int) -> None:
        witness, self._witness = self._witness, None
        if witness is None:
            return
        version = witness.version + 1 if index == witness.parameter else witness.version
        is_same = self._parameters[witness.parameter].grad is witness.gradient
        if not is_same or local_part(witness.gradient)._version != version:
            self.count = 0

    def on_optimizer_step(self) -> None:
        self.count, self._witness = 0, None
