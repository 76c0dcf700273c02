"""Makes the link to each peer: chooses its transport with the peer, and hands it to the engine."""

import asyncio
import functools
import logging
import socket
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from hetccl.border import dial_errors, handshake, messages, reconnect, streams
from hetccl.border.address import PeerAddress
from hetccl.border.dialler import Dialler
from hetccl.border.handshake import Role
from hetccl.border.health import RailReport
from hetccl.border.link_monitor import LinkMonitor, MonitoredRail, Tier
from hetccl.border.links import Links, cached_port_status
from hetccl.border.listener import Listener
from hetccl.border.rdma import probes
from hetccl.border.rdma.ports import PortPairs, Unusable
from hetccl.border.rdma.selection import Rdma
from hetccl.border.tcp.delay import round_trip
from hetccl.border.tcp.mtu import BlackHole
from hetccl.border.tcp.nics import network_id
from hetccl.border.tcp.rails import Rail, error_text, share_sockets
from hetccl.engine._native import Engine, Link, Transport

_log = logging.getLogger("hetccl")
_TCP_RAILS_WITH_RDMA = 2  # They set up queue pairs, and take over if all RDMA rails fail.
SHARED_MEMORY = "shared memory"
"""The name of the transport between the processes of one host."""


class TransportChoice(NamedTuple):
    """The transport that a link uses, as one end sees it."""

    transport: str
    """One of `rdma`, `tcp` and `shared memory`."""
    reason: str
    """The reason that the link does not use RDMA."""
    memory: str = ""
    """How this end's data gets to an RDMA NIC, and why."""


class RdmaRequired(dial_errors.Refused):
    """An end has `HETCCL_TRANSPORT=rdma`, but RDMA does not reach from one end to the other."""


