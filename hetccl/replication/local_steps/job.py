"""The job that `replicate` returns with `sync_every`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from torch import nn
from torch.optim import Optimizer

from hetccl.elastic.data_plane import Replica
from hetccl.elastic.session import Drained
from hetccl.elastic.state import JobState, Layout, bytes_of
from hetccl.engine.errors import HetcclError, UsageError
from hetccl.replication.checkpoints import Checkpoints
from hetccl.replication.fixed_members import FixedMembers
from hetccl.replication.job import Job
from hetccl.replication.local_steps.island import IslandRanks, island_ranks
from hetccl.replication.local_steps.merger import Merger
from hetccl.replication.local_steps.outer import OuterOptimizer
from hetccl.replication.local_steps.rounds import Rounds
from hetccl.replication.members import ElasticMembers, Members
from hetccl.replication.options import Options
from hetccl.training import ElasticSampler


class LocalStepsJob(Job):
    """Each island is a fixed job of its own, and one replica of the job that merges them."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any], options: Options
    ) -> None:
        if any(isinstance(each, ElasticSampler) for each in state.values()):
            raise UsageError(
                "ElasticSampler needs all members in every step, so it cannot go with sync_every; "
                "give each member its own order of samples"
            )
        self._model = model
        self._unmerged_step: int | None = None
        """The step of the latest checkpoint that has this island's own, unmerged weights."""
        self._for_newcomers = {**state, "hetccl.hyperparameters": _Hyperparameters(optimizer)}
        super().__init__(model, optimizer, state, options)

    @property
    def id(self) -> int:
        return self._everyone.id

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(info.id for info in self._everyone.view.members)

    @property
    def contributors(self) -> tuple[int, ...]:
        members = self._everyone.view.members
        return tuple(info.id for info in members if info.replica == self._island.name)

    def _set_up(
        self, saved: Mapping[str, Any], shared: Mapping[str, Any]
    ) -> tuple[Members, Checkpoints | None]:
        local, options = self._local, self._options
        replica, drains = (
            local.describe(0, options.facts()),
            bool(options.store or options.checkpoint),
        )
        members = FixedMembers(
            replica, {**saved, **shared}, options.timeout, drains, island_ranks(local)
        )
        with contextlib.ExitStack() as on_error:
            on_error.callback(members.close)
            on_error.callback(members.leave, None)
            self._island = island = IslandRanks(members, local)
            named = self._model.named_parameters()
            weights = {name: island.own_rows(p) for name, p in named if p.requires_grad}
            outer = OuterOptimizer(weights, options.sync_every, *options.outer_rates)
            checkpoints = self._restore(
                {**saved, **outer.objects(), "hetccl.tokens": outer.tokens}, island
            )
            # A job that ended in mid-round may have saved it on only some ranks.
            outer.load_state_dict((max(island.gather(outer.rounds)), 0))
            self._join_islands(outer, JobState(saved, local.shard).facts())
            on_error.pop_all()
        return members, checkpoints

    def _join_islands(self, outer: OuterOptimizer, facts: list[str]) -> None:
        options, island, own_rounds = self._options, self._island, outer.rounds
        self._copy = _HostCopy({**self._for_newcomers, "hetccl.progress": self._progress})
        state = {**outer.objects(), "hetccl.copy": self._copy}
        lengths = frozenset(each.shape[each.dim] for each in outer.weights)
        facts = [*facts, *self._local.describe(0, options.facts()).facts, *self._frozen_facts()]
        replica = Replica(island.name, island.shard, lengths, self.steps, facts, on_host=True)
        self._everyone: Members
        if options.store:  # The checkpoints' steps are each island's own, and cannot be compared.
            steps = lambda: replica.step  # noqa: E731
            self._everyone = ElasticMembers(
                options.store, None, replica, state, steps, **options.policies
            )
        else:
            self._everyone = FixedMembers(replica, state, options.timeout, drains=False)
        self._merger = Merger(self._everyone, outer, options.compress)
        self._rounds = Rounds(
            self._local.parameters, island, outer, self._merger, self._between_rounds
        )
        if not own_rounds or outer.rounds != own_rounds:
            self._rounds.load_merged_weights()
            self._copy.write_back()

    def _frozen_facts(self) -> list[str]:
        """Frozen weights never cross, so they must be equal already."""
        frozen = {name: p for name, p in self._model.named_parameters() if not p.requires_grad}
        sums = self._island.add([self._island.checksum_of_own_rows(p) for p in frozen.values()])
        return [
            f"the checksum {n} of the frozen {name}" for name, n in zip(frozen, sums, strict=True)
        ]

    def _job_name(self) -> str:
        return self._everyone.view.job

    def _synchronize(self) -> None:
        self._synchronizer.end_backward()
        self._synchronizer.agree()
        self._rounds.advance()

    def _after_optimizer_step(self, *_: object) -> None:
        super()._after_optimizer_step()
        self._rounds.count(self._synchronizer.total_weight)

    def _between_rounds(self) -> None:
        """Only now are the model and the outer optimizer in step, with no thread at either."""
        self._members.flush()
        self._copy.refresh()
        every, checkpoints = self._options.save_every, self._checkpoints
        if checkpoints and every and self.steps // every > checkpoints.tried // every:
            checkpoints.save(self._job_name(), self.steps)
            self._unmerged_step = self.steps

    def _save_last(self, checkpoints: Checkpoints, error: BaseException | None) -> None:
        """A backward after the last step may have saved that step, before the final merges."""
        is_outdated = error is None and self.steps == self._unmerged_step
        checkpoints.save_last(self._job_name(), self.steps, replace=is_outdated)

    def _end(self, error: BaseException | None) -> None:
        if error is None and self._is_open():
            with self._ending_on_error():
                self._rounds.finish(lambda: self._members.is_draining)
        super()._end(error)

    def _leave(self, error: BaseException | None) -> None:
        try:
            if error is not None:
                self._everyone.interrupt(error)
                self._rounds.wait()
            if isinstance(error, Drained):
                self._rounds.settle()
        finally:
            self._merger.close()
            self._everyone.leave(error)
            self._everyone.close()
            super()._leave(error)

    def _is_state_sound(self, error: BaseException | None) -> bool:
        """A merge that fails leaves the island's own state as it was."""
        is_merges = (
            error is self._error and isinstance(error, HetcclError) and self._rounds.has_failed
        )
        return is_merges or super()._is_state_sound(error)


class _Hyperparameters:
    """An optimizer's settings, without its parameters or its tensors."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{key: value for key, value in group.items() if key != "params"} for group in groups]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for group, settings in zip(self._optimizer.param_groups, state, strict=True):
            group.update(settings)


class _HostCopy:
    """A copy of objects that training changes, which the merging thread can send to a newcomer."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._state = JobState(objects)
        self.refresh()

    def refresh(self) -> None:
        layout, arrays = self._state.pack()
        self._copy: tuple[Any, list[Any]] = layout, [bytes_of(each).copy() for each in arrays]

    def write_back(self) -> None:
        layout, arrays = msgspec.convert(self._copy[0], Layout), self._copy[1]
        pairs = zip(layout.specs, arrays, strict=True)
        parts = [np.reshape(raw, (*spec.shape, spec.itemsize)) for spec, raw in pairs]
        self._state.unpack(layout, parts)

    def state_dict(self) -> tuple[Any, list[Any]]:
        return self._copy

    def load_state_dict(self, state: tuple[Any, list[Any]]) -> None:
        self._copy = state
