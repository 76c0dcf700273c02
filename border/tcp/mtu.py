"""Finds paths that pass small packets and drop large ones, as a switch with a small MTU does.

A connection opens on such a path, and then hangs. So both ends of a probe send some padding.
"""

import asyncio
import contextlib
import fcntl
import socket
import sys
import termios
import time

PADDING = bytes(10_000)
"""It fills a jumbo frame, and still fits the first window of a connection with small ones."""
_SECONDS = 2.5  # Enough for a packet that was lost by chance to be sent three more times.
_MAX_POLL_SECONDS = 0.02


class BlackHole(ConnectionError):
    """A path drops the largest packets that its ends send."""


async def exchange_padding(sock: socket.socket, round_trip: float) -> None:
    """Wait until the peer's padding has come, and its kernel has acknowledged this end's.

    Both were sent with the handshake, so neither waits for the peer's process.
    """
    began = time.monotonic()
    missing = len(PADDING)
    while True:
        waited = time.monotonic() - began
        with contextlib.suppress(BlockingIOError):
            while missing:
                got = len(sock.recv(missing))
                if not got:
                    raise ConnectionResetError("it hung up")
                missing -= got
        if not missing and not _unacknowledged(sock):
            return
        if waited > _SECONDS + 8 * round_trip:
            segment = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
            raise BlackHole(
                f"the rail passes small packets, but drops those of {segment} bytes; give both "
                "NICs an MTU that every switch between them takes"
            )
        await asyncio.sleep(min(_MAX_POLL_SECONDS, max(1e-3, waited / 4)))


def _unacknowledged(sock: socket.socket) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:  # Some sandboxes cannot tell.
        return 0
