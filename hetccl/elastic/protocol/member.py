"""One process's part in the protocol, as a pure state machine: no socket, thread or clock.

The caller's side makes a `call`, and then does the `next_task` until one ends the call. The
heartbeat thread's side publishes `heartbeat`, passes what the store holds to `observe`, and dials
the `probes`.

A collective is a gate, a run and a commit. The gate and the commit are votes of all members. On any
trouble a member stops, and the next view brings the outcome of the collective that was under way.
"""

from collections.abc import Iterable, Mapping

from hetccl.elastic.protocol import fingerprints, restoration, view_change
from hetccl.elastic.protocol.failure_detector import FailureDetector
from hetccl.elastic.protocol.records import Heartbeat, MemberInfo, Rules, Status, Timeouts, View
from hetccl.elastic.protocol.tasks import Request, Task, explain_wait
from hetccl.engine.errors import (
    DeadlineError,
    HetcclError,
    MismatchError,
    PeerLostError,
    UsageError,
)

_FORMING = (Task.OPEN, Task.CONNECT)
_AFTER = {
    Task.OPEN: Task.CONNECT,
    Task.CONNECT: Task.SETTLE,
    Task.SETTLE: Task.GATE,
    Task.GATE: Task.RUN,
    Task.RUN: Task.COMMIT,
}