class ConnectionManager:
    """Dials and answers peers, so that there is one link to each, with a monitor of its own.

    Dialling fails, and an open link is cut, once no path has reached the peer for
    `outage_seconds`. The coroutines run on the listener's thread.
    """

    def __init__(
        self,
        engine: Engine,
        listener: Listener,
        rdma: Rdma,
        host: str,
        outage_seconds: float,
        checksums: bool = True,
    ) -> None:
        self.engine = engine
        self.listener = listener
        self.rdma = rdma
        self.checksums = checksums
        """Whether this end wants its TCP links to check each frame. They do if either end does."""
        self.links = Links(engine, listener)
        self._streams = streams.StreamOpener(listener)
        self.address = PeerAddress(
            process_id=listener.process_id,
            secret=listener.secret,
            host=host,
            network=network_id(),
            transport=rdma.transport,
            local=listener.local,
            endpoints=listener.endpoints,
            ports=tuple(port.info for port in rdma.ports.values()),
            no_rdma=rdma.why_no_ports,
        )
        self.offers: dict[int, int] = {}
        """Descriptors of shared memory that the job's ranks on this host may ask for, by name."""
        self.choices: dict[int, TransportChoice] = {}
        """The transport of each link, by the peer's process id."""
        self.dialler = Dialler(
            engine, self.links, self.address, self.rails_to, self._open_link, outage_seconds
        )
        self._has_warned_of_tcp = False
        listener.services |= {
            Role.CONTROL: self._answer,
            Role.RECONNECT: functools.partial(reconnect.answer, self._streams, self.links.find),
            Role.SHM: self._send_shared_memory,
            Role.PROBE: lambda sock, *_: probes.answer(rdma, sock),
        }

    def dial(self, peer: PeerAddress, seconds: float, delay: float = 0) -> "Future[None]":
        """Link to a peer in the background, unless there is a link. May end in `OSError`."""
        # A peer that once had a link, and now refuses, has died.
        may_ask = peer.process_id not in self.choices
        return self.listener.run(self.dialler.link(peer, seconds, delay, may_ask))

    def fetch(self, peer: PeerAddress, name: int, seconds: float) -> "Future[int]":
        """Get a descriptor of the shared memory that a process on this host offers."""
        return self.listener.run(asyncio.wait_for(self._fetch(peer, name), seconds))

    def forget_closed_links(self, keep: Iterable[int]) -> None:
        """Drop the choices of the links that have closed, except to the processes in `keep`."""
        closed = {peer for peer in self.choices.copy() if not self.engine.attached(peer)}
        if closed:
            for peer in closed.difference(keep):
                self.choices.pop(peer, None)

    def reports(self) -> list[RailReport]:
        """Report on every rail of every link that is not in shared memory."""
        return [report for report in self.links.reports() if report.transport != SHARED_MEMORY]

    async def rails_to(self, peer: PeerAddress) -> list[Rail]:
        """Find the TCP rails to a peer. In one network namespace, that is loopback."""
        if peer.network == self.address.network:
            end = peer.local
            return [
                Rail(end.ip, end.port, end.gbps, remote_nic="lo", local_nic="lo", max_sockets=1)
            ]
        return await self.listener.rails_to(peer)

    async def ports_to(self, peer: PeerAddress, rail: Rail | None) -> PortPairs:
        """Find the RDMA rails to a peer, negotiating over `rail`. Raises `Unusable` if none."""
        for end in (self.address, peer):
            if not end.ports:
                raise Unusable(f"on {end.host}, {end.no_rdma}", "")
        return await probes.pair_ports(
            self.rdma, peer.ports, lambda: self.listener.call(peer, rail, Role.PROBE)
        )

    async def _fetch(self, peer: PeerAddress, name: int) -> int:
        with await self.listener.call(peer, None, Role.SHM, name) as sock:
            fds = await handshake.receive_fds(sock, 1)
            return fds[0]

    async def _send_shared_memory(self, sock: socket.socket, process_id: int, name: int) -> None:
        if name in self.offers:
            socket.send_fds(sock, [b"!"], [self.offers[name]])

    async def _open_link(self, peer: PeerAddress, tcp_rails: list[Rail]) -> None:
        """Make a link over these rails, or with none in shared memory, unless the peer declines."""
        link_id = streams.new_attempt_id()
        first_rail = tcp_rails[0] if tcp_rails else None
        control = await self.listener.call(peer, first_rail, Role.CONTROL, link_id)
        with streams.closing(control) as socks:
            welcome = await messages.receive(control)
            if not welcome:
                return
            checksums = bool(tcp_rails) and (self.checksums or welcome["checksums"])
            seconds = round_trip(control)
            tcp_rails = share_sockets(tcp_rails, seconds)
            choice, transport, pairs = await self._choose_transport(peer, control, first_rail)
            if transport:
                tcp_rails = [
                    rail._replace(max_sockets=1) for rail in tcp_rails[:_TCP_RAILS_WITH_RDMA]
                ]
            counts = await self._streams.open(socks, peer, tcp_rails or [None], link_id)
            if tcp_rails:
                monitored = [reconnect.monitored_rail(rail) for rail in tcp_rails]
            else:
                monitored = [MonitoredRail(SHARED_MEMORY, local_nic="", remote_nic="", gbps=1)]
            setup = {
                "route": choice,
                "host": self.address.host,
                "counts": counts,
                "checksums": checksums,
                "rails": [rail.mirrored for rail in monitored],
            }
            await messages.send(control, setup)
            async with streams.handing_over(socks, counts, dialled=True) as rails:
                link = self.engine.attach(peer.process_id, rails, transport, checksums)
        monitor = self._new_monitor(link, peer.process_id, peer.host, pairs, monitored)
        self._record_choice(monitor, choice, pairs)
        self.links.set_round_trip(monitor, seconds)
        reconnector = reconnect.Reconnector(self.listener, self._streams, monitor, peer, link_id)
        reconnector.adopt(self.rdma, pairs, tcp_rails)
        self.links.add(monitor, link_id, reconnector.search(self._possible_rails(peer, choice)))
        self.dialler.on_linked(peer.process_id)

    def _possible_rails(self, peer: PeerAddress, choice: TransportChoice) -> int:
        """Return how many TCP rails the link would have with all NICs up, or 0 to seek none."""
        if choice.transport != "tcp" or peer.network == self.address.network:
            return 0
        return min(len({end.nic for end in side.endpoints}) for side in (self.address, peer))

    async def _choose_transport(
        self, peer: PeerAddress, sock: socket.socket, rail: Rail | None
    ) -> tuple[TransportChoice, Transport | None, PortPairs]:
        try:
            if rail or self.address.tries_rdma_with(peer):
                transport, pairs = await self._offer_rdma(peer, sock, rail)
                return TransportChoice("rdma", ""), transport, pairs
        except Unusable as why:
            if rail and self.address.insists_on_rdma_with(peer):
                raise RdmaRequired(f"HETCCL_TRANSPORT is rdma, but {why}") from why
            if rail:
                return TransportChoice("tcp", str(why)), None, []
        return TransportChoice(SHARED_MEMORY, "on one host"), None, []

    async def _offer_rdma(
        self, peer: PeerAddress, sock: socket.socket, rail: Rail | None
    ) -> tuple[Transport, PortPairs]:
        pairs = await self.ports_to(peer, rail)
        transport = self.rdma.transport_over(pairs)
        mirrored = [(port_info.nic, self.rdma.ports[name].info) for name, port_info in pairs]
        await messages.send(sock, {"ports": mirrored})
        if refusal := await messages.receive(sock):
            cause, fix = refusal
            raise Unusable(f"on {peer.host}, {cause}", fix)
        return transport, pairs

    async def _answer(self, sock: socket.socket, process_id: int, link_id: int) -> None:
        if not self.dialler.may_answer(process_id):
            await messages.send(sock, False)
            return
        with (
            self.dialler.answering(process_id),
            self._streams.gathering(sock, process_id, link_id) as socks,
        ):
            await messages.send(sock, {"checksums": self.checksums})
            pairs: PortPairs = []
            transport = None
            message = await messages.receive(sock)
            if "ports" in message:
                transport, pairs = await self._accept_rdma(sock, message["ports"])
                message = await messages.receive(sock)
            # Decode it all first: once the engine has the link, nothing may fail before the
            # link has its monitor.
            choice = msgspec.convert(message["route"], TransportChoice)
            host = msgspec.convert(message["host"], str)
            counts = msgspec.convert(message["counts"], list[int])
            checksums = msgspec.convert(message["checksums"], bool)
            monitored = [MonitoredRail.from_peer(rail) for rail in message["rails"]]
            if len(monitored) != len(counts):
                raise ValueError(f"{len(monitored)} rails have {len(counts)} socket counts")
            seconds = round_trip(sock)
            async with streams.handing_over(socks, counts, dialled=False) as rails:
                link = self.engine.attach(process_id, rails, transport, checksums)
        monitor = self._new_monitor(link, process_id, host, pairs, monitored)
        self._record_choice(monitor, choice, pairs)
        self.links.set_round_trip(monitor, seconds)
        self.links.add(monitor, link_id)
        self.dialler.on_linked(process_id)

    async def _accept_rdma(
        self, sock: socket.socket, ports: object
    ) -> tuple[Transport | None, PortPairs]:
        pairs = msgspec.convert(ports, PortPairs)
        try:
            transport = self.rdma.transport_over(pairs)
        except Unusable as why:
            await messages.send(sock, [why.cause, why.fix])
            return None, []
        await messages.send(sock, None)
        return transport, pairs

    def _new_monitor(
        self,
        link: Link,
        process_id: int,
        host: str,
        pairs: PortPairs,
        stream_rails: list[MonitoredRail],
    ) -> LinkMonitor:
        """Make a link's monitor. As in the engine, the RDMA rails come first."""
        monitor = LinkMonitor(link, process_id, host, self.dialler.outage_seconds)
        for index, (name, port_info) in enumerate(pairs):
            port = self.rdma.ports[name]
            tier = Tier.SPARE if port.is_spare or port_info.is_spare else Tier.FIRST
            link.set_tier(index, tier)
            rail = MonitoredRail(
                transport="rdma",
                local_nic=name,
                remote_nic=port_info.nic,
                gbps=min(port.hca.gbps, port_info.gbps),
                tier=tier,
                port_status=functools.partial(cached_port_status, port.hca),
            )
            monitor.rails.append(rail)
        monitor.rails += stream_rails
        return monitor

    def _record_choice(
        self, monitor: LinkMonitor, choice: TransportChoice, pairs: PortPairs
    ) -> None:
        """Keep a new link's transport in `choices`, and log it."""
        if pairs:
            choice = choice._replace(memory=self.rdma.explain_memory(name for name, _ in pairs))
        self.choices[monitor.process_id] = choice
        # A process that has no RDMA port has already said why, when it started.
        if choice.transport == "tcp" and self.address.ports and not self._has_warned_of_tcp:
            self._has_warned_of_tcp = True
            _log.warning("using TCP, not RDMA, on a link: %s", choice.reason)
        rails = ", ".join(str(rail) for rail in monitor.rails if rail.transport != SHARED_MEMORY)
        parts = [rails or SHARED_MEMORY]
        if choice.reason:
            parts.append(choice.reason)
        if choice.memory:
            parts.append(f"data is {choice.memory}")
        _log.info("linked to %s by %s", monitor.host, ": ".join(parts))


def has_answered(error: BaseException) -> bool:
    """Whether a dial that failed has still shown that the peer is alive."""
    return isinstance(error, RdmaRequired | BlackHole | dial_errors.PeerOutOfFiles)


def explain_failure(error: BaseException) -> str:
    """Say why a dial failed, and what to try."""
    if has_answered(error):
        return str(error)
    hint = "if it is alive, set HETCCL_SOCKET_IFNAME to a network that the hosts share"
    return f"cannot connect ({error_text(error)}); {hint}"
