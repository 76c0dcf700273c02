"""DiLoCo's outer optimizer: Nesterov momentum on the mean of the islands' changes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetccl.elastic.state import ShardedTensor

_MAX_FRAGMENTS = 4


class OuterOptimizer:
    """Holds this rank's rows of the merged weights and of their momentum, on the host.

    The model is cut into fragments, and each *round* merges the next one.
    """

    def __init__(
        self, weights: Mapping[str, ShardedTensor], sync_every: int, lr: float, momentum: float
    ) -> None:
        self.weights = list(weights.values())
        self.rounds = 0
        self.closing_rounds = 0
        """How many rounds in a row have found every island finished."""
        self.tokens = np.zeros(_MAX_FRAGMENTS)
        """By fragment, those that this island has trained on, and that are not merged yet."""
        self._names = list(weights)
        self._momenta = [each.like(torch.zeros_like(each.local)) for each in self.weights]
        self._sync_every, self._lr, self._momentum = sync_every, lr, momentum
        count = min(_MAX_FRAGMENTS, sync_every, len(weights))
        self.fragments = _deal([each.numel() for each in self.weights], count)
        """The indices of each one's parameters."""

    @property
    def fragment(self) -> int:
        """That of the next or the running round."""
        return self.rounds % len(self.fragments)

    def steps_before_next_round(self) -> int:
        """Those of the fastest island. Over all fragments they add up to `sync_every`."""
        count, steps = len(self.fragments), self._sync_every
        return (self.fragment + 1) * steps // count - self.fragment * steps // count

    def step(self, indices: Sequence[int], changes: Sequence[Tensor]) -> None:
        """No multiply is fused with an add, so that every host gets the same bits."""
        for index, change in zip(indices, changes, strict=True):
            momentum = self._momenta[index].local.mul_(self._momentum).add_(change)
            self.weights[index].local.add_((momentum * self._momentum).add_(change).mul_(self._lr))

    def objects(self) -> dict[str, Any]:
        """What all islands have in common."""
        state: dict[str, Any] = {"hetccl.outer": self}
        for name, weight, momentum in zip(self._names, self.weights, self._momenta, strict=True):
            state |= {f"hetccl.merged.{name}": weight, f"hetccl.momentum.{name}": momentum}
        return state

    def state_dict(self) -> tuple[int, int]:
        return self.rounds, self.closing_rounds

    def load_state_dict(self, state: tuple[int, int]) -> None:
        self.rounds, self.closing_rounds = state


def _deal(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Gives each parameter to the smallest fragment so far, so each has some of all layers."""
    fragments, totals = [list[int]() for _ in range(count)], [0] * count
    for index, size in enumerate(sizes):
        smallest = totals.index(min(totals))
        fragments[smallest].append(index)
        totals[smallest] += size
    return fragments
