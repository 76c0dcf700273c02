"""Opens the connections of a rail, and readies them for the engine.

Over TCP a rail has a control stream and its stripes, which carry the data. A link's first two rails
also have a lifeline. That never holds unread bytes, so it always closes in good order when the
peer's process ends. In shared memory a rail has two pipes: a control stream and one stripe.
"""

import asyncio
import contextlib
import fcntl
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import islice

from hetccl.border import dial_errors, handshake
from hetccl.border.address import PeerAddress
from hetccl.border.handshake import Role
from hetccl.border.listener import Listener
from hetccl.border.tcp.rails import Rail
from hetccl.engine import _native

_UNSENT_BYTES = 256 << 10  # It is small, so that little data waits behind a slow rail.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: 3}
_LIFELINES = 2
_MAX_CONNECTIONS = 1024  # Of one attempt. Its id is a multiple of this.

Sockets = dict[int, socket.socket]
"""The connections of one attempt, by their numbers from 0."""
_Stream = tuple[int, int, bool]
"""A stream is a socket, its pipe's memory or -1, and whether this end dialled."""
RailStreams = tuple[_Stream, _Stream | None, list[_Stream]]
"""A rail's streams are its control stream, its lifeline if it has one, and its stripes."""


class StreamOpener:
    """Opens a rail's further connections at the dialling end, and gathers them at the other.

    They open all at once. Each carries the attempt's id plus its own number.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._gathered: dict[tuple[int, int], Sockets] = {}
        listener.services[Role.STRIPE] = self._gather

    async def open(
        self, socks: Sockets, peer: PeerAddress, rails: Sequence[Rail | None], attempt_id: int
    ) -> list[int]:
        """Add the rails' connections to the first one. Returns how many each rail has."""

        async def add(number: int, rail: Rail | None) -> None:
            socks[number] = await self._listener.call(peer, rail, Role.STRIPE, attempt_id + number)

        counts = [count_for(rail, position) for position, rail in enumerate(rails)]
        each = [rail for rail, count in zip(rails, counts, strict=True) for _ in range(count)]
        try:
            async with asyncio.TaskGroup() as calls:
                for number, rail in enumerate(each[1:], start=1):
                    calls.create_task(add(number, rail))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return counts

    @contextlib.contextmanager
    def gathering(
        self, first: socket.socket, process_id: int, attempt_id: int
    ) -> Iterator[Sockets]:
        with closing(first) as socks:
            self._gathered[process_id, attempt_id] = socks
            try:
                yield socks
            finally:
                del self._gathered[process_id, attempt_id]

    async def _gather(self, sock: socket.socket, process_id: int, subject: int) -> None:
        number = subject % _MAX_CONNECTIONS
        socks = self._gathered.get((process_id, subject - number))
        if socks is not None and number not in socks:
            socks[number] = socket.socket(fileno=sock.detach())


def new_attempt_id() -> int:
    return secrets.randbits(53) * _MAX_CONNECTIONS


@contextlib.contextmanager
def closing(first: socket.socket) -> Iterator[Sockets]:
    """On exit, reset the sockets that the engine has not taken.

    An orderly close would tell the peer that this process has ended.
    """
    socks = {0: first}
    try:
        yield socks
    finally:
        for sock in socks.values():
            if sock.fileno() >= 0:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.close()


def count_for(rail: Rail | None, position: int = 0) -> int:
    """Return the number of connections of a TCP rail, or with `None`, of shared memory."""
    if rail is None:
        return 2
    return rail.sockets + (2 if position < _LIFELINES else 1)


@contextlib.asynccontextmanager
async def handing_over(
    numbered: Sockets, counts: Sequence[int], dialled: bool
) -> AsyncIterator[list[RailStreams]]:
    """Finish the set-up on the first socket, and yield each rail's streams for the engine.

    The rails take the sockets in order, each as many as its entry in `counts`.
    """
    socks = [sock for _, sock in sorted(numbered.items())]
    first = socks[0]
    is_local = first.family == socket.AF_UNIX
    lifelines = 0 if is_local else _LIFELINES
    has_stripes = all(count > (2 if at < lifelines else 1) for at, count in enumerate(counts))
    if sum(counts) != len(socks) or max(numbered) >= len(socks) or not has_stripes:
        raise dial_errors.HungUp("some of its connections never came")
    with contextlib.ExitStack() as cleanup:
        if is_local:
            if dialled:
                memories = _make_memories(len(socks))
            else:
                memories = await handshake.receive_fds(first, len(socks))
            for memory in memories:
                cleanup.callback(os.close, memory)
            if dialled:
                socket.send_fds(first, [b"!"], memories)
        else:
            memories = [-1] * len(socks)
            for sock in socks:
                _tune(sock)
            if dialled:
                first.send(b"!")
            else:
                await handshake.read(first, 1)
        streams = (
            (sock.detach(), memory, dialled) for sock, memory in zip(socks, memories, strict=True)
        )
        rails: list[RailStreams] = []
        for position, count in enumerate(counts):
            control, *stripes = islice(streams, count)
            lifeline = stripes.pop(0) if position < lifelines else None
            rails.append((control, lifeline, stripes))
        yield rails


def _make_memories(count: int) -> list[int]:
    """Make the pipes' memory. It has no name in /dev/shm, and neither end can shrink it."""
    flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    memories = [os.memfd_create("hetccl-pipe", flags) for _ in range(count)]
    for memory in memories:
        os.ftruncate(memory, _native.PIPE_BYTES)
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return memories


def _tune(sock: socket.socket) -> None:
    # A paused peer's kernel still answers keepalives, so only a lost host or path trips them.
    # They stop while data is outstanding, and then the engine watches instead.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    with contextlib.suppress(OSError):  # Some sandboxes lack it, and it is only tuning.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
