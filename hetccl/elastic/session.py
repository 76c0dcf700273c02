"""The caller's side of a `Member`: does each task that it asks for, on the real data plane."""

import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from hetccl import settings
from hetccl.core.group import GroupOptions
from hetccl.core.process import this_process
from hetccl.elastic.communicator_cache import CommunicatorCache
from hetccl.elastic.data_plane import DataPlane, Replica, new_member_info, new_name
from hetccl.elastic.heartbeat_thread import HeartbeatThread
from hetccl.elastic.protocol import fingerprints
from hetccl.elastic.protocol.member import Member
from hetccl.elastic.protocol.records import Rules, Timeouts, View
from hetccl.elastic.protocol.tasks import Request, Task
from hetccl.elastic.state import JobState
from hetccl.elastic.state_transfer import log_first_state, transfer_state
from hetccl.elastic.store.client import StoreClient
from hetccl.elastic.store.membership_store import MembershipStore
from hetccl.engine import exits
from hetccl.engine.errors import (
    DeadlineError,
    HetcclError,
    MismatchError,
    PeerLostError,
    UsageError,
)
from hetccl.engine.exhaustion import explaining_system_errors

_log = logging.getLogger("hetccl")


class LeftOutError(HetcclError):
    """The others went on without this rank, whose arrays are untouched. Its next call rejoins."""


class Drained(SystemExit):
    """This rank was asked to drain, and has left. If nothing catches it, the exit status is 0."""


class Call(NamedTuple):
    """What the members do together, once or until its result stands."""

    signature: str
    body: Callable[[DataPlane], Any]
    request: Request
    may_drain: bool
    """Whether this rank may leave instead, if it has been asked to."""
    start: Callable[[DataPlane], None] = lambda data_plane: None
    """Starts the collectives that other members may have started early, and so are waiting for."""


_JOIN = Call("", lambda data_plane: None, Request(boundary=True, joining=True), may_drain=True)


