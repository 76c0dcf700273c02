"""This process's device: the streams, events and buffers that all its groups share.

All of them are made here, ahead of any collective. The caller's thread enqueues all device work.
A watchdog thread only aborts the vendor's communicators of a group that has failed.
"""

import ctypes
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol

from hetccl import settings
from hetccl.engine import pool
from hetccl.engine._native import Operation
from hetccl.engine.errors import DeadlineError, HetcclError, UsageError, VendorError
from hetccl.vendors.base import Runtime, Vendor, VendorComm

_log = logging.getLogger("hetccl")
_IN_FLIGHT = 256  # Operations on one stream, each with an event.
_RELEASE_SECONDS = 3.0
_WATCH_SECONDS = 0.05
_FLAG_BYTES = 64  # A cache line each.

Lease = tuple[int, int, int, int, int]
"""The device's flag, the host's flag, the staging buffers, the base and the span."""


class Owner(Protocol):
    timeout: float

    def tend(self) -> None:
        """Look for errors of the vendor's library, and abort it if the group has failed."""

    def give_up(self, error: BaseException) -> None:
        """Fail the group, without raising."""


class Ticket(NamedTuple):
    """An operation on a stream. It keeps the arrays alive until the device is done with them."""

    lane: "Lane"
    end: int
    event: int
    owner: Owner
    route: Hashable
    arrays: object

    @property
    def done(self) -> bool:
        return self.lane.reached.value >= self.end


class Lane:
    """A stream, with its flags and its staging buffers."""

    def __init__(self, runtime: Runtime, flags: int, staging: int) -> None:
        self.stream, self.staging = runtime.create_stream(), staging
        self.device_flag, self.host_flag = flags, flags + _FLAG_BYTES
        ctypes.memset(flags, 0, 2 * _FLAG_BYTES)
        self.reached = ctypes.c_uint64.from_address(self.device_flag)
        self.base = 0
        self.events = deque(runtime.create_event() for _ in range(_IN_FLIGHT))
        self._tickets: deque[Ticket] = deque()
        self._lock = threading.Lock()

    def add(self, ticket: Ticket) -> None:
        with self._lock:
            self._tickets.append(ticket)
        self.base = ticket.end
        self.events.rotate(-1)

    def in_flight(self) -> deque[Ticket]:
        """Lets go of the arrays of finished operations."""
        with self._lock:
            while self._tickets and self._tickets[0].done:
                self._tickets.popleft()
            return self._tickets.copy()


