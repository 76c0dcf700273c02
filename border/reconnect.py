"""Reconnects a link's broken rails, and adds those that were down when the link was made.

The end that made the link does this, since only it is known to reach the other.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from hetccl.border import messages, streams
from hetccl.border.address import PeerAddress
from hetccl.border.handshake import Role
from hetccl.border.link_monitor import LinkMonitor, MonitoredRail
from hetccl.border.listener import Listener
from hetccl.border.rdma import probes
from hetccl.border.rdma.ports import PortInfo, PortPairs, RdmaPort
from hetccl.border.rdma.selection import Rdma
from hetccl.border.tcp import delay
from hetccl.border.tcp.rails import Rail, uses_free_nics

_REACHABILITY_SECONDS = 1.0
_RECONNECT_SECONDS = 5.0
_FIRST_SEARCH_SECONDS = 3.0
_MAX_SEARCH_SECONDS = 300.0


def monitored_rail(rail: Rail) -> MonitoredRail:
    return MonitoredRail("tcp", rail.local_nic or "any", rail.remote_nic or "any", rail.gbps)


class Reconnector:
    """Reconnects and adds the rails of one link, at the end that dialled. `answer` is the other."""

    def __init__(
        self,
        listener: Listener,
        opener: streams.StreamOpener,
        monitor: LinkMonitor,
        peer: PeerAddress,
        link_id: int,
    ) -> None:
        self._listener = listener
        self._opener = opener
        self._monitor = monitor
        self._peer = peer
        self._link_id = link_id
        self._tcp_rails: dict[int, Rail] = {}
        """The link's TCP rails, by their index among all its rails."""

    def adopt(self, rdma: Rdma, pairs: PortPairs, tcp_rails: Sequence[Rail]) -> None:
        """Give each of the monitor's rails the function that reconnects it."""
        for index, (name, port_info) in enumerate(pairs):
            reconnect = partial(self._reconnect_rdma, index, rdma.ports[name], port_info)
            self._monitor.rails[index].reconnect = reconnect
        for index, rail in enumerate(tcp_rails, start=len(pairs)):
            self._adopt_tcp(index, rail)

    async def search(self, wanted: int) -> None:
        """Look for more TCP rails, less and less often, until the link has `wanted` of them."""
        seconds = _FIRST_SEARCH_SECONDS
        while len(self._tcp_rails) < wanted:
            await asyncio.sleep(seconds)
            seconds = min(2 * seconds, _MAX_SEARCH_SECONDS)
            with contextlib.suppress(OSError):
                for rail in await self._listener.rails_to(self._peer):
                    if rail.local_nic and uses_free_nics(rail, self._tcp_rails.values()):
                        await self._connect(len(self._monitor.rails), rail)

    def _adopt_tcp(self, index: int, rail: Rail) -> None:
        self._tcp_rails[index] = rail
        self._monitor.rails[index].reconnect = partial(self._reconnect_tcp, index)

    async def _reconnect_rdma(self, index: int, port: RdmaPort, theirs: PortInfo) -> None:
        monitor = self._monitor
        if monitor.rails[index].port_status().fault:
            return
        working = (rail for at, rail in self._tcp_rails.items() if not monitor.is_broken(at))
        connect = partial(self._listener.call, self._peer, next(working, None), Role.PROBE)
        async with asyncio.timeout(_RECONNECT_SECONDS):
            await probes.probe(port, theirs, connect)
        monitor.link.set_fault(index, "")

    async def _reconnect_tcp(self, index: int) -> None:
        rail = self._tcp_rails[index]
        # Try briefly and often, since the kernel's own retries grow far apart.
        async with asyncio.timeout(_REACHABILITY_SECONDS):
            sock = await rail.connect()
            sock.close()
        async with asyncio.timeout(_RECONNECT_SECONDS):
            await self._listener.probe(self._peer, rail)
        if self._monitor.is_broken(index):
            await self._connect(index, rail)

    async def _connect(self, index: int, rail: Rail) -> None:
        """Give a TCP rail new connections. An index just past the last adds a rail."""
        monitor = self._monitor
        attempt_id = streams.new_attempt_id()
        async with asyncio.timeout(_RECONNECT_SECONDS):
            control = await self._listener.call(self._peer, rail, Role.RECONNECT, attempt_id)
            with streams.closing(control) as socks:
                rail = rail._replace(round_trip=delay.round_trip(control))
                count = streams.count_for(rail)
                request = [self._link_id, index, count, monitored_rail(rail).mirrored]
                await messages.send(control, request)
                if not await messages.receive(control):
                    monitor.link.cut("no path reached it for too long, and it gave up")
                    return
                await self._opener.open(socks, self._peer, [rail], attempt_id)
                await messages.send(control, None)
                async with streams.handing_over(socks, [count], dialled=True) as (new_streams,):
                    monitor.link.reconnect(index, new_streams)
        if index == len(monitor.rails):
            monitor.rails.append(monitored_rail(rail))
            self._adopt_tcp(index, rail)


async def answer(
    opener: streams.StreamOpener,
    find_monitor: Callable[[int], LinkMonitor | None],
    sock: socket.socket,
    process_id: int,
    attempt_id: int,
) -> None:
    """Accept a rail's new connections. `find_monitor` looks up an open link by its id."""
    request = await messages.receive(sock)
    link_id, index, count, mirrored = msgspec.convert(request, tuple[int, int, int, object])
    monitored = MonitoredRail.from_peer(mirrored)
    monitor = find_monitor(link_id)
    if monitor is None:
        await messages.send(sock, False)
        return
    with opener.gathering(sock, process_id, attempt_id) as socks:
        await messages.send(sock, True)
        await messages.receive(sock)  # The dialler has opened all the connections.
        if not 0 <= index <= len(monitor.rails):  # The rail before this one is still to come.
            return
        async with streams.handing_over(socks, [count], dialled=False) as (new_streams,):
            monitor.link.reconnect(index, new_streams)
    if index == len(monitor.rails):
        monitor.rails.append(monitored)
