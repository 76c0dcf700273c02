"""The public face of an elastic group."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from hetccl import settings
from hetccl.bootstrap import launchers
from hetccl.elastic import operations
from hetccl.elastic.data_plane import DataPlane, Replica
from hetccl.elastic.protocol.records import MAX_RANKS, Rules, Timeouts, View
from hetccl.elastic.protocol.tasks import Request
from hetccl.elastic.session import Call, LeftOutError, Session
from hetccl.elastic.shards import Shard
from hetccl.elastic.sigterm import SigtermHandler
from hetccl.elastic.state import JobState
from hetccl.engine.errors import PeerLostError, UsageError
from hetccl.settings import DEFAULT_TIMEOUT

_log = logging.getLogger("hetccl")
_MAX_TIMEOUT = 7 * 24 * 3600.0


class Result(NamedTuple):
    """The outcome of a collective. All fields but `value` are the same on every member."""

    contributors: tuple[int, ...]
    """The ids of the members whose inputs are in the result, in the order of their blocks."""
    epoch: int
    step: int
    value: Any
    """The array that was passed, or a new one if its size depends on the view."""


class _StepCounter:
    """The number of steps begun, as part of the state that a newcomer is sent."""

    def __init__(self) -> None:
        self.steps = 0

    def state_dict(self) -> int:
        return self.steps

    def load_state_dict(self, steps: int) -> None:
        self.steps = steps


class ElasticGroup:
    """A group whose collectives go on while members die, lag, leave and join.

    Each call blocks until its outcome is agreed, and leaves its input alone until then. After
    `UsageError` and `LeftOutError` the group can be used on. Any other error closes it.
    """

    _replica: Replica | None = None

    def __init__(
        self,
        store: str | None = None,
        *,
        initial_ranks: int | None = None,
        min_ranks: int = 1,
        max_ranks: int = MAX_RANKS,
        on_loss: str = "skip",
        straggler_timeout: float | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        """Join the job in that store, or found it once `initial_ranks` have come.

        A running job keeps its own rules. The objects in `state` are overwritten with the job's.
        The store is by default that of HETCCL_STORE, which `hetccl run --elastic` sets.
        """
        store = store or os.environ.get("HETCCL_STORE")
        if not store:
            raise UsageError("no store is named; give its URL, or use `hetccl run --elastic`")
        if initial_ranks is None:
            initial_ranks = default_initial_ranks(min_ranks, max_ranks)
        _check_options(initial_ranks, min_ranks, max_ranks, on_loss, straggler_timeout, timeout)
        rules = Rules(min_ranks, max_ranks, on_loss == "raise", straggler_timeout)
        self._progress = _StepCounter()
        self._in_step = False
        self._has_state = bool(state)
        self._spare = operations.Spare()
        shard = self._replica.shard if self._replica else Shard()
        everything = JobState({**(state or {}), "hetccl.steps": self._progress}, shard)
        timeouts = Timeouts(min(timeout, _MAX_TIMEOUT))
        self._session = Session(store, rules, initial_ranks, timeouts, everything, self._replica)
        self._session.join()
        self._sigterm = SigtermHandler(self.drain, self._handles_sigterm)

    @property
    def id(self) -> int:
        """This member's id, which no other process of the job ever has. Founders count from 0."""
        return self._session.member.info.id

    @property
    def members(self) -> tuple[int, ...]:
        """The members' ids, as last heard. Only a result's `contributors` are agreed."""
        view = self._session.member.view
        return tuple(info.id for info in view.members) if view else ()

    @property
    def steps(self) -> int:
        """How many steps the job has finished, which is the number of the next or current one."""
        return self._progress.steps - 1 if self._in_step else self._progress.steps

    @property
    def retries(self) -> int:
        """How often this rank has had to run a collective again."""
        return self._session.retries

    def all_reduce(self, x: Any, op: str = "sum", *, compress: str | None = None) -> Result:
        """Reduce `x` in place. `avg` divides by the number of contributors."""
        return self._run_in_place(
            x, operations.all_reduce(x, op, compress, self._session.process.device, self._spare)
        )

    def broadcast(self, x: Any, root: int | None = None) -> Result:
        """Copy `x` from the member with that id, or by default from the oldest one.

        If a root that was named has gone, every member raises `PeerLostError`, and can go on.
        """
        return self._run_in_place(
            x, operations.broadcast(x, root, self._session.process.device, self._spare)
        )

    def all_gather(self, x: Any) -> Result:
        """The value is the contributors' `x`, stacked along a new first axis."""
        return self._run_operation(x, operations.all_gather(x, self._session.process.device))

    def reduce_scatter(self, x: Any, op: str = "sum", *, compress: str | None = None) -> Result:
        """The value is this member's rows of the reduction. The last member gets any left over."""
        return self._run_operation(
            x, operations.reduce_scatter(x, op, compress, self._session.process.device)
        )

    def barrier(self) -> Result:
        return self._run("barrier()", lambda data_plane: None)

    @contextlib.contextmanager
    def step(self) -> Iterator[int]:
        """Makes one step of the collectives inside, which are otherwise a step each.

        Members join and drain only on entering, which waits for all and gives the step's number.
        """
        if self._in_step:
            raise UsageError("steps do not nest; leave this one first")
        while True:
            try:
                number = self._run("step()", lambda data_plane: None).step
                break
            except LeftOutError as error:  # Nothing of the step has been done yet.
                _log.warning("%s", error)
        self._in_step = True
        try:
            yield number
        finally:
            self._in_step = False

    def counters(self) -> dict[str, Any]:
        """The process's counters over all views, by collective and rail. Any thread may call it."""
        return self._session.process.recorder.counters()

    def drain(self) -> None:
        """Leave instead of beginning the next step, which raises `Drained`. Any thread may ask."""
        self._session.draining = True

    def close(self) -> None:
        """Leave now. Between steps that costs the others no retry."""
        self._session.close()
        self._spare.array = None
        self._sigterm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._session.close(error)
        self.close()

    def _run(self, signature: str, body: Callable[[DataPlane], Any]) -> Result:
        begins_step = not self._in_step
        if self._in_step and self._session.is_out_of_step:
            raise LeftOutError("this rank was left out of the step; leave it, and begin the next")
        if self._has_state and self._session.is_out_of_step:
            self._session.join()
            raise LeftOutError("this rank is back, with a newer state than its input was made from")
        value, view = self._run_until_committed(
            Call(signature, body, Request(begins_step), may_drain=begins_step)
        )
        step = self.steps
        if begins_step:
            self._progress.steps += 1
        members = (info for info in view.members if info.shard == self._session.member.info.shard)
        return Result(tuple(info.id for info in members), view.epoch, step, value)

    def _run_until_committed(self, call: Call) -> tuple[Any, View]:
        return self._session.run(call)

    def _handles_sigterm(self) -> bool:
        return not self._session.member.error

    def _run_operation(self, x: Any, operation: operations.ElasticOperation) -> Result:
        self._await_device(x)  # So a late device is late at the gate, where stragglers are told.
        return self._run(*operation)

    def _run_in_place(self, x: Any, operation: operations.ElasticOperation) -> Result:
        result = self._run_operation(x, operation)
        if result.value is None:
            raise PeerLostError(f"the root of {operation.signature} is not a member any more")
        operations.overwrite(x, result.value)
        self._await_device(result.value)  # The next call may write the spare from another stream.
        self._spare.array = result.value
        return result._replace(value=x)

    def _await_device(self, x: Any) -> None:
        with self._closing_on_error():
            operations.await_device(x, self._session.member.timeouts.timeout)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Leave the job at an error, since the others would otherwise wait for this rank."""
        try:
            yield
        except BaseException as error:
            self._session.close(error)
            raise


def default_initial_ranks(min_ranks: int, max_ranks: int) -> int:
    """As many as the launcher has started, within these limits."""
    _, size = launchers.place() or (0, 1)
    size = settings.integer("HETCCL_INITIAL_RANKS") or size
    return max(min(size, max_ranks), min_ranks)


def _check_options(
    initial: int,
    min_ranks: int,
    max_ranks: int,
    on_loss: str,
    straggler: float | None,
    timeout: float,
) -> None:
    if not 1 <= min_ranks <= initial <= max_ranks <= MAX_RANKS:
        raise UsageError(
            f"min_ranks, initial_ranks and max_ranks are {min_ranks}, {initial} and {max_ranks}; "
            f"give them in rising order, from 1 to {MAX_RANKS}"
        )
    if on_loss not in ("skip", "raise"):
        raise UsageError(f"on_loss is {on_loss!r}; use 'skip' or 'raise'")
    if not timeout >= 1:
        raise UsageError(f"the timeout is {timeout}; give 1 second or more")
    if straggler is not None and not 0 < straggler < timeout:
        raise UsageError(
            f"straggler_timeout is {straggler}; give seconds between 0 and {timeout:g}"
        )
