"""Rails with a delay between two test hosts. They need no netem: a process delays each packet."""

import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness.hosts import MTU, Host

_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADER = 0x1001
_TICK_SECONDS = 5e-4
_LIFETIME_SECONDS = 3600
_PORTS = slice(20, 24)  # Of a TCP packet over IPv4.
_BARE_ACK_BYTES = 80
_SENT_COLUMN = 9


class LongLink(NamedTuple):
    """What each direction of a rail is like."""

    round_trip: float
    """In seconds."""
    mbit: float
    mtu: int = MTU
    is_lossless: bool = False
    """Whether it is like an RDMA NIC, which drops nothing and serves its connections in turn.

    Otherwise it is like a router, with one queue that holds a round trip's worth.
    """


class _Direction:
    """One way of a rail: queues that drain at its rate, and then a delay."""

    def __init__(self, source: int, sink: int, link: LongLink) -> None:
        self.source, self._sink, self._link = source, sink, link
        self._rate = link.mbit * 1e6 / 8
        self._queues: dict[Hashable, deque[bytes]] = {}
        """The next one to be served comes first."""
        self._queued_bytes = 0
        self._busy_until = 0.0
        self._under_way: deque[tuple[float, bytes]] = deque()
        """Each packet comes with the time at which it arrives."""

    @property
    def is_idle(self) -> bool:
        return not self._queues and not self._under_way

    def accept(self, now: float) -> None:
        link = self._link
        if not self._queues:
            self._busy_until = max(self._busy_until, now)
        with contextlib.suppress(BlockingIOError):
            while True:
                packet = os.read(self.source, link.mtu)
                flow = None
                if link.is_lossless:
                    flow = packet[_PORTS], len(packet) <= _BARE_ACK_BYTES
                elif self._queued_bytes > self._rate * link.round_trip:
                    continue
                self._queues.setdefault(flow, deque()).append(packet)
                self._queued_bytes += len(packet)

    def move(self, now: float) -> None:
        while self._queues and self._busy_until <= now:
            flow = next(iter(self._queues))
            queue = self._queues.pop(flow)
            packet = queue.popleft()
            if queue:
                self._queues[flow] = queue
            self._queued_bytes -= len(packet)
            self._busy_until += len(packet) / self._rate
            self._under_way.append((self._busy_until + self._link.round_trip / 2, packet))
        while self._under_way and self._under_way[0][0] <= now:
            _, packet = self._under_way.popleft()
            with contextlib.suppress(OSError):  # An interface that is down drops it.
                os.write(self._sink, packet)


def _carry(rails: Sequence[Sequence[int]], link: LongLink) -> None:
    directions = [_Direction(*ends, link) for a, b in rails for ends in ((a, b), (b, a))]
    sources = [direction.source for direction in directions]
    deadline = time.monotonic() + _LIFETIME_SECONDS
    while time.monotonic() < deadline:
        is_idle = all(direction.is_idle for direction in directions)
        if not is_idle:
            time.sleep(_TICK_SECONDS)
        readable, _, _ = select.select(sources, [], [], 1 if is_idle else 0)
        now = time.monotonic()
        for direction in directions:
            if direction.source in readable:
                direction.accept(now)
            direction.move(now)


def sent_bytes() -> int:
    """The bytes that the calling thread's host has sent on `rail0`, with the packets' headers."""
    rows = map(str.split, Path("/proc/thread-self/net/dev").read_text().splitlines())
    return next(int(row[_SENT_COLUMN]) for row in rows if row[0] == "rail0:")


def _open_tun(host: Host, nic: str) -> int:
    host.enter()
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", nic.encode(), _TUN_WITHOUT_HEADER))
    return fd


@contextlib.contextmanager
def long_rails(pair: Sequence[Host], link: LongLink, count: int = 1) -> Iterator[None]:
    """Joins two hosts by `rail0`, at 10.77.0.1 and 10.77.0.2, then `rail1` and so on."""
    with contextlib.ExitStack() as cleanup:
        rails: list[list[int]] = [[] for _ in range(count)]
        for index, fds in enumerate(rails):
            nic = f"rail{index}"
            for number, host in enumerate(pair, start=1):
                with ThreadPoolExecutor(1) as thread:  # Only that thread moves to the host.
                    fds.append(thread.submit(_open_tun, host, nic).result())
                cleanup.callback(os.close, fds[-1])
                host.add_address(nic, f"10.77.{index}.{number}/24")
                host.run(f"ip link set {nic} mtu {link.mtu} txqueuelen 10000 up")
        context = multiprocessing.get_context("fork")
        line = context.Process(target=_carry, args=(rails, link), daemon=True)
        line.start()
        cleanup.callback(line.join)
        cleanup.callback(line.kill)
        yield
