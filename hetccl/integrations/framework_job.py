"""What the adapters share: a job that a framework's loop drives, and that loop's batches."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils import data

from hetccl.core.process import this_process
from hetccl.device import use_in_torch
from hetccl.elastic.group import default_initial_ranks
from hetccl.elastic.protocol.records import MAX_RANKS
from hetccl.engine.errors import UsageError
from hetccl.replication.job import Job
from hetccl.replication.options import Options
from hetccl.training import ElasticSampler

_LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)
_PLAIN_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def own_device() -> torch.device:
    """This rank's device, which becomes torch's current one."""
    return use_in_torch(this_process().device)


def elastic_options(arguments: Mapping[str, Any]) -> Options:
    """Checks the arguments for `replicate`, and fills in the number of founders."""
    if "state" in arguments:
        raise UsageError("the adapter gathers the state itself; leave `state` out")
    options = Options.parse(**arguments, needs_store=True)
    if options.sync_every != 1:
        raise UsageError("the adapters do not take sync_every; use replicate in a loop of your own")
    policies = dict(options.policies)
    if policies.get("initial_ranks") is None:
        limits = policies.get("min_ranks", 1), policies.get("max_ranks", MAX_RANKS)
        policies["initial_ranks"] = default_initial_ranks(*limits)
    return dataclasses.replace(options, policies=policies)


class SharedLoader:
    """Stands for a DataLoader, whose samples the members share.

    An epoch has as many batches as it would under DDP on the founders, so the framework's schedules
    stay as they were. The samples come from one endless stream, and so none is skipped.
    """

    def __init__(self, loader: Any, founders: int, seed: int) -> None:
        batches = getattr(loader, "batch_sampler", None)
        order = getattr(batches, "sampler", None)
        if type(batches) is not data.BatchSampler or not _visits_each_once(order, loader.dataset):
            raise UsageError(
                "hetccl can share out only a DataLoader with a plain sampler; for a stream or a "
                "sampler of your own, pass share_data=False, and give each member different data"
            )
        self.dataset, self.batch_size = loader.dataset, batches.batch_size
        shuffle = getattr(order, "shuffle", not isinstance(order, data.SequentialSampler))
        self.sampler = ElasticSampler(
            len(self.dataset), self.batch_size, seed=seed, shuffle=shuffle
        )
        self._options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        rounds, rest = divmod(len(self.dataset), founders * self.batch_size)
        self._length = rounds + 1 if rest and not batches.drop_last else rounds
        self._stream: Iterator[tuple[Any, int]] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        """The framework stops at the epoch's end by its own count."""
        while True:
            self._stream = self._stream or self.sampler.stream(self.dataset, **self._options)
            batch, _ = next(self._stream)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sampler.load_state_dict(state)

    def close(self) -> None:
        """Ends the DataLoader's workers."""
        self._stream = None


class FrameworkJob(Job):
    """A job whose framework has already made the gradient a mean over this member's whole step."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        state: Mapping[str, Any],
        options: Options,
        loader: SharedLoader | None,
    ) -> None:
        self._loader = loader
        if loader:
            state = {**state, "sampler": loader.sampler}
            fact = f"epochs of {len(loader)} batches (which follows from initial_ranks)"
            options = dataclasses.replace(options, more_facts=(*options.more_facts, fact))
        super().__init__(model, optimizer, state, options)

    @property
    def is_oldest(self) -> bool:
        """Whether this member does what the framework leaves to rank 0."""
        return self.id == min(self.members, default=None)

    def weigh_step(self, terms: float | None = None) -> None:
        """Call it before a step's last backward. By default the step weighs as its samples do."""
        samples = sum(b - a for a, b in self._loader.sampler.taken()) if self._loader else 1
        self._synchronizer.weight.set(samples if terms is None or not samples else terms)

    def end(self, error: BaseException | None) -> None:
        if self._loader:
            self._loader.close()
        self.__exit__(None, error, None)


def _visits_each_once(sampler: Any, dataset: Any) -> bool:
    if isinstance(sampler, data.RandomSampler):
        return not sampler.replacement and len(sampler) == len(dataset)
    return isinstance(sampler, _PLAIN_SAMPLERS)
