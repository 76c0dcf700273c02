"""The job that `replicate` returns: its hooks into the user's loop, its checkpoints, its end."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from hetccl.elastic.session import Drained
from hetccl.elastic.state import JobState
from hetccl.engine import exits
from hetccl.engine.errors import DeadlineError, HetcclError, PeerLostError, UsageError
from hetccl.replication.checkpoints import Checkpoints
from hetccl.replication.fixed_members import FixedMembers
from hetccl.replication.hooks import BackwardHooks
from hetccl.replication.local_replica import LocalReplica, Shards
from hetccl.replication.members import ElasticMembers, Members
from hetccl.replication.options import (
    Options,
    check_training,
)
from hetccl.replication.synchronizer import Progress, SharedState, Synchronizer
from hetccl.settings import DEFAULT_TIMEOUT


class Job:
    """This rank's part in the training. `replicate` makes it."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any], options: Options
    ) -> None:
        self._local = local = LocalReplica(model)
        check_training(model, optimizer, state)
        self._options, self._pid = options, os.getpid()
        self._progress = Progress(options.first_step)
        saved = {"model": model, "optimizer": optimizer, **state, "hetccl.progress": self._progress}
        shared = SharedState()
        self._members, self._checkpoints = self._set_up(saved, shared.objects())
        self._synchronizer = Synchronizer(
            model, optimizer, state, local, self._members, self._progress, shared, options
        )
        self._is_syncing = True
        self._is_closed = False
        self._error: BaseException | None = None
        self._hooks = BackwardHooks(local.parameters, self._on_gradient, self._after_backward)
        self._is_in_optimizer = False
        self._step_hooks = [
            optimizer.register_step_pre_hook(self._before_optimizer_step),
            optimizer.register_step_post_hook(self._after_optimizer_step),
        ]
        exits.register(self._close_at_exit)
        with self._ending_on_error():
            self._synchronizer.begin()

    @property
    def id(self) -> int:
        """This member's id, which no other process ever gets. Without a store, its rank."""
        return self._members.id

    @property
    def steps(self) -> int:
        """The number of optimizer steps that the job has taken. A newcomer starts at the job's."""
        return self._progress.steps

    @property
    def members(self) -> tuple[int, ...]:
        """The ids of the members, as last heard. Only `contributors` are agreed."""
        return tuple(info.id for info in self._members.view.members)

    @property
    def contributors(self) -> tuple[int, ...]:
        """The ids of the members whose gradients are in the last mean."""
        return self._synchronizer.contributors

    def weigh(self, loss: Tensor, count: float | Tensor) -> Tensor:
        """Marks a loss as the mean over `count` samples or tokens. Call `backward()` on the result.

        The gradient is then that of the mean over all of them, on all members and in all passes
        of the step.
        """
        return self._synchronizer.weight.weigh(loss, float(count))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A `backward()` in here only adds to this rank's gradient, as under DDP."""
        was_syncing, self._is_syncing = self._is_syncing, False
        try:
            yield
        finally:
            self._is_syncing = was_syncing

    def drain(self) -> None:
        """Does what SIGTERM does: the next `backward()` saves, leaves and raises `Drained`."""
        self._members.drain()

    def close(self) -> None:
        """Leaves the job, saves the last checkpoint, and takes the hooks off the model."""
        self._hooks.remove()
        for hook in self._step_hooks:
            hook.remove()
        self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._end(error)
        finally:
            self.close()

    def _set_up(
        self, saved: Mapping[str, Any], shared: Mapping[str, Any]
    ) -> tuple[Members, Checkpoints | None]:
        """Restores what is `saved`, and joins the others, who may have a newer state."""
        checkpoints = self._restore(saved, self._local)
        options, state = self._options, {**saved, **shared}
        replica = self._local.describe(self.steps, options.facts())
        if not options.store:
            drains = checkpoints is not None
            return FixedMembers(replica, state, options.timeout, drains), checkpoints
        members = ElasticMembers(
            options.store, self._local, replica, state, lambda: self.steps, **options.policies
        )
        return members, checkpoints

    def _restore(self, saved: Mapping[str, Any], shards: Shards) -> Checkpoints | None:
        folder, timeout = self._options.checkpoint, self._options.timeout or DEFAULT_TIMEOUT
        if folder is None:
            return None
        checkpoints = Checkpoints(folder, JobState(saved, shards.shard), shards, timeout)
        checkpoints.restore()
        return checkpoints

    def _job_name(self) -> str:
        return self._members.view.job

    def _on_gradient(self, index: int) -> None:
        if self._error:
            raise UsageError(f"the job has ended with {self._error!r}; close it, or exit")
        self._synchronizer.on_gradient(index, self._is_syncing)

    def _after_backward(self) -> None:
        if self._is_syncing:
            with self._ending_on_error():
                self._synchronize()

    def _synchronize(self) -> None:
        self._synchronizer.end_backward()
        self._save_if_due()
        self._synchronizer.agree()

    def _before_optimizer_step(self, *_: object) -> None:
        self._is_in_optimizer = True

    def _after_optimizer_step(self, *_: object) -> None:
        self._is_in_optimizer = False
        self._progress.steps += 1
        self._synchronizer.passes.on_optimizer_step()

    def _save_if_due(self) -> None:
        """Only now has the user surely finished the last step, with its scheduler and all."""
        every, checkpoints = self._options.save_every, self._checkpoints
        if checkpoints and every and self.steps % every == 0 and self.steps != checkpoints.tried:
            self._members.flush()
            self._local.on_any_shard(False)  # Raises if FSDP2's collectives have failed.
            checkpoints.save(self._job_name(), self.steps)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._error = error
            self._end(error)
            raise

    def _close_at_exit(self) -> None:
        self._end(getattr(sys, "last_value", None))

    def _is_open(self) -> bool:
        """A forked child, such as a DataLoader's worker, has no part in the job."""
        return not self._is_closed and os.getpid() == self._pid

    def _end(self, error: BaseException | None) -> None:
        """Leaves before it saves, so that the others need not wait."""
        if not self._is_open():
            return
        self._is_closed = True
        exits.unregister(self._close_at_exit)
        checkpoints = self._checkpoints
        may_save = checkpoints is not None and self._is_state_sound(error)
        with contextlib.closing(self._members):
            try:
                if may_save:
                    self._members.flush()
            finally:
                self._leave(error)
            if checkpoints and may_save:
                self._save_last(checkpoints, error)
            elif checkpoints:
                checkpoints.wait()

    def _save_last(self, checkpoints: Checkpoints, error: BaseException | None) -> None:
        checkpoints.save_last(self._job_name(), self.steps)

    def _leave(self, error: BaseException | None) -> None:
        self._members.leave(error)
        self._synchronizer.reducer.release()

    def _is_state_sound(self, error: BaseException | None) -> bool:
        """Whether the state is that between two steps, on every shard."""
        if isinstance(error, Drained):
            return True
        if isinstance(error, HetcclError):
            # A fixed job's device may have applied the result of a failed collective.
            is_from_peers = error is self._error and isinstance(
                error, DeadlineError | PeerLostError
            )
            return is_from_peers and self._members.is_elastic and self._local.shard.total == 1
        if self._is_in_optimizer and (error is None or error is not self._error):
            return False
        # SIGTERM may also have ended a DataLoader's workers, or have been handled by a framework.
        is_exiting = self._members.is_draining or isinstance(error, SystemExit)
        return error is None or (is_exiting and not self._synchronizer.passes.count)
