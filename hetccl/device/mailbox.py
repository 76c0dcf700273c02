"""Lets the two ends of a transfer on one host agree on its buffer, while neither waits.

A stream must be told where to copy when the copy is enqueued, and tags let the ends post in any
order. So the end that posts first lends a buffer on its device, and says so in a file that the
island's ranks on the host share. The other end finds that offer, and reaches the buffer by IPC.
"""

import fcntl
import os
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hetccl.device.streams import Launch
from hetccl.engine import pool
from hetccl.engine._native import Cause, Operation
from hetccl.engine.errors import UsageError
from hetccl.engine.status import GroupStatus

_OFFER = struct.Struct("<IQ64sQi?")
_COUNT_BYTES = 8
# The file is sparse. A channel has a byte for each loan that a receiver may return, and then the
# offers of each end. An unmatched transfer holds a buffer or the link's credit, so they fit.
_RETURNS_BYTES = pool.MAX_TRANSFERS
_OFFERS_BYTES = 4 * pool.MAX_TRANSFERS * _OFFER.size
_CHANNEL_BYTES = _RETURNS_BYTES + 2 * _OFFERS_BYTES
_SET, _CLEAR = b"\1", b"\0"
_DEATH_SECONDS = 10.0  # A dead process's device work is taken to have stopped after this long.


class Offer(NamedTuple):
    """What the end that posts first tells the other."""

    tag: int
    nbytes: int
    handle: bytes = b""
    """The IPC handle of the allocation that holds the buffer."""
    offset: int = 0
    loan: int = -1
    """The number of the buffer, or -1 if there was no room, and the data goes through the host."""
    is_acknowledged: bool = False
    """Whether the send lasts until the receiver has mapped the buffer."""

    @property
    def has_buffer(self) -> bool:
        return self.loan >= 0


