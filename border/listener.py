"""Listens for connections and makes them, and authenticates the other end of each.

It has an event loop on a thread of its own. No collective's data ever passes through it.
"""

import asyncio
import contextlib
import errno
import logging
import os
import resource
import secrets
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from hetccl.border import handshake, messages
from hetccl.border.address import PeerAddress
from hetccl.border.handshake import Role
from hetccl.border.tcp.mtu import BlackHole
from hetccl.border.tcp.nics import Interface
from hetccl.border.tcp.ports import listen
from hetccl.border.tcp.rails import Endpoint, Rail, find_rails
from hetccl.engine.exhaustion import explain_exhaustion

_log = logging.getLogger("hetccl")
_Result = TypeVar("_Result")

_HANDSHAKE_SECONDS = 60.0
_PARKING_SECONDS = 2.0
_LATE_PROBE_SECONDS = 4.0
# Beyond this many unfinished handshakes, the oldest is dropped, unless it is part of a burst.
_MAX_UNAUTHENTICATED = 256
_MAX_BURST, _BURST_SECONDS = 4096, 5.0
_SPARE_DESCRIPTORS = 8  # A connection is refused unless this many are left to finish its link.

Service = Callable[[socket.socket, int, int], Awaitable[None]]
"""A service takes the socket, the dialler's process id and the subject.

The listener closes the socket when the service returns.
"""


