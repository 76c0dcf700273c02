"""The thread that connects a `Member` to the store, whatever its caller is doing."""

import contextlib
import functools
import json
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from hetccl.core.process import ProcessContext
from hetccl.elastic.data_plane import offer_memory, peer_infos_of
from hetccl.elastic.protocol.member import Member
from hetccl.elastic.protocol.records import Heartbeat, Status, View
from hetccl.elastic.store.membership_store import MembershipStore
from hetccl.engine.errors import HetcclError, MismatchError
from hetccl.islands.peer_info import PeerInfo, publish

_log = logging.getLogger("hetccl")
_LOST_RECORDS = "it has lost its records, and the members have yet to put them back"


class HeartbeatThread:
    """Publishes heartbeats, passes the store's news to the member, and proposes its views."""

    def __init__(
        self,
        member: Member,
        membership: MembershipStore,
        process: ProcessContext,
        peer_info: PeerInfo,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called, under the lock, whenever this thread may have changed the
        member."""
        self.changed = threading.Condition()
        """Guards the member."""
        self.problem = ""
        """What is wrong with the store."""
        self._member, self._membership = member, membership
        self._process, self._peer_info = process, peer_info
        self._on_change = on_change
        self._offers: deque[contextlib.ExitStack] = deque()
        self._dials: dict[str, Future[None]] = {}
        self._calls: dict[str, Future[None]] = {}
        self._published: Heartbeat | None = None
        self._may_publish = False  # Not before it has looked: one that is refused leaves no trace.
        self._last_news_at = time.monotonic()
        self._woken = threading.Event()
        self._renew_peer_info()
        self._thread = threading.Thread(target=self._run, name="hetccl-elastic", daemon=True)
        self._thread.start()

    def publish_soon(self) -> None:
        """Wake the thread if the member has news. Call it under the lock."""
        if self._published is None or self._published.news != self._member.heartbeat(0).news:
            self._woken.set()

    def finish(self) -> None:
        """Wait a little for the others to be told that the member has ended."""
        self._woken.set()
        self._thread.join(self._member.timeouts.heartbeat_timeout)

    def _run(self) -> None:
        member = self._member
        try:
            while not member.error:
                self._woken.clear()
                self._exchange()
                poll = member.timeouts.poll(len(member.view.members) if member.view else 1)
                # Others answer news soon, or not for a while.
                calm = (time.monotonic() - self._last_news_at) / 4
                self._woken.wait(min(poll, max(calm, poll / 16)))
            if self._published:
                with contextlib.suppress(OSError, MismatchError):
                    self._membership.read(member.heartbeat(time.time()))
        except Exception as error:
            with self.changed:
                member.end(HetcclError(f"the membership thread failed: {error!r}"))
                self._notify()
            raise
        finally:
            self._membership.close()
            for offer in self._offers:
                offer.close()

    def _exchange(self) -> None:
        member = self._member
        try:
            view, heartbeats = self._membership.read(self._heartbeat_if_due())
            self._may_publish = True
            with self.changed:
                before = member.view
                proposal = member.observe(view, heartbeats, time.monotonic())
                if member.view and member.view is not before:
                    self._enter(member.view)
                is_lost = member.is_ahead_of(view)
                self._notify()
                gone = self._stale_names(proposal) if proposal and not is_lost else []
            self._set_problem(_LOST_RECORDS if is_lost else "")
            if is_lost:
                self._make_heartbeat_due()
            if proposal:
                self._membership.propose(proposal, gone)
                self._woken.set()
        except (OSError, MismatchError) as error:
            self._make_heartbeat_due()  # It may not have arrived.
            self._set_problem(str(error))
            with self.changed:
                member.missed_store(time.monotonic())
                if isinstance(error, MismatchError) and member.info.id < 0:
                    member.end(error)
        with self.changed:
            self._probe()
            self._notify()

    def _set_problem(self, problem: str) -> None:
        """Logs the start and the end of an outage, once this process is a member."""
        had_problem, self.problem = bool(self.problem), problem
        if self._member.info.id < 0 or had_problem == bool(problem):
            return
        if problem:
            _log.warning(
                "the job's store is down (%s); collectives go on, but no member can be dropped or "
                "admitted until it is back",
                problem,
            )
        else:
            _log.warning("the job's store is back")

    def _make_heartbeat_due(self) -> None:
        if self._published:
            self._published = self._published._replace(timestamp=0.0)

    def _heartbeat_if_due(self) -> Heartbeat | None:
        if not self._may_publish:
            return None
        with self.changed:
            heartbeat, last = self._member.heartbeat(time.time()), self._published
        # An applicant must show quickly that it is alive.
        pause = (
            0 if heartbeat.status is Status.APPLYING else self._member.timeouts.heartbeat_interval
        )
        if last is None or last.news != heartbeat.news:
            self._last_news_at = time.monotonic()
        elif 0 <= heartbeat.timestamp - last.timestamp < pause:
            return None
        self._published = heartbeat
        return heartbeat

    def _stale_names(self, view: View) -> list[str]:
        """The processes whose records can be deleted, once that view stands."""
        detector = self._member.detector
        return [
            name
            for name, heartbeat in detector.heartbeats.items()
            if not view.find(name) and detector.is_gone(name)
            if not (heartbeat.mismatch and view.epoch)  # The members have yet to read that.
        ]

    def _enter(self, view: View) -> None:
        _log.info("epoch %d: %s", view.epoch, view.history[-1].describe())
        self._dials.clear()
        self._renew_peer_info()

    def _renew_peer_info(self) -> None:
        """Make one for the next view. The last may be this view's, so its memory stays on offer."""
        peer_info = self._peer_info._replace(nonce=secrets.randbits(63))
        self._offers.append(offer_memory(self._process, peer_info))
        if len(self._offers) > 2:
            self._offers.popleft().close()
        self._member.info = self._member.info._replace(peer_info=json.dumps(publish(peer_info)))

    def _probe(self) -> None:
        member = self._member
        for name in member.probes():
            info = member.view.find(name) if member.view else None
            if info and info.peer_info and name not in self._dials:
                address = peer_infos_of([info])[0].address
                links = self._process.connections.links
                if not member.is_in and links.is_interrupted(address.process_id):
                    continue  # The members would have to wait for that link, were this admitted.
                dial = self._process.connections.dial(address, member.timeouts.heartbeat_timeout)
                self._dials[name] = dial
                dial.add_done_callback(functools.partial(self._probed, name))
        self._call_applicants()

    def _call_applicants(self) -> None:
        """Dial those that cannot dial this member. They have no link by which to ask for that."""
        member = self._member
        heartbeats = member.detector.heartbeats
        self._calls = {name: call for name, call in self._calls.items() if not call.done()}
        for name, heartbeat in heartbeats.items():
            is_stuck = member.info.name in heartbeat.unreachable and member.detector.is_alive(name)
            if is_stuck and heartbeat.status is Status.APPLYING and name not in self._calls:
                with contextlib.suppress(MismatchError):  # It has another release.
                    address = peer_infos_of([heartbeat.info])[0].address
                    seconds = member.timeouts.heartbeat_timeout
                    self._calls[name] = self._process.connections.dial(address, seconds)

    def _probed(self, name: str, dial: Future[None]) -> None:
        with self.changed:
            if self._dials.get(name) is dial:
                del self._dials[name]
                self._member.probed(name, dial.exception() is None)
                self.publish_soon()
                self._notify()

    def _notify(self) -> None:
        self._on_change()
        self.changed.notify_all()