class Session:
    """One process's stay in a job. It joins the protocol to the store and to the data plane."""

    def __init__(
        self,
        url: str,
        rules: Rules,
        initial: int,
        timeouts: Timeouts,
        state: JobState,
        replica: Replica | None,
    ) -> None:
        store = StoreClient(url, timeouts.heartbeat_timeout / 3)
        with explaining_system_errors():
            process = this_process()
        peer_info = process.new_peer_info()
        info = new_member_info(new_name(), peer_info, replica)
        fingerprint = fingerprints.join([*state.facts(), *(replica.facts if replica else ())])
        self.member = Member(info, fingerprint, rules, initial, timeouts)
        self._joins_only = settings.flag("HETCCL_JOIN_ONLY")
        self.member.is_spare = self._joins_only
        self.process = process
        self.communicator_cache = CommunicatorCache(process.device)
        self.retries = 0
        self.draining = False
        self._state, self._replica, self._pid = state, replica, os.getpid()
        self._data_plane: DataPlane | None = None
        self._vendor_errors = 0
        membership = MembershipStore(store, process.settings.token)
        self._heartbeat_thread = HeartbeatThread(
            self.member, membership, process, peer_info, self._interrupt_stale_work
        )
        exits.register(self._close_at_exit)

    @property
    def is_out_of_step(self) -> bool:
        """Whether it has been told that it was left out, and has not rejoined."""
        member = self.member
        with self._heartbeat_thread.changed:
            return not (member.is_in or member.dropped or member.error)

    def join(self) -> None:
        """Returns once this rank is a member, and has the state."""
        try:
            self.run(_JOIN)
        except PeerLostError as error:
            if self._joins_only and self.member.info.id < 0:  # It is no failure of this rank's.
                _log.warning("%s", error)
                raise SystemExit(os.EX_TEMPFAIL) from None
            raise

    def begin_early_work(self) -> DataPlane | None:
        """The data plane on which the next call will run, if its data may start to move now.

        Such work is only a head start. If the view changes, the call does it all again.
        """
        with self._heartbeat_thread.changed:
            return self._data_plane if self.member.begin_early_work() else None

    def run(self, call: Call) -> tuple[Any, View]:
        """Run the call until its result stands, and return that with the view in which it ran."""
        if os.getpid() != self._pid:
            raise UsageError("the group belongs to the process that this one was forked from")
        with self._heartbeat_thread.changed:
            if self.member.calling and not self.member.error:
                raise UsageError("the group is in a call already; use it from one thread at a time")
            self.member.call(time.monotonic(), call.request)
        try:
            outcome: tuple[Any, View] = self._do_tasks(call)
        except LeftOutError:
            raise
        except BaseException as error:
            self.close(error)
            raise
        return outcome

    def close(self, cause: BaseException | None = None) -> None:
        """Leave the job. With an exception as the cause, the others count that as a loss."""
        if os.getpid() != self._pid:
            return
        exits.unregister(self._close_at_exit)
        self._end(cause)
        self._heartbeat_thread.finish()  # First, so that the others learn that this is no death.
        data_plane, self._data_plane = self._data_plane, None
        if data_plane:
            data_plane.close()
        self.communicator_cache.close()

    def interrupt(self, cause: BaseException) -> None:
        """Makes another thread's call raise soon, which closes the session."""
        self._end(cause)
        self._heartbeat_thread.finish()
        if data_plane := self._data_plane:
            data_plane.interrupt()

    def _end(self, cause: BaseException | None) -> None:
        with self._heartbeat_thread.changed:
            if isinstance(cause, Exception):
                self.member.end(HetcclError(f"the group was closed by {cause!r}"))
            self.member.end(UsageError("the group is closed; create a new one"))
            self._heartbeat_thread.changed.notify_all()

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))

    def _do_tasks(self, call: Call) -> Any:
        outcome = None
        has_run = False
        self._vendor_errors = 0
        while True:
            task, view = self._next_task(call.may_drain and not has_run)
            if task is Task.RETURN:
                return outcome
            assert view is not None
            data_plane = self._replace_data_plane(view) if task is Task.OPEN else self._data_plane
            ready = ""
            if data_plane is None:  # Another thread has closed the group.
                continue
            try:
                if task is Task.OPEN:
                    ready = data_plane.open()
                elif task is Task.CONNECT:
                    self._connect(data_plane)
                elif task is Task.RUN:
                    if has_run:
                        self.retries += 1
                    has_run = True
                    outcome = None  # So that there are never two copies.
                    outcome = call.body(data_plane), view
                elif task is Task.GATE:
                    if self.member.allows_early_work:
                        call.start(data_plane)
                    data_plane.vote(call.signature)
                else:
                    data_plane.vote(task.name.lower())
            except HetcclError as error:
                self._report(data_plane, error)
            else:
                with self._heartbeat_thread.changed:
                    self.member.finished(time.monotonic(), ready)

    def _next_task(self, may_drain: bool) -> tuple[Task, View | None]:
        member, heartbeat_thread = self.member, self._heartbeat_thread
        with heartbeat_thread.changed:
            while True:
                task = member.next_task(time.monotonic())
                # Once it has voted at the gate, the others count on it.
                may_leave = may_drain and task not in (Task.RUN, Task.RAISE)
                is_stuck = task is Task.WAIT and member.view is not None and member.view.is_short
                if self.draining and (may_leave or is_stuck):
                    raise Drained(0)
                self._interrupt_stale_work()
                heartbeat_thread.publish_soon()
                if task is not Task.WAIT:
                    break
                heartbeat_thread.changed.wait(member.timeouts.heartbeat_interval)
            if task is Task.LEFT_OUT:
                why, member.dropped = member.dropped, ""
                raise LeftOutError(f"{why}, and the others went on; its next call rejoins")
            if task is Task.RAISE:
                assert member.error is not None
                if isinstance(member.error, DeadlineError) and heartbeat_thread.problem:
                    raise DeadlineError(f"{member.error} ({heartbeat_thread.problem})")
                raise member.error
            return task, member.view

    def _replace_data_plane(self, view: View) -> DataPlane:
        self.communicator_cache.detach_from_view()
        if self._data_plane:
            self._data_plane.close()
        me = view.find(self.member.info.name)
        assert me is not None
        # The member gives up on a late peer first. The groups' timeout is for a stuck collective.
        timeout, patience = self.member.timeouts.timeout, self.member.timeouts.heartbeat_timeout
        options = GroupOptions(timeout + patience, view.epoch, reuses_vendor_comms=True)
        self._data_plane = DataPlane(
            self.process, view, me, self._replica, options, patience, self.communicator_cache
        )
        return self._data_plane

    def _connect(self, data_plane: DataPlane) -> None:
        with self._heartbeat_thread.changed:
            heartbeats = self.member.detector.of_members(data_plane.view)
        offers = {
            name: heartbeat.ready
            for name, heartbeat in heartbeats.items()
            if heartbeat.ready is not None
        }
        if len(offers) < len(data_plane.view.members):
            raise HetcclError("a member has gone on to another view")
        data_plane.connect(offers)
        transfer_state(data_plane.control, data_plane.view, self._state)
        if not data_plane.view.done:
            log_first_state(data_plane.view)

    def _report(self, data_plane: DataPlane, error: HetcclError) -> None:
        """Tell the member that its task failed, or raise an error that no other view would cure."""
        _log.info("epoch %d ends: %s", data_plane.view.epoch, error)
        failure = data_plane.failure()
        if data_plane.has_own_vendor_failure():
            self._vendor_errors += 1
        is_mismatch = isinstance(error, MismatchError)
        if isinstance(error, UsageError) or (is_mismatch and not failure):
            raise error
        if self._vendor_errors > 1:  # One may only be the echo of a death.
            raise error
        with self._heartbeat_thread.changed:
            if is_mismatch:
                ids = [info.id for info in data_plane.view.members]
                self.member.disagreed(MismatchError(f"{error} (the ranks are members {ids})"))
            else:
                self.member.failed(data_plane.suspects())

    def _interrupt_stale_work(self) -> None:
        data_plane = self._data_plane
        if data_plane and not self.member.runs(data_plane.view.key):
            data_plane.interrupt()