class Listener:
    """Owns a process's listening sockets, and gives each connection to the service of its role."""

    def __init__(
        self,
        process_id: int,
        nics: list[Interface],
        loopback: Interface,
        token: str,
        ports: range | None = None,
    ) -> None:
        """It listens on `ports`, except on loopback. By default the kernel chooses."""
        self.process_id = process_id
        self._nics = nics
        self._token = token
        self.secret = secrets.token_hex(16)
        self.services: dict[int, Service] = {}
        """The service that answers each `Role`."""
        unix_server = socket.socket(socket.AF_UNIX)
        unix_server.setblocking(False)
        unix_server.bind(_unix_address(process_id))
        unix_server.listen(socket.SOMAXCONN)
        self._servers = [unix_server]
        self.endpoints = tuple(
            end for nic in nics for end in self._bind(nic, ports, to_device=len(nics) > 1)
        )
        if nics[0].is_loopback:
            self.local = self.endpoints[0]
        else:
            self.local = self._bind(loopback, None, to_device=False)[0]
        self._key = handshake.make_key(self.secret, token)
        self._unauthenticated: dict[socket.socket, tuple[float, asyncio.Task[None]]] = {}
        """When each connection that is still in its handshake came, and its handler."""
        self._spare_descriptor = os.open(os.devnull, os.O_RDONLY)
        self._black_holes: dict[tuple[str, str], BlackHole] = {}
        self._handlers: set[asyncio.Task[None]] = set()
        self._probes: set[asyncio.Task[None]] = set()
        self._loop = asyncio.SelectorEventLoop()
        for server in self._servers:
            self._loop.add_reader(server, self._accept, server)
        threading.Thread(target=self._loop.run_forever, name="hetccl-links", daemon=True).start()

    def run(self, work: Coroutine[Any, Any, _Result]) -> "Future[_Result]":
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def watch(self, fd: int, on_readable: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(self._loop.add_reader, fd, on_readable)

    def park(self) -> None:
        """Block the listener's thread for good, at exit.

        A thread that returned from the engine any later would abort the process.
        """
        parked = threading.Event()

        def block() -> None:
            parked.set()
            threading.Event().wait()

        self._loop.call_soon_threadsafe(block)
        parked.wait(_PARKING_SECONDS)

    def after_fork(self) -> None:
        """Close the listening sockets in a forked child, which must not keep them open."""
        for server in self._servers:
            server.close()

    async def rails_to(self, peer: PeerAddress) -> list[Rail]:
        """Find the TCP rails from this process's NICs to a peer's."""

        async def probe(rail: Rail) -> None:
            # Once other rails have answered, this goes on, to tell why the rail is left out.
            task = asyncio.ensure_future(self.probe(peer, rail))
            self._probes.add(task)
            task.add_done_callback(self._probes.discard)
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError:
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
                self._loop.call_later(_LATE_PROBE_SECONDS, task.cancel)
                raise

        return await find_rails(self._nics, peer.endpoints, probe)

    async def probe(self, peer: PeerAddress, rail: Rail) -> None:
        """Raise `OSError` unless the rail reaches the peer, with packets of every size."""
        path = rail.local_nic, rail.ip
        try:
            with await rail.connect() as sock:
                await handshake.probe(sock, self._key_of(peer), self.process_id, peer.process_id)
        except BlackHole as error:
            if path not in self._black_holes:
                _log.warning("not using %s to %s on %s: %s", *path, peer.host, error)
            self._black_holes[path] = error
            raise
        self._black_holes.pop(path, None)

    async def black_holes(self) -> dict[tuple[str, str], BlackHole]:
        """The paths that drop large packets, by the local NIC and the address at their end."""
        if self._probes:
            await asyncio.wait(self._probes, timeout=_LATE_PROBE_SECONDS)
        return self._black_holes

    async def call(
        self, peer: PeerAddress, rail: Rail | None, role: Role, subject: int = 0
    ) -> socket.socket:
        """Open an authenticated connection for a role. With no rail, it is a Unix socket."""
        sock = await rail.connect() if rail else socket.socket(socket.AF_UNIX)
        try:
            if rail is None:
                sock.setblocking(False)
                await self._loop.sock_connect(sock, _unix_address(peer.process_id))
            key = self._key_of(peer)
            await handshake.dial(sock, key, self.process_id, peer.process_id, role, subject)
        except BaseException:
            sock.close()
            raise
        return sock

    def _key_of(self, peer: PeerAddress) -> bytes:
        return handshake.make_key(peer.secret, self._token)

    def _bind(self, nic: Interface, allowed: range | None, to_device: bool) -> list[Endpoint]:
        """Listen on each address of a NIC.

        With `to_device`, an address gets a socket that is tied to the NIC as well as a routed one.
        """
        devices = [nic.name, ""] if to_device else [""]
        endpoints = []
        for address in nic.addresses:
            ip = str(address.ip)
            ports = []
            try:
                for device in devices:
                    sock = listen(ip, device, allowed)
                    self._servers.append(sock)
                    _, port, *_ = sock.getsockname()
                    ports.append(port)
            except OSError as error:  # Such as an IPv6 address that is still tentative.
                _log.warning("cannot listen on %s of %s: %s", ip, nic.name, error)
                continue
            endpoints.append(
                Endpoint(nic.name, ip, port=ports[0], routed_port=ports[-1], gbps=nic.gbps)
            )
        return endpoints

    def _accept(self, server: socket.socket) -> None:
        try:
            sock, _ = server.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._accept_to_refuse(server)
            return
        sock.setblocking(False)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if sock.fileno() + _SPARE_DESCRIPTORS >= limit:  # The kernel gives the lowest free number.
            self._refuse(sock)
            return
        self._drop_stale_handshakes()

        def clean_up(task: asyncio.Task[None]) -> None:
            self._unauthenticated.pop(sock, None)
            self._handlers.discard(task)
            sock.close()

        task = self._loop.create_task(self._answer(sock))
        self._unauthenticated[sock] = time.monotonic(), task
        self._handlers.add(task)
        task.add_done_callback(clean_up)

    def _drop_stale_handshakes(self) -> None:
        while len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
            oldest, (came, task) = next(iter(self._unauthenticated.items()))
            is_burst = time.monotonic() < came + _BURST_SECONDS
            if is_burst and len(self._unauthenticated) < _MAX_BURST:
                return
            del self._unauthenticated[oldest]
            task.cancel()

    def _accept_to_refuse(self, server: socket.socket) -> None:
        """With no descriptor left, the spare one lets this process tell the dialler why."""
        spare, self._spare_descriptor = self._spare_descriptor, -1
        with contextlib.suppress(OSError):
            os.close(spare)
            self._refuse(server.accept()[0])
        with contextlib.suppress(OSError):
            self._spare_descriptor = os.open(os.devnull, os.O_RDONLY)

    def _refuse(self, sock: socket.socket) -> None:
        error = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        _log.warning("this process refused a connection, since %s", explain_exhaustion(error))
        with sock, contextlib.suppress(OSError):
            sock.send(handshake.OUT_OF_FILES)

    async def _answer(self, sock: socket.socket) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                process_id, role, subject = await handshake.answer(sock, self._key, self.process_id)
                del self._unauthenticated[sock]
                if role in self.services:
                    sock.send(b"!")
                    await self.services[role](sock, process_id, subject)
        except OSError as error:
            _log.debug("dropped a connection: %s", error)
        except messages.MALFORMED_MESSAGE_ERRORS:
            _log.warning("dropped a connection that sent a malformed message", exc_info=True)


def _unix_address(process_id: int) -> str:
    """The address is in the abstract namespace, so that no file is left behind.

    Peers work it out from the process id, so it is part of the protocol.
    """
    # Every release with this protocol dials this name.
    return f"\0hetccl-door-{process_id:x}"