class Member:
    """Decides what this process does next, from its calls and from what the store holds."""

    def __init__(
        self, info: MemberInfo, fingerprint: str, rules: Rules, initial: int, timeouts: Timeouts
    ) -> None:
        """`initial` is the number of members that it takes to found the job."""
        self.info, self.timeouts = info, timeouts
        self.detector = FailureDetector(timeouts.heartbeat_timeout)
        self.view: View | None = None
        self.is_in = False
        """Whether the view lists it."""
        self.stopped = False
        """Whether it has promised to vote no more in the view."""
        self.calling = False
        self.done = 0
        """The number of the job's collectives that stand."""
        self.held = False
        """Whether it has a result that awaits its outcome."""
        self.error: HetcclError | None = None
        self.dropped = ""
        """Why it was left out, until the caller has been told."""
        self._fingerprint, self._rules, self._initial = fingerprint, rules, initial
        self._request = Request(boundary=True)
        self._decided = False
        """Whether the current call's result stands, and has yet to be returned."""
        self.is_spare = False
        """Whether it ends with the job that it finds, rather than founding the next."""
        self._mismatch = ""
        self._restoring: FailureDetector | None = None
        """Set while the store lacks the view, to what has been heard in it meanwhile."""
        self._may_found_at = 0.0
        self._task_view: View | None = None
        self._done_before_step = 0
        self._begin_wait(0.0)
        self._begin_view(0.0)

    def _begin_wait(self, now: float) -> None:
        self._blocked_since: float | None = None
        self._extend_until = now + 2 * self.timeouts.timeout

    def _begin_view(self, now: float) -> None:
        self.stopped = self._overdue = self._has_early_work = False
        self._stage, self._since = Task.OPEN, now
        self._ready: str | None = None
        self._reported_at: float | None = None
        self._suspects: tuple[str, ...] = ()
        self._reached: dict[str, bool] = {}

    # The caller's side.

    @property
    def allows_early_work(self) -> bool:
        """Whether some member may have started the next call's collectives before its gate.

        All members answer alike. A device may run its work in one queue, and then cannot reach the
        gate until the others have started them too. So it could never be the first to call, which
        is what tells a straggler.
        """
        view = self.view
        if view is None or view.is_short or self.done == view.done:
            return False
        return not (view.rules.straggler and any(info.island for info in view.members))

    def begin_early_work(self) -> bool:
        """Whether this member may start them now."""
        view = self.view
        if view is None or self.error or not self.runs(view.key) or not self.allows_early_work:
            return False
        self._has_early_work = not (self._spares_early_work and self._sees_applicants(view))
        return self._has_early_work

    @property
    def _spares_early_work(self) -> bool:
        """Whether it keeps joins and early work apart, so that no communicator is aborted.

        A shard cannot. Its replica must start alike, and its shards hear of applicants apart.
        """
        return self.info.shards == 1

    def call(self, now: float, request: Request) -> None:
        self.calling = True
        self._request = request
        self._since = now
        self._begin_wait(now)

    def next_task(self, now: float) -> Task:
        task = self._choose(now)
        if task in (Task.WAIT, Task.OPEN) and self._is_out_of_time(now):
            why = explain_wait(
                self.view, self.info, self._initial, self.detector, self.timeouts, now
            )
            self.end(DeadlineError(why))
            task = Task.RAISE
        if task in (Task.RETURN, Task.LEFT_OUT, Task.RAISE):
            self.calling = self._decided = False
        elif self._request.boundary:
            self._done_before_step = self.done
        self._task_view = self.view
        return task

    def finished(self, now: float, ready: str = "") -> None:
        """The task went well. That counts for nothing once this member has stopped."""
        if not self.runs(self._task_view and self._task_view.key):
            return
        if self._stage is Task.COMMIT:
            self._commit()
            return
        if self._stage is Task.OPEN:
            self._ready = ready
        elif self._stage is Task.CONNECT:
            self.info = self.info._replace(needs_state=False)
        elif self._stage is Task.RUN:
            self.held = True
        self._stage, self._since = _AFTER[self._stage], now

    def failed(self, suspects: Iterable[str] = ()) -> None:
        if self._task_view is self.view and self.is_in:
            self._suspects = tuple(suspects)
            self._stop()

    def disagreed(self, error: MismatchError) -> None:
        """The members called different collectives. Any that joined for this step go alone."""
        new = self._task_view.newcomers(self._done_before_step) if self._task_view else set()
        if not new:
            self._end_with_mismatch(str(error))
        elif self.info.id in new:
            self.end(error)
        else:
            self.failed()

    def end(self, error: HetcclError) -> None:
        """Leave for good. Any error but the `UsageError` of a closed group makes it a loss."""
        self.error = self.error or error

    def runs(self, key: tuple[str, int] | None) -> bool:
        """Whether work in that view is still of use."""
        return bool(self.view and self.view.key == key and self.is_in and not self.stopped)

    def _end_with_mismatch(self, text: str) -> None:
        """A member may miss the vote that failed. It then learns of it from the heartbeats."""
        self._mismatch = text
        self.end(MismatchError(text))

    def _choose(self, now: float) -> Task:
        view = self.view
        if self._decided:
            return Task.RETURN
        if self.error:
            return Task.RAISE
        if self.dropped and not self._request.joining:
            return Task.LEFT_OUT
        self.dropped = ""
        if view is None or not self.is_in or self.stopped:
            return Task.WAIT
        if self._request.joining:
            all_have_state = not any(info.needs_state for info in view.members)
            if self._stage is Task.GATE or all_have_state:
                return Task.RETURN
        if self._stage is Task.CONNECT and not self._all_ready(view):
            return Task.WAIT
        if self._stage is Task.GATE:
            # Nobody passes the gate without this vote, so stopping here wastes nobody's work.
            is_current = now - self.detector.at < self.timeouts.heartbeat_timeout / 2
            is_busy = self._has_early_work and self._spares_early_work
            may_admit = self._request.boundary and is_current and not is_busy
            if may_admit and self._sees_applicants(view):
                self._stop()
            if self.stopped or view.is_short:
                return Task.WAIT
        return self._stage

    def _sees_applicants(self, view: View) -> bool:
        return bool(view_change.admissible(view, self.detector, len(view.members), self.done))

    def _all_ready(self, view: View) -> bool:
        heartbeats = self.detector.of_members(view).values()
        return sum(heartbeat.ready is not None for heartbeat in heartbeats) == len(view.members)

    def _commit(self) -> None:
        self.done += 1
        self.held = self._has_early_work = False
        self._decided = True
        self._stage = Task.GATE

    def _stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self._reached = {name: False for name, ok in self._reached.items() if not ok}

    def _is_out_of_time(self, now: float) -> bool:
        if self._blocked_since is None:
            self._blocked_since = now
        return now > self._blocked_since + self.timeouts.timeout

    # The heartbeat thread's side.

    def heartbeat(self, timestamp: float) -> Heartbeat:
        waits = self.calling and not self._decided
        status = Status.APPLYING if waits and not self.dropped else Status.OUT
        if self.error:
            status = Status.LEFT if isinstance(self.error, UsageError) else Status.FAILED
        elif self.is_in:
            status = Status.IN
        others = self._others() if self.stopped or not self.is_in else ()
        return Heartbeat(
            info=self.info,
            fingerprint=self._fingerprint,
            status=status,
            view=self.view and self.view.key,
            results=self.done + 1 if self.held else self.done,
            ready=self._ready,
            stopped=self.stopped,
            calling=self.calling,
            boundary=waits and self._request.boundary and not self.held,
            overdue=self._overdue,
            suspects=self._suspects,
            unreachable=tuple(name for name in others if not self._reached.get(name, True)),
            surveyed=all(name in self._reached for name in others),
            timestamp=timestamp,
            mismatch=self._mismatch,
        )

    def observe(
        self, view: View | None, heartbeats: Mapping[str, Heartbeat], now: float
    ) -> View | None:
        """Takes one atomic read of the store. Returns a view to swap in for that one, if any."""
        if view and self.view and self.info.id >= 0 and restoration.have_diverged(view, self.view):
            self.end(
                PeerLostError("the store was restarted, and the job went on without this rank")
            )
        if self.error:
            return None
        if self.is_ahead_of(view):
            return self._view_to_restore(heartbeats, now)
        self._restoring = None
        latest = view or self.view
        expected = [info.name for info in latest.members] if latest else []
        self.detector.update(heartbeats, expected, now)
        if view and view != self.view:
            self._adopt(view, now)
        if self.error:
            return None
        if view is None or not self.is_in:
            return self._observe_from_outside(view, now)
        if not self.stopped:
            self._stop_if_needed(view, now)
        if self.info.name not in self.detector.reports(view):
            return None
        if self._reported_at is None:
            self._reported_at = now
        waited = now - max(self._reported_at, self.detector.watching_since)
        grace = 3 * self.timeouts.poll(len(view.members))
        return view_change.next_view(view, self.detector, waited, grace)

    def is_ahead_of(self, stored: View | None) -> bool:
        """Whether the store was emptied or set back. It is as good as none until it is restored."""
        if self.view is None or self.info.id < 0:
            return False
        return restoration.is_behind(stored, self.view)

    def missed_store(self, now: float) -> None:
        """A store that comes back empty may have a job, whose members must get to speak first."""
        self._may_found_at = now + 2 * self.timeouts.heartbeat_interval

    def _view_to_restore(self, heartbeats: Mapping[str, Heartbeat], now: float) -> View | None:
        assert self.view is not None
        self._restoring = self._restoring or FailureDetector(self.timeouts.heartbeat_timeout)
        self._restoring.update(heartbeats, [info.name for info in self.view.members], now)
        return self.view if restoration.may_restore(self.view, self._restoring) else None

    def probes(self) -> list[str]:
        """Whom to dial. That does nothing while there is a link, and fails if the peer is gone."""
        if self.view is None or self.error:
            return []
        others, reports = self._others(), self.detector.reports(self.view)
        if not self.is_in:
            return others if self.calling else []
        if not self.stopped:  # During the commit, a peer may have returned and exited.
            return others[:1] if self.calling and not self.held else []
        if view_change.is_disputed(reports):
            return others
        unheard = next((i for i, name in enumerate(others) if name in reports), len(others))
        return [*others[:unheard], *self._suspects]

    def probed(self, name: str, reached: bool) -> None:
        self._reached[name] = reached
        if not reached and self.is_in and self.calling and not (self.held or self._decided):
            self._stop()

    def _others(self) -> list[str]:
        """The other members that are not known to be gone, from the one after this.

        For a newcomer, one member of each host stands for all, since links are costly to open.
        """
        members = self.view.members if self.view else ()
        ring = sorted(members, key=lambda info: info.id < self.info.id)
        ring = [i for i in ring if i.name != self.info.name and not self.detector.is_gone(i.name)]
        if self.info.id < 0:
            ring = list({info.network or info.name: info for info in ring}.values())
        return [info.name for info in ring]

    def _stop_if_needed(self, view: View, now: float) -> None:
        """Stop if another member has, or if one is missed or overdue."""
        if self.detector.reports(view):
            self._stop()
            return
        if not self.calling or self._decided:
            # Early work that waits for a lost member may keep the caller from making its call.
            if self._has_early_work and any(self.detector.is_gone(i.name) for i in view.members):
                self._stop()
            return
        has_waited_long = now > self._since + self.timeouts.heartbeat_timeout
        if not view.is_short and has_waited_long and now < self._extend_until:
            self._blocked_since = (
                None  # Waiting out a hung member leaves a whole timeout to drop it.
            )
        is_missed = self.detector.is_silent if self.held else self.detector.is_gone
        is_gathering = self._stage is Task.GATE or (
            self._stage in _FORMING and not self._all_ready(view)
        )
        limit = self.timeouts.timeout
        if view.rules.straggler and not self._request.early:
            limit = view.rules.straggler
        self._overdue = is_gathering and not view.is_short and now > self._since + limit
        if self._overdue or any(is_missed(info.name) for info in view.members):
            self._stop()

    def _observe_from_outside(self, view: View | None, now: float) -> View | None:
        """For a process that is no member: it waits to be admitted, gives up, or founds a job."""
        self._overdue = self.calling and now > self._since + self.timeouts.heartbeat_timeout
        if view and self.info.id >= 0:
            if self.detector.is_over(view):
                self.end(PeerLostError("this rank was left out, and the job has ended since"))
            elif len(self.detector.shards_of(self.info)) < self.info.shards:
                self.end(PeerLostError("another shard of this replica is lost; start it afresh"))
            return None
        running = view and any(self.detector.is_alive(info.name) for info in view.members)
        if view and running and view.fingerprint != self._fingerprint:
            difference = fingerprints.difference(view.fingerprint, self._fingerprint)
            self.end(MismatchError(f"refused: the job has {difference}"))
        # A spare that outlives its job must not start that again from the beginning.
        if running and now > self._since + 2 * self.timeouts.heartbeat_timeout:
            self.is_spare = True
        if view and self.is_spare:
            if self.detector.is_over(view):
                self.end(PeerLostError("the job has ended before this rank was admitted"))
            return None
        # An empty store may have just been restarted. A job's members are heard within a few polls.
        heard_by = self.detector.watching_since + 3 * self.timeouts.poll(1)
        if view is None and now < max(heard_by, self._may_found_at):
            return None
        job = f"{self.info.name}@{now}"
        return view_change.first_view(
            job, self._fingerprint, self._rules, self._initial, view, self.detector
        )

    def _adopt(self, view: View, now: float) -> None:
        old, info = self.view, view.find(self.info.name)
        if old and self.info.id >= 0 and view.job != old.job:
            self.end(PeerLostError("the job was given up, and another has its store"))
            return
        if old and self.is_in:
            self._apply_outcome(old, view)
        if info:
            self.info = self.info._replace(id=info.id, needs_state=info.needs_state)
            self.done = view.done
            if not self.is_in or (old and len(view.members) < len(old.members)):
                self._begin_wait(now)
        self.view, self.is_in = view, info is not None
        self._begin_view(now if info else self._since)

    def _apply_outcome(self, old: View, view: View) -> None:
        """Keep or drop the result that it holds, as the change after `old` says.

        One that was dropped may have slept through more changes than the history holds.
        """
        change = next((c for c in view.history if c.epoch == old.epoch + 1), None)
        if self.held and change and change.done > self.done:
            self._commit()
        self.held = False
        events = change.events if change else ()
        heartbeats = (self.detector.heartbeats.get(info.name) for info in old.members)
        if mismatches := [each.mismatch for each in heartbeats if each and each.mismatch]:
            self._end_with_mismatch(mismatches[0])
        elif view.rules.raises and change and any(why.is_loss for _, why in events):
            self.end(PeerLostError(f"{change.describe()}, and on_loss is 'raise'"))
        elif not view.find(self.info.name):
            why = dict(events).get(self.info.id, "was dropped")
            self.dropped = f"member {self.info.id} {why} after {self.done} collectives"
