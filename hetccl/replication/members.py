"""The ranks that train together: an elastic job's members, or torch's default group."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from hetccl.core.work import Work
from hetccl.elastic import operations
from hetccl.elastic.data_plane import DataPlane, Replica
from hetccl.elastic.group import ElasticGroup, Result
from hetccl.elastic.protocol.records import View, replicas_of
from hetccl.elastic.session import Call, LeftOutError
from hetccl.engine.errors import DeadlineError, UsageError
from hetccl.replication.local_replica import LocalReplica

_log = logging.getLogger("hetccl")


class Members(Protocol):
    """What replication needs of either kind."""

    is_elastic: bool

    @property
    def id(self) -> int: ...

    @property
    def view(self) -> View: ...

    @property
    def is_draining(self) -> bool: ...

    @property
    def is_out_of_step(self) -> bool:
        """Whether the others have gone on without this rank, which must then `rejoin`."""

    def rejoin(self) -> None: ...

    def begin_early_work(self) -> DataPlane | None:
        """The data plane of the next `run`, if collectives may start on it before that."""

    def run(self, call: Call) -> tuple[Any, View]:
        """Runs it on all members, again if need be, until its result stands."""

    def finish(self, works: Iterable[Work]) -> None:
        """Makes the results of these collectives safe to use, inside a call's body."""

    def flush(self) -> None:
        """Raises if any result that has been used so far was not sound."""

    def drain(self) -> None: ...

    def interrupt(self, cause: BaseException) -> None:
        """Makes a `run` on another thread raise soon."""

    def leave(self, error: BaseException | None) -> None:
        """Leaves the job. SIGTERM stays harmless until `close`, so that there is time to save."""

    def close(self) -> None: ...


class ElasticMembers(ElasticGroup):
    """An elastic group whose members hold replicas of a model, or shards of them.

    Its steps are those of the training, which `steps` returns. With no `local` replica, it waits
    for no device, and leaves it to the caller to tell its shards that one was left out.
    """

    is_elastic = True

    def __init__(
        self,
        store: str | None,
        local: LocalReplica | None,
        replica: Replica,
        state: Mapping[str, Any],
        steps: Callable[[], int],
        **policies: Any,
    ) -> None:
        self._local, self._replica, self._steps = local, replica, steps
        self._early_plane: DataPlane | None = None
        super().__init__(store, state=state, **policies)
        self._in_step = True
        if replica.step > self.steps:
            _log.warning(
                "this rank had saved step %d, but has joined a job that is only at step %d; to go "
                "on from there, start the job again with this rank among its initial_ranks",
                replica.step,
                self.steps,
            )
        if local and local.device.type != "cpu":
            self._sigterm.listen_on_a_thread()

    @property
    def steps(self) -> int:
        return self._steps()

    @property
    def view(self) -> View:
        assert self._session.member.view is not None
        return self._session.member.view

    @property
    def is_draining(self) -> bool:
        return self._session.draining

    @property
    def is_out_of_step(self) -> bool:
        return self._session.is_out_of_step

    def rejoin(self) -> None:
        self._session.join()

    def begin_early_work(self) -> DataPlane | None:
        self._early_plane = self._session.begin_early_work()
        return self._early_plane

    def run(self, call: Call) -> tuple[Any, View]:
        self.await_device()  # So a late device is late at the gate, where stragglers are told.
        self._early_plane = None
        return self._run_until_committed(call)

    def await_device(self) -> None:
        """Waits for what is now on the current stream."""
        if self._local is None:
            return
        anchor, timeout = self._local.parameters[0], self._session.member.timeouts.timeout
        if self._early_plane:  # The stream may be stuck behind a collective that awaits a peer.
            with contextlib.suppress(DeadlineError):
                return operations.await_device(anchor, timeout)
            self._early_plane.interrupt()
        self._await_device(anchor)

    def finish(self, works: Iterable[Work]) -> None:
        for work in works:
            work.synchronize()  # Only a rank that holds the result may vote to commit it.

    def flush(self) -> None:
        """A result is used only once it stands."""

    def interrupt(self, cause: BaseException) -> None:
        self._session.interrupt(cause)

    def leave(self, error: BaseException | None) -> None:
        self._session.close(error)

    def _handles_sigterm(self) -> bool:
        return True

    def _run_operation(self, x: Any, operation: operations.ElasticOperation) -> Result:
        if len(set(map(len, replicas_of(self.view.members)))) > 1:
            raise UsageError("these collectives need replicas that have equally many shards")
        return super()._run_operation(x, operation)

    def _run_until_committed(self, call: Call) -> tuple[Any, View]:
        """If one shard is left out then all are, though the others may hold a result that stands.

        They compare only after a call that stood. Otherwise none has a result, and one may still
        be joining, which it cannot finish while the others wait for it here.
        """
        try:
            outcome = super()._run_until_committed(call)
        except LeftOutError:
            if self._missed_call_stood():
                self._is_any_shard_left_out(True)
            raise
        if self._is_any_shard_left_out(False):
            # The replica has been dropped, so this raises as soon as this shard has heard so.
            nothing = Call(call.signature, lambda data_plane: None, call.request, call.may_drain)
            super()._run_until_committed(nothing)
        return outcome

    def _is_any_shard_left_out(self, is_this: bool) -> bool:
        with self._closing_on_error():
            return self._local.on_any_shard(is_this) if self._local else is_this

    def _missed_call_stood(self) -> bool:
        """Whether the call that this member was left out of stood, or may have."""
        drops = [change for change in self.view.history if self.id in dict(change.events)]
        return not drops or drops[-1].done > self._session.member.done
