"""Chooses the samples of each step, and this rank's part of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from hetccl.engine.errors import UsageError
from hetccl.training.balance import Capacity, split_batch

_STATE_VERSION = 1


class Share(NamedTuple):
    """One rank's part of one step."""

    indices: list[int]
    """The indices of this rank's samples.

    The list is never empty, since DDP and FSDP2 need every rank to run every step. A rank with no
    sample gets a placeholder, of weight 0.
    """
    weight: float
    """The factor for a loss that is a mean over `indices`. With it, the average of the ranks'
    gradients is the gradient of the mean over the whole batch."""


class Sampler:
    """Visits each sample once an epoch, in global batches that the ranks share by their capacities.

    A step's global batch depends on neither the ranks nor their capacities, so both may change
    between any two steps. Every rank gives the same arguments, but for `rank`.
    """

    def __init__(
        self,
        samples: int,
        global_batch: int,
        capacities: Sequence[Capacity] | None = None,
        *,
        rank: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        if samples < 1 or global_batch < 1:
            raise UsageError(
                f"there are {samples} samples, in batches of {global_batch}; both must be above 0"
            )
        check_seed(seed)
        self._samples = samples
        self._global_batch = global_batch
        self._seed = seed
        self._shuffle = shuffle
        self._order: npt.NDArray[np.int64] = np.empty(0, np.int64)
        self._order_epoch: int | None = None
        """The epoch whose shuffled order of samples is in `_order`."""
        self.steps_per_epoch = -(-samples // global_batch)
        self.step = 0
        """The position: how many steps have been taken, over all epochs."""
        self.assign(capacities, rank)

    def assign(self, capacities: Sequence[Capacity] | None = None, rank: int | None = None) -> None:
        """Split the batches anew. The defaults are equal ranks, those of torch's default group."""
        if (capacities is None or rank is None) and not dist.is_initialized():
            raise UsageError("call init_process_group first, or give `capacities` and `rank`")
        capacities = [Capacity()] * dist.get_world_size() if capacities is None else capacities
        if rank is None and len(capacities) != dist.get_world_size():
            raise UsageError(
                f"there are {len(capacities)} capacities for {dist.get_world_size()} ranks; give "
                "one for each, or this rank's place among them as `rank`"
            )
        rank = dist.get_rank() if rank is None else rank
        if not 0 <= rank < len(capacities):
            raise UsageError(f"rank {rank} is not among the {len(capacities)} that have a capacity")
        lengths = {len(self._span(0)), len(self._span(self.steps_per_epoch - 1))}
        self._splits = {length: split_batch(length, capacities) for length in lengths}
        self._rank = rank

    @property
    def epoch(self) -> int:
        return self.step // self.steps_per_epoch

    def batch(self, step: int) -> list[int]:
        """Returns the samples of all ranks for a step. An epoch's last batch may be short."""
        span = self._span(step)
        epoch = step // self.steps_per_epoch
        if not self._shuffle:
            return list(span)
        if self._order_epoch != epoch:
            self._order = shuffled(self._samples, self._seed, epoch)
            self._order_epoch = epoch
        return list(map(int, self._order[span.start : span.stop]))

    def share(self, step: int) -> Share:
        """This rank's part of `batch(step)`. The position does not move."""
        batch = self.batch(step)
        counts = self._splits[len(batch)]
        start = sum(counts[: self._rank])
        count = counts[self._rank]
        indices = batch[start : start + count] or batch[:1]
        return Share(indices, weight=count * len(counts) / len(batch))

    def __iter__(self) -> Iterator[Share]:
        """Yields the rest of this epoch. A step counts as taken once it is handed out."""
        epoch = self.epoch
        while self.epoch == epoch:
            self.step += 1
            yield self.share(self.step - 1)

    def load(
        self, dataset: Dataset[Any] | Sequence[Any], **options: Any
    ) -> Iterator[tuple[Any, float]]:
        """Yields the rest of this epoch as (batch, weight), from a `DataLoader` with `options`.

        Batches that its workers fetch ahead do not move the position. They are fetched again if
        the split or the position changes meanwhile.
        """
        epoch = self.epoch
        while self.epoch == epoch:
            steps = self._rest_of_epoch()
            splits = self._splits
            shares = [self.share(step) for step in steps]
            indices = [share.indices for share in shares]
            loader: DataLoader[Any] = DataLoader(dataset, batch_sampler=indices, **options)  # type: ignore[arg-type]
            for step, share, batch in zip(steps, shares, loader, strict=True):
                self.step = step + 1
                yield batch, share.weight
                if self._splits is not splits or self.step != step + 1:
                    break

    def state_dict(self) -> dict[str, int]:
        """Returns the position and the settings as plain data, which is equal on all ranks."""
        return {
            "version": _STATE_VERSION,
            "samples": self._samples,
            "global_batch": self._global_batch,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "step": self.step,
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Restores the position, unless it was saved with another order of samples."""
        check_state({key: own for key, own in self.state_dict().items() if key != "step"}, state)
        self.step = state["step"]

    def _span(self, step: int) -> range:
        start = step % self.steps_per_epoch * self._global_batch
        return range(start, min(start + self._global_batch, self._samples))

    def _rest_of_epoch(self) -> range:
        return range(self.step, (self.epoch + 1) * self.steps_per_epoch)


def check_seed(seed: int) -> None:
    if not 0 <= seed < 1 << 32:
        raise UsageError(f"the seed is {seed}; use one from 0 to 2^32 - 1")


def check_state(settings: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """Refuses a position that was saved with other settings, which would skip or repeat samples."""
    for key, own in settings.items():
        if state.get(key) != own:
            raise UsageError(
                f"the position was saved with {key}={state.get(key)}, but this sampler has "
                f"{key}={own}; resume with the same data and settings, or start afresh"
            )


def shuffled(samples: int, seed: int, epoch: int) -> npt.NDArray[np.int64]:
    # Of numpy's and torch's generators, only this one is the same in every release.
    return np.random.RandomState([seed, epoch]).permutation(samples)