class Mailbox:
    """One rank's side of the file, which lasts as long as the group or any of its loans."""

    def __init__(self, fd: int, members: Sequence[int], rank: int, status: GroupStatus) -> None:
        """Takes over `fd`. `members` are the ranks that share the file."""
        weakref.finalize(self, os.close, fd).atexit = False
        self.fd, self.status = fd, status
        self._index = {member: index for index, member in enumerate(members)}
        self._rank = rank
        self._channels: dict[tuple[int, int], Channel] = {}
        self._borrowed: deque[tuple[Launch, int | None]] = deque()
        self._missed_since: dict[int, float] = {}
        self._lock = threading.Lock()
        self._is_closed = self._has_left = False
        self.ended_badly = False
        # The kernel lifts this lock when the process ends.
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._index[rank])

    def confirm(self, peer: int) -> None:
        """Say that this rank's device can map the peer's memory."""
        os.pwrite(self.fd, _SET, self._confirmation(self._rank, peer))

    def open_channels(self) -> None:
        """Call this once every member has confirmed all that it will."""
        rank, size = self._rank, len(self._index)
        first = size + size * size
        for peer in self._index:
            ends = (rank, peer), (peer, rank)
            if all(self.is_set(self._confirmation(*each)) for each in ends):
                for sender, receiver in ends:
                    start = first + self._pair(sender, receiver) * _CHANNEL_BYTES
                    self._channels[sender, receiver] = Channel(self, start, peer, sender == rank)

    def channel(self, sender: int, receiver: int) -> "Channel | None":
        return self._channels.get((sender, receiver))

    def borrow(self, launch: Launch, returned_at: int | None) -> None:
        """Note a copy that is about to use a peer's buffer, and the byte to set after it."""
        with self._lock:
            if self._has_left:
                raise UsageError("the group is closed; wait for its receives before closing it")
            self._borrowed.append((launch, returned_at))

    def return_oldest(self) -> None:
        """Tell the peers of finished copies, up to the first that is still running."""
        with self._lock:
            while self._borrowed and self._borrowed[0][0].done:
                self._give_back(self._borrowed.popleft()[1])

    def return_all(self) -> None:
        """Tell the peers of all finished copies. After a closed group's last, this rank leaves."""
        with self._lock:
            for _ in range(len(self._borrowed)):
                launch, returned_at = self._borrowed.popleft()
                if launch.done:
                    self._give_back(returned_at)
                else:
                    self._borrowed.append((launch, returned_at))
            if self._is_closed and not self._borrowed and not self._has_left:
                self._has_left = True
                os.pwrite(self.fd, _SET, self._index[self._rank])

    def close(self, is_clean: bool) -> bool:
        """Returns whether this rank has left. Otherwise `return_all` must still be called."""
        self._is_closed, self.ended_badly = True, not is_clean
        self._channels = {}
        self.return_all()
        return self._has_left

    def has_left(self, peer: int, grace: float = _DEATH_SECONDS) -> bool:
        """Whether the peer will touch no buffer again: it has said so, or died `grace` ago."""
        if self.is_set(self._index[peer]):
            return True
        if peer not in self._missed_since and self.try_lock(self._index[peer], fcntl.LOCK_SH):
            self._missed_since[peer] = time.monotonic()
        return peer in self._missed_since and time.monotonic() >= self._missed_since[peer] + grace

    def is_set(self, offset: int) -> bool:
        return os.pread(self.fd, 1, offset) == _SET

    def try_lock(self, offset: int, kind: int) -> bool:
        try:
            fcntl.lockf(self.fd, kind | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _give_back(self, returned_at: int | None) -> None:
        if returned_at is not None:
            os.pwrite(self.fd, _SET, returned_at)

    def _pair(self, first: int, second: int) -> int:
        return self._index[first] * len(self._index) + self._index[second]

    def _confirmation(self, rank: int, peer: int) -> int:
        return len(self._index) + self._pair(rank, peer)


class Channel:
    """The transfers from one rank to another, as one of the two sees them.

    For each tag, the unmatched offers are all from one end, and are matched in order.
    """

    def __init__(self, mailbox: Mailbox, start: int, peer: int, sends: bool) -> None:
        self.mailbox, self.peer, self.sends = mailbox, peer, sends
        self.lock = threading.RLock()
        """Held from `peek` until the engine has the transfer, so that both keep one order."""
        self._start = start
        senders = start + _RETURNS_BYTES
        receivers = senders + _OFFERS_BYTES
        self._outbox, self._inbox = (senders, receivers) if sends else (receivers, senders)
        self._unmatched: dict[int, deque[Offer]] = {}

    def peek(self, tag: int) -> Offer | None:
        """The peer's next offer with this tag, if it has made one."""
        if tag not in self._unmatched and self._count(self._inbox):
            self._exchange(None)
        offers = self._unmatched.get(tag)
        return offers[0] if offers else None

    def post(self, offer: Offer) -> Offer | None:
        """Make an offer, unless the peer has been quicker. Then this returns the peer's."""
        if self.sends and offer.has_buffer:
            os.pwrite(self.mailbox.fd, _CLEAR, self.returned_at(offer))
        return None if self._exchange(offer) else self.peek(offer.tag)

    def accept(self, tag: int) -> None:
        """Use up the offer that `peek` or `post` has returned."""
        self._unmatched[tag].popleft()
        if not self._unmatched[tag]:
            del self._unmatched[tag]

    def returned_at(self, offer: Offer) -> int:
        """The byte that the receiver sets once it has read the sender's buffer."""
        return self._start + offer.loan

    def _exchange(self, offer: Offer | None) -> bool:
        """Read the peer's new offers, and add this one unless they match it, as one step."""
        fd = self.mailbox.fd
        try:
            self._acquire()
            if count := self._count(self._inbox):
                packed = os.pread(fd, count * _OFFER.size, self._inbox + _COUNT_BYTES)
                os.pwrite(fd, bytes(_COUNT_BYTES), self._inbox)
                for theirs in map(Offer._make, _OFFER.iter_unpack(packed)):
                    self._unmatched.setdefault(theirs.tag, deque()).append(theirs)
            if offer is None or offer.tag in self._unmatched:
                return False
            count = self._count(self._outbox)
            os.pwrite(fd, _OFFER.pack(*offer), self._outbox + _COUNT_BYTES + count * _OFFER.size)
            os.pwrite(fd, (count + 1).to_bytes(_COUNT_BYTES, "little"), self._outbox)
            return True
        finally:
            fcntl.lockf(fd, fcntl.LOCK_UN, 1, self._start)

    def _acquire(self) -> None:
        """The peer holds the lock for microseconds, unless it has been stopped just then."""
        status, start = self.mailbox.status, time.monotonic()
        while not self.mailbox.try_lock(self._start, fcntl.LOCK_EX):
            waited = time.monotonic() - start
            if waited > status.timeout:
                status.fail(
                    Cause.deadline, f"waiting for {status.name(self.peer)} to post a transfer"
                )
            status.check()
            time.sleep(min(1e-3, waited / 8))

    def _count(self, box: int) -> int:
        return int.from_bytes(os.pread(self.mailbox.fd, _COUNT_BYTES, box), "little")


@dataclass(slots=True, eq=False)
class Loan:
    """A buffer that this rank has offered. The peer's device may use it even after a failure."""

    channel: Channel
    offer: Offer
    operation: Operation

    def is_returned(self) -> bool:
        """Whether the peer's device is done with the buffer. Ask once the operation has ended."""
        if self.channel.sends:
            is_used = self.channel.mailbox.is_set(self.channel.returned_at(self.offer))
        else:
            is_used = not self.operation.failed  # The sender's signal came after its copy.
        return is_used or self.channel.mailbox.has_left(self.channel.peer)

    def is_unread(self) -> bool:
        """Whether it holds a message that has been sent, and that the peer may yet read."""
        mailbox = self.channel.mailbox
        if not self.channel.sends or self.operation.failed or mailbox.ended_badly:
            return False
        return not self.is_returned() and not mailbox.has_left(self.channel.peer, grace=0)
