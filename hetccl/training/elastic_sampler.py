"""Shares out the samples among members that come and go, so that each counts once an epoch."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from torch.utils.data import DataLoader, Dataset

from hetccl.engine.errors import UsageError
from hetccl.training.sampler import check_seed, check_state, shuffled

_STATE_VERSION = 1
_ENDLESS = 1 << 62
_MAX_IDLE_BATCHES = 1024


class ElasticSampler:
    """Pass it to `replicate` in `state`, and take the batches from `load`.

    A sample is done once it is in an agreed gradient. Those of a member that was lost before then
    are handed out again. Members may differ in `batch_size`.

    Internally, all epochs' samples stand in one row, in which each has a *position*.
    """

    def __init__(
        self, samples: int, batch_size: int, *, seed: int = 0, shuffle: bool = True
    ) -> None:
        if samples < 1 or batch_size < 1:
            raise UsageError(
                f"there are {samples} samples, in batches of {batch_size}; both must be above 0"
            )
        check_seed(seed)
        self.batch_size = batch_size
        self._samples, self._seed, self._shuffle = samples, seed, shuffle
        self._order_of = functools.lru_cache(2)(self._make_order)
        self._left = [range(_ENDLESS)]
        """The positions that are not done. It is the same on all members."""
        self._taken: list[range] = []
        self._draws = 0
        """How many batches this member has taken since the last agreed gradient."""
        self._offset: int | None = None
        self._stride = 0
        self._running_epoch = 0
        """That of `load`. A member that catches up goes on in the others' epoch, since it also has
        their scheduler."""

    @property
    def epoch(self) -> int:
        return self._left[0].start // self._samples

    def load(
        self, dataset: Dataset[Any] | Sequence[Any], **options: Any
    ) -> Iterator[tuple[Any, int]]:
        """Yields the rest of this epoch as (batch, count), from a `DataLoader` with `options`.

        `count` is the batch's number of samples. It is 0 for a stand-in, which a member gets when
        there is no sample for it. Pass it to `Job.weigh`.
        """
        return self._batches(dataset, options, is_endless=False)

    def stream(
        self, dataset: Dataset[Any] | Sequence[Any], **options: Any
    ) -> Iterator[tuple[Any, int]]:
        """Like `load`, but it never ends: an epoch's last batches are filled up from the next."""
        return self._batches(dataset, options, is_endless=True)

    def state_dict(self) -> dict[str, Any]:
        left = [[span.start, span.stop] for span in self._left]
        return {**self._settings(), "left": left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(self._settings(), state)
        self._left = [range(*span) for span in state["left"]]
        self._running_epoch = self.epoch
        self._taken, self._draws = [], 0

    # The job calls these three.

    def assign(self, batch_sizes: Mapping[int, int], member: int) -> None:
        """The members take turns. One that is not listed has only just joined, and gets nothing."""
        before = sum(size for other, size in batch_sizes.items() if other < member)
        self._offset = before if member in batch_sizes else None
        self._stride = sum(batch_sizes.values())

    def taken(self) -> list[list[int]]:
        return [[span.start, span.stop] for span in self._taken]

    def commit(self, spans: Iterable[Sequence[int]]) -> None:
        """Marks as done what the contributors of a gradient have taken."""
        for start, stop in spans:
            parts = (
                (range(old.start, min(old.stop, start)), range(max(old.start, stop), old.stop))
                for old in self._left
            )
            self._left = [part for pair in parts for part in pair if part]
        self._taken, self._draws = [], 0

    def _settings(self) -> dict[str, Any]:
        order = {"samples": self._samples, "seed": self._seed, "shuffle": self._shuffle}
        return {"version": _STATE_VERSION, **order}

    def _batches(self, dataset: Any, options: Mapping[str, Any], is_endless: bool) -> Iterator[Any]:
        """Workers fetch ahead on the guess that nothing changes. If it does, they start afresh."""
        if not self._stride:
            raise UsageError('give the sampler to replicate first, as state={"sampler": sampler}')
        guesses: Iterator[list[range]] = iter(())
        batches: Iterator[Any] = iter(())
        self._running_epoch = self.epoch
        while is_endless or self.epoch == self._running_epoch:
            end = _ENDLESS if is_endless else (self.epoch + 1) * self._samples
            if (self._draws - _MAX_IDLE_BATCHES) * self._stride > end - self._left[0].start:
                raise UsageError("the epoch cannot end; call backward() outside no_sync() in it")
            spans = next(self._plan(end))
            if next(guesses, None) != spans:
                guesses = itertools.islice(self._plan(end), 1, None)
                indices = map(self._indices, self._plan(end))
                batches = iter(DataLoader(dataset, batch_sampler=indices, **options))
            batch = next(batches)
            self._taken += spans
            self._draws += 1
            yield batch, sum(map(len, spans))

    def _plan(self, end: int) -> Iterator[list[range]]:
        """The positions of this member's batches from now on, if the members stay as they are."""
        if self._offset is None:
            return itertools.repeat([])
        left = [range(span.start, min(span.stop, end)) for span in self._left]
        firsts = itertools.count(self._draws * self._stride + self._offset, self._stride)
        return (_cut(left, first, self.batch_size) for first in firsts)

    def _indices(self, spans: Sequence[range]) -> list[int]:
        positions = [divmod(position, self._samples) for span in spans for position in span]
        stand_in = [number % self._samples for number in range(self.batch_size)]
        return [int(self._order_of(epoch)[place]) for epoch, place in positions] or stand_in

    def _make_order(self, epoch: int) -> npt.NDArray[np.int64] | range:
        return shuffled(self._samples, self._seed, epoch) if self._shuffle else range(self._samples)


def _cut(spans: Sequence[range], first: int, count: int) -> list[range]:
    """So many positions, from the `first` on, of those that the spans hold in turn."""
    parts = []
    for span in spans:
        parts.append(span[max(first, 0) : max(first + count, 0)])
        first -= len(span)
    return [part for part in parts if part]
