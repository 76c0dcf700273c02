"""Accepts and dials connections, and hands the finished sockets to the engine.

It has an event loop on a thread of its own. No collective's data ever passes through it.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from hetccl.border import handshake
from hetccl.border.handshake import Role
from hetccl.border.nics import Nic, network_id
from hetccl.border.rails import Endpoint, Rail, find_rails, new_socket
from hetccl.engine._native import Engine

_log = logging.getLogger("hetccl")

_HANDSHAKE_SECONDS = 60.0
_MOST_STRANGERS = 256  # Connections that have yet to prove themselves. The oldest gives way.
_SILENCE_SECONDS = 8  # After which a host that has stopped answering is given up.
_UNSENT_BYTES = 256 << 10  # So that a slow rail holds little back from the fast ones.


class Contact(NamedTuple):
    """What a process publishes in the store, so that others can dial it."""

    node: int
    secret: str
    network: str
    local: Endpoint
    endpoints: tuple[Endpoint, ...]


class Switchboard:
    def __init__(self, engine: Engine, node: int, nics: list[Nic], loopback: Nic, token: str):
        self._engine, self._nics, self._token = engine, nics, token
        self.offers: dict[int, int] = {}
        """Descriptors of shared memory that the job's ranks on this host may ask for, by name."""
        door = socket.socket(socket.AF_UNIX)
        door.setblocking(False)
        door.bind(_door(node))
        self._listeners = [door]
        endpoints = tuple(end for nic in nics for end in self._bind(nic, len(nics) > 1))
        local = endpoints[0] if nics[0].is_loopback else self._bind(loopback, False)[0]
        self.contact = Contact(node, secrets.token_hex(16), network_id(), local, endpoints)
        self._key = handshake.make_key(self.contact.secret, token)
        self._strangers: dict[asyncio.Task[None], None] = {}
        self._dialling: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._loop = asyncio.SelectorEventLoop()
        for listener in self._listeners:
            listener.listen(socket.SOMAXCONN)
            self._loop.add_reader(listener, self._accept, listener)
        threading.Thread(target=self._loop.run_forever, name="hetccl-links", daemon=True).start()

    def dial(self, peer: Contact, seconds: float, delay: float = 0) -> "Future[None]":
        """Link to a peer in the background, unless there is a link. May end in `OSError`."""
        return asyncio.run_coroutine_threadsafe(self._link(peer, seconds, delay), self._loop)

    def fetch(self, peer: Contact, name: int, seconds: float) -> "Future[int]":
        """A descriptor of the shared memory that a process on this host offers."""
        work = asyncio.wait_for(self._fetch(peer, name), seconds)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def disown(self) -> None:
        """In a forked child, which must not keep its parent's ports open."""
        for listener in self._listeners:
            listener.close()

    def _bind(self, nic: Nic, to_device: bool) -> list[Endpoint]:
        endpoints = []
        for ip in (str(address.ip) for address in nic.addresses):
            ports = []
            try:
                for device in dict.fromkeys((nic.name if to_device else "", "")):
                    sock = new_socket(ip, device)
                    sock.bind((ip, 0))
                    self._listeners.append(sock)
                    ports.append(sock.getsockname()[1])
            except OSError as error:  # Such as an IPv6 address that is still tentative.
                _log.warning("cannot listen on %s of %s: %s", ip, nic.name, error)
                continue
            endpoints.append(Endpoint(nic.name, ip, ports[0], ports[-1], nic.gbps))
        return endpoints

    async def _ask(self, sock: socket.socket, peer: Contact, role: Role, subject: int = 0) -> None:
        """The dialler's whole handshake, up to the listener's consent."""
        key = handshake.make_key(peer.secret, self._token)
        transcript = await handshake.greet(sock, key, self.contact.node, peer.node)
        await handshake.request(sock, key, transcript, role, subject)
        await handshake.read(sock, 1)

    async def _fetch(self, peer: Contact, name: int) -> int:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            await self._loop.sock_connect(sock, _door(peer.node))
            await self._ask(sock, peer, Role.BOARD, name)  # The descriptor follows at once.
            sock.settimeout(_HANDSHAKE_SECONDS)
            fds = socket.recv_fds(sock, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
        if not fds:
            raise handshake.Refused("it no longer offers its shared memory")
        return fds[0]

    async def _link(self, peer: Contact, seconds: float, delay: float) -> None:
        await asyncio.sleep(delay)
        async with asyncio.timeout(seconds), self._dialling[peer.node]:
            if not self._engine.connected(peer.node):
                await self._dial(peer)

    async def _dial(self, peer: Contact) -> None:
        key = handshake.make_key(peer.secret, self._token)

        async def probe(rail: Rail) -> None:
            with await rail.connect() as sock:
                await handshake.greet(sock, key, self.contact.node, peer.node)

        if peer.network == self.contact.network:
            rails = [Rail(peer.local.ip, peer.local.port, peer.local.gbps)]
        else:
            rails = await find_rails(self._nics, peer.endpoints, probe)
        _log.info("linking to %s over %s", peer.network, rails)
        stripes = [(rail, Role.STRIPE) for rail in rails for _ in range(rail.sockets)]
        # The control socket goes last, since it is what makes the link count as connected.
        for rail, role in [*stripes, (rails[0], Role.CONTROL)]:
            with await rail.connect() as sock:
                await self._ask(sock, peer, role)
                self._attach(sock, peer.node, role)

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError:
            return
        sock.setblocking(False)
        if len(self._strangers) >= _MOST_STRANGERS:
            del self._strangers[oldest := next(iter(self._strangers))]
            oldest.cancel()
        task = self._loop.create_task(self._answer(sock))
        self._strangers[task] = None
        task.add_done_callback(lambda _: sock.close())
        task.add_done_callback(lambda _: self._strangers.pop(task, None))

    async def _answer(self, sock: socket.socket) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                node, role, subject = await handshake.answer(sock, self._key, self.contact.node)
            sock.send(b"!")
            if role != Role.BOARD:
                self._attach(sock, node, role)
            elif subject in self.offers:
                socket.send_fds(sock, [b"!"], [self.offers[subject]])
        except OSError as error:
            _log.debug("dropped a connection: %s", error)

    def _attach(self, sock: socket.socket, node: int, role: int) -> None:
        options = {socket.TCP_NODELAY: 1}
        if role == Role.CONTROL:
            # A paused peer's kernel still answers these, so only a lost host or path trips them.
            # They stop while data is outstanding, and then the engine watches instead.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            options[socket.TCP_KEEPIDLE] = options[socket.TCP_KEEPINTVL] = 1
            options[socket.TCP_KEEPCNT] = _SILENCE_SECONDS - 1
        else:
            with contextlib.suppress(OSError):  # Some sandboxes lack it, and it is only tuning.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        for option, value in options.items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        self._engine.attach(node, sock.detach(), role == Role.CONTROL)


def explain_failure(error: BaseException) -> str:
    """Why a dial failed, and what to try."""
    hint = "if it is alive, set HETCCL_SOCKET_IFNAME to a network that the hosts share"
    return f"cannot connect ({str(error) or 'no answer'}); {hint}"


def _door(node: int) -> str:
    """In the abstract namespace, so that no file is left behind."""
    return f"\0hetccl-door-{node:x}"


def parse_contact(fields: Sequence[Any]) -> Contact:
    """From the lists that JSON makes of one."""
    node, secret, network, local, endpoints = fields
    return Contact(node, secret, network, Endpoint(*local), tuple(Endpoint(*e) for e in endpoints))
