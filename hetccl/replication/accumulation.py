"""What this rank's gradient holds so far in a step: how many terms, and how many agreed passes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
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
        self._pass = -1
        self.reset()

    def reset(self) -> None:
        self.count, self.is_given = 1.0, False
        self._unit = 1.0

    @property
    def scale(self) -> float:
        """Turns the gradient into a sum over its terms. FSDP2 has divided it among the shards."""
        shards = self._local.shard.total
        if shards == 1 and not self.count:  # The mean over no terms may well be NaN.
            return 0.0
        return self._unit * shards

    def weigh(self, loss: Tensor, count: float) -> Tensor:
        """Scales a mean over so many terms, which count once its backward pass begins."""
        if not 0 <= count < math.inf:
            raise UsageError(f"the count is {count}; give a number of samples or tokens, 0 or more")
        if not loss.requires_grad:
            return loss
        if not self._usual:
            self._usual = self._local.add([count])[0] / self._local.shard.total
        scaled = loss * (count / (self._usual or 1.0))
        scaled.register_hook(lambda _: self._add(count))
        return scaled

    def _add(self, count: float) -> None:
        number = torch._C._current_graph_task_id()
        is_new = number != self._pass and self._local.shard.total == 1
        if is_new and all(parameter.grad is None for parameter in self._local.parameters):
            self.reset()  # The user has thrown the earlier passes away.
        self._pass = number
        self.count = self.count + count if self.is_given else count
        self._unit, self.is_given = self._usual or 1.0, True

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
        # Gradients that are views of one buffer, as FSDP2's are, have one version between them.
        has_grown = _storage_of(self._parameters[index].grad) == _storage_of(witness.gradient)
        version = witness.version + 1 if has_grown else witness.version
        is_same = self._parameters[witness.parameter].grad is witness.gradient
        if not is_same or local_part(witness.gradient)._version != version:
            self.count = 0

    def on_optimizer_step(self) -> None:
        self.count, self._witness = 0, None


def _storage_of(gradient: Tensor | None) -> int:
    if gradient is None or gradient.is_sparse:
        return 0
    return int(local_part(gradient).untyped_storage().data_ptr())