class Device:
    def __init__(self, vendor: Vendor, emulated: bool) -> None:
        self.vendor, self.emulated = vendor, emulated
        self.runtime, self.library, self.elementwise, self._discard = vendor.load(emulated)
        self.index = 0 if emulated else self._choose_index()
        self.runtime.use_device(self.index)
        self.scratch = self.runtime.allocate(pool.DEVICE_SCRATCH)
        transfers = 2 * pool.TRANSFER_LANES
        flags = self.runtime.allocate_pinned((1 + transfers) * 2 * _FLAG_BYTES)
        staging = self.runtime.allocate_pinned(pool.STAGING + transfers * pool.TRANSFER_STAGING)
        # One stream for the collectives of all groups gives the device one launch order.
        self.collectives = Lane(self.runtime, flags, staging)
        self._transfers = [
            Lane(
                self.runtime,
                flags + (1 + index) * 2 * _FLAG_BYTES,
                staging + pool.STAGING + index * pool.TRANSFER_STAGING,
            )
            for index in range(transfers)
        ]
        self._ready = self.runtime.create_event()
        self._enqueuing = threading.RLock()
        self._owners: set[Owner] = set()
        self._has_work = threading.Event()
        threading.Thread(target=self._watch, name="hetccl-watchdog", daemon=True).start()

    def _choose_index(self) -> int:
        """The device that torch already uses, or else this rank's turn among the host's."""
        if not (count := self.vendor.device_count()):
            raise VendorError(
                f"no {self.vendor.name} device is visible; set HETCCL_VENDOR=cpu to do without, "
                "or HETCCL_EMULATE=1 to emulate one"
            )
        module = getattr(sys.modules.get("torch"), self.vendor.device_type, None)
        if module is not None and module.is_initialized() and module.current_device():
            return int(module.current_device())
        return (settings.integer("LOCAL_RANK", "SLURM_LOCALID") or 0) % count

    def transfer_lane(self, sending: bool, route: Hashable) -> Lane:
        """Transfers that may finish in any order get lanes of their own, while there are any."""
        lanes = {lane: lane.in_flight() for lane in self._transfers[sending::2]}
        same = (lane for lane, tickets in lanes.items() if any(t.route == route for t in tickets))
        return next(same, None) or min(lanes, key=lambda lane: len(lanes[lane]))

    def launch(
        self,
        owner: Owner,
        lane: Lane,
        span: int,
        submit: Callable[[Lease], Operation],
        enqueue: Callable[[int], None],
        after: Iterable[int],
        route: Hashable,
        arrays: object,
    ) -> tuple[Operation, Ticket]:
        """Start an operation behind the work that is now on the streams in `after`."""
        runtime = self.runtime
        with self._enqueuing:
            runtime.use_device(self.index)
            self._make_room(lane, owner)
            for stream in after:
                if runtime.is_capturing(stream):
                    raise UsageError(
                        "hetccl's collectives cannot be captured in a graph, since the host takes "
                        "part in them; call them outside the capture"
                    )
                runtime.record(self._ready, stream)
                runtime.wait_event(self._ready, lane.stream)
            base = lane.base
            ticket = Ticket(lane, base + span, lane.events[0], owner, route, arrays)
            # The engine goes first: an enqueue can block until the transfers have made progress.
            operation = submit((lane.device_flag, lane.host_flag, lane.staging, base, span))
            try:
                lane.add(ticket)
                self._owners.add(owner)
                self._has_work.set()
                enqueue(base)
            except BaseException as error:
                owner.give_up(error)
                if not isinstance(error, Exception):
                    raise
            finally:
                runtime.write_flag(lane.device_flag, ticket.end, lane.stream)
                runtime.record(ticket.event, lane.stream)
        return operation, ticket

    def release(self, owner: Owner, comms: Iterable[VendorComm]) -> None:
        """End a group's work on the device, and free its communicators.

        NCCL's abort waits for the whole device, where another communicator's kernel may spin until
        that one is aborted. So all start at once, and one that takes long is left to finish.
        """

        def attempt(action: Callable[[], None]) -> None:
            try:
                self.runtime.use_device(self.index)
                action()
            except VendorError as error:
                _log.warning("could not stop the vendor's library: %s", error)

        attempt(lambda: self._drop_work(owner))
        threads = [threading.Thread(target=attempt, args=(c.close,), daemon=True) for c in comms]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _RELEASE_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _drop_work(self, owner: Owner) -> None:
        """Where a library has no abort, drop the stream's work. Others with work there fail."""
        lane = self.collectives
        if self._discard is None or all(t.owner is not owner for t in lane.in_flight()):
            return
        for _ in range(int(owner.timeout / _WATCH_SECONDS) + 1):
            # A caller that is blocked on the full stream holds the lock until the work is dropped.
            locked = self._enqueuing.acquire(timeout=_WATCH_SECONDS)
            try:
                for other in {ticket.owner for ticket in lane.in_flight()} - {owner}:
                    other.give_up(HetcclError("another group's failure stopped the stream"))
                self._discard(lane.stream)
                if locked:
                    return self.runtime.write_flag(lane.device_flag, lane.base, lane.stream)
            finally:
                if locked:
                    self._enqueuing.release()

    def _make_room(self, lane: Lane, owner: Owner) -> None:
        tickets = lane.in_flight()
        if len(tickets) >= len(lane.events) and not drain(tickets[0], owner.timeout):
            owner.give_up(error := DeadlineError("the device's stream is stuck"))
            raise error

    def _watch(self) -> None:
        self.runtime.use_device(self.index)
        while self._has_work.wait():
            time.sleep(_WATCH_SECONDS)
            self._has_work.clear()
            owners, self._owners = self._owners, set()
            lanes = (self.collectives, *self._transfers)
            if busy := {ticket.owner for lane in lanes for ticket in lane.in_flight()}:
                self._owners |= busy
                self._has_work.set()
            for owner in owners | busy:
                owner.tend()


def drain(ticket: Ticket, seconds: float) -> bool:
    """Wait until the device is done with an operation, even a failed one."""
    deadline = time.monotonic() + seconds
    while not ticket.done and time.monotonic() < deadline:
        time.sleep(1e-3)
    return ticket.done
