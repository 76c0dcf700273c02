"""Decides, between two steps, when an island begins a round and when it takes in the result."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from enum import StrEnum

import torch
from torch import Tensor, nn

from hetccl.elastic.session import Drained, LeftOutError
from hetccl.elastic.state import local_part
from hetccl.engine.errors import PeerLostError
from hetccl.replication.local_steps.island import IslandRanks
from hetccl.replication.local_steps.merger import Merged, Merger, Offer
from hetccl.replication.local_steps.outer import OuterOptimizer

_log = logging.getLogger("hetccl")
_DRAIN_POLL_SECONDS = 0.2


class _Status(StrEnum):
    IDLE = "idle"
    BUSY = "busy"
    LEFT_OUT = "left out"
    FAILED = "failed"


class Rounds:
    """All of an island's ranks make the same calls, and so begin and end each round at one step.

    No call waits for another island but `finish`. A slower island takes fewer steps between two
    rounds, so that all are ready at about the same time.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        island: IslandRanks,
        outer: OuterOptimizer,
        merger: Merger,
        between_rounds: Callable[[], None],
    ) -> None:
        self._parameters, self._island, self._outer = parameters, island, outer
        self._merger, self._between_rounds = merger, between_rounds
        self._task: futures.Future[Merged | None] | None = None
        self.has_failed = False
        self._steps: int
        self._tokens: float
        """Both are those since the last round began."""
        self._start_afresh()

    def count(self, tokens: float) -> None:
        """Notes a step that the optimizer has taken."""
        self._steps += 1
        self._tokens += tokens
        self._outer.tokens += tokens

    def advance(self) -> None:
        if self._take_result() and self._steps >= self._steps_due:
            self._between_rounds()
            self._begin(is_closing=False)

    def finish(self, is_draining: Callable[[], bool]) -> None:
        """Takes part until every island has finished, and ends with the merged weights."""
        while True:
            if self._task:
                futures.wait([self._task], _DRAIN_POLL_SECONDS)
            if self._island.on_any_shard(is_draining()):
                raise Drained
            if self._take_result():
                if self._outer.closing_rounds >= len(self._outer.fragments):
                    return self.load_merged_weights()
                self._begin(is_closing=True)

    def wait(self) -> None:
        """Every task ends by itself, within the job's timeout."""
        if self._task:
            futures.wait([self._task])

    def settle(self) -> None:
        """Takes in a round that has stood for the whole island, as the job ends in mid-run."""
        if set(self._island.gather(self._status())) == {_Status.IDLE}:
            self._apply()

    @torch.no_grad()
    def load_merged_weights(self) -> None:
        self._outer.tokens[:] = 0
        for indices in self._outer.fragments:
            rows = [self._outer.weights[index].local for index in indices]
            self._update(indices, rows, Tensor.copy_)

    def _start_afresh(self) -> None:
        self._steps, self._tokens, self._began = 0, 0.0, time.monotonic()
        self._steps_due = 0  # The others may be waiting for this island's first offer.

    def _status(self) -> _Status:
        if self._task and not self._task.done():
            return _Status.BUSY
        error = self._task.exception() if self._task else None
        if isinstance(error, LeftOutError):
            return _Status.LEFT_OUT
        return _Status.FAILED if error else _Status.IDLE

    def _take_result(self) -> bool:
        """Returns whether the next round may begin."""
        if self._task is None:
            return True
        own = self._status()
        statuses = self._island.gather(own)
        self.has_failed = _Status.FAILED in statuses
        if own is _Status.FAILED:
            self._task.result()
        if self.has_failed:
            raise PeerLostError("another rank of this island could not merge; see its error")
        if _Status.BUSY in statuses:
            return False
        if _Status.LEFT_OUT in statuses:
            _log.warning("this island was left out of a merge, and takes the others' weights")
            self._task = self._merger.rejoin()
            return False
        self._apply()
        return True

    def _apply(self) -> None:
        task, self._task = self._task, None
        if task is None:
            return
        merged = task.result()
        if merged is None:
            self.load_merged_weights()
            self._start_afresh()
            return
        self._update(self._outer.fragments[merged.fragment], merged.corrections, Tensor.add_)
        self._outer.tokens[merged.fragment] = self._tokens
        steps = self._outer.steps_before_next_round()
        self._steps_due = max(1, round(steps * merged.relative_speed))

    def _begin(self, is_closing: bool) -> None:
        fragment, now = self._outer.fragment, time.monotonic()
        speed = 0 if is_closing else self._steps / (now - self._began)
        offer = Offer(
            float(self._outer.tokens[fragment]), self._island.gather(speed)[0], is_closing
        )
        parameters = (self._parameters[index] for index in self._outer.fragments[fragment])
        rows = [self._island.own_rows(parameter).local for parameter in parameters]
        self._steps, self._tokens, self._began = 0, 0.0, now
        self._task = self._merger.merge(rows, offer)

    def _update(
        self,
        indices: Sequence[int],
        rows: Sequence[Tensor],
        operation: Callable[[Tensor, Tensor], object],
    ) -> None:
        parameters = [self._parameters[index] for index in indices]
        for parameter, part in zip(parameters, self._island.spread(rows, parameters), strict=True):
            operation(local_part(parameter).data, part)
