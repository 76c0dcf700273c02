"""`hetccl doctor`'s short test of each rail: writes random bytes, times that, and compares them."""

import asyncio
import ctypes
import os
import socket
import time
import zlib
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from hetccl.border import messages
from hetccl.border.address import PeerAddress
from hetccl.border.connection_manager import ConnectionManager, explain_failure, has_answered
from hetccl.border.handshake import Role
from hetccl.border.rdma.ports import PortInfo, RdmaPort, Unusable, verbs
from hetccl.border.tcp.rails import GBPS_A_SOCKET, Rail, error_text
from hetccl.cli.doctor.findings import Finding, Severity, finding_from_problem
from hetccl.cli.doctor.rdma_target import NBYTES, RegisteredBuffer, import_pyverbs, make_target
from hetccl.device.buffers import Buffers

_TEST_SECONDS = 0.2
_TIMEOUT_SECONDS = 20.0
_SLOW_FRACTION = 0.5
"""A rail that reaches less than this fraction of its port's rate gets a warning."""
_SLOW_SOCKET_FRACTION = 0.2
"""A TCP rail gets a warning below this fraction of what one socket should reach on its NIC."""
_FIX_FOR_WRONG_DATA = "replace the cable or NIC if it recurs, and keep jobs off this host"


class RailTester:
    """Tests the rails from this rank to a peer, and serves as the far end of its peers' tests."""

    def __init__(self, connections: ConnectionManager, requires_rdma: bool) -> None:
        self._connections = connections
        self._rdma = connections.rdma
        self._requires_rdma = requires_rdma
        self._pyverbs = import_pyverbs() if self._rdma.ports else None
        self.cannot_dial = False
        """Whether the peer of the last `run` has taken no connection."""
        connections.listener.services[Role.RAIL_TEST] = self._serve

    def run(self, peer: PeerAddress, buffers: Buffers | None) -> list[Finding]:
        """Tests each rail to `peer`, and with `buffers` each port's path to device memory."""
        findings = self._connections.listener.run(self._test_rails(peer)).result()
        if buffers is not None:
            direct = (port for port in self._rdma.ports.values() if port.direct_by)
            findings += (_test_device_memory(port, buffers) for port in direct)
        return findings

    def reaches(self, peer: PeerAddress) -> bool:
        search = asyncio.wait_for(self._connections.rails_to(peer), _TIMEOUT_SECONDS)
        return self._connections.listener.run(search).exception() is None

    async def _test_rails(self, peer: PeerAddress) -> list[Finding]:
        own_address = self._connections.address
        try:
            rails = await asyncio.wait_for(self._connections.rails_to(peer), _TIMEOUT_SECONDS)
        except OSError as error:
            self.cannot_dial = not has_answered(error)
            cause, _, fix = explain_failure(error).rpartition("; ")
            return [Finding(Severity.FAIL, f"TCP to {peer.host}", cause, fix)]
        findings = []
        for (nic, ip), hole in (await self._connections.listener.black_holes()).items():
            cause, _, fix = str(hole).rpartition("; ")
            findings.append(
                Finding(Severity.WARN, f"MTU from {nic} to {ip} on {peer.host}", cause, fix)
            )
        if peer != own_address:
            fix = "check the firewall, and that the MTU is the same all the way"
            for rail in rails:
                local_nic = rail.local_nic or "by route"
                subject = f"TCP rail {local_nic} to {rail.remote_nic} on {peer.host}"
                test = partial(self._test_tcp_rail, peer, rail)
                findings.append(await _run_test(subject, fix, test))
        if own_address.ports:
            findings += await self._test_rdma_rails(peer, rails[0])
        return findings

    async def _test_rdma_rails(self, peer: PeerAddress, rail: Rail) -> list[Finding]:
        try:
            pairs = await self._connections.ports_to(peer, rail)
        except Unusable as why:
            # Hosts that were built differently can still use TCP.
            layers = {port.layer for port in peer.ports}
            same_layer = any(port.hca.layer in layers for port in self._rdma.ports.values())
            level = Severity.FAIL if same_layer or self._requires_rdma else Severity.WARN
            fix = why.fix or f"see the findings of {peer.host}, or set HETCCL_TRANSPORT=tcp"
            return [Finding(level, f"RDMA to {peer.host}", why.cause, fix)]
        findings = []
        fix = "check that the switches take the port's MTU, and NCCL_IB_TC and NCCL_IB_SL"
        for name, port_info in pairs:
            test = partial(self._test_rdma_rail, peer, rail, self._rdma.ports[name], port_info)
            subject = f"rail {name} to {port_info.nic} on {peer.host}"
            findings.append(await _run_test(subject, fix, test))
        if len(pairs) < len(peer.ports):
            fix = "check its cable, its address and its switch, or leave it out of HETCCL_IB_HCA"
            for name in self._rdma.ports.keys() - dict(pairs).keys():
                findings.append(
                    Finding(Severity.FAIL, name, f"it reaches no port of {peer.host}", fix)
                )
        return findings

    async def _test_tcp_rail(self, peer: PeerAddress, rail: Rail, subject: str) -> Finding:
        data = os.urandom(NBYTES)
        loop = asyncio.get_running_loop()
        with await self._connections.listener.call(peer, rail, Role.RAIL_TEST) as sock:
            await messages.send(sock, None)
            start = time.perf_counter()
            writes = 0
            while not writes or time.perf_counter() < start + _TEST_SECONDS:
                await loop.sock_sendall(sock, data)
                writes += 1
            sock.shutdown(socket.SHUT_WR)
            if await messages.receive(sock) != [writes * NBYTES, zlib.crc32(data)]:
                return Finding(
                    Severity.FAIL, subject, "the data arrived wrong", _FIX_FOR_WRONG_DATA
                )
        gbps = _gbps(writes, time.perf_counter() - start)
        text = f"{gbps:.3g} Gb/s on one socket, from Python"
        if rail.local_nic != "lo" and gbps < _SLOW_SOCKET_FRACTION * min(rail.gbps, GBPS_A_SOCKET):
            fix = "look for a slow switch port, shaping or other traffic, or set HETCCL_NIC_GBPS"
            text += f", far below the NICs' {rail.gbps:g}"
            return Finding(Severity.WARN, subject, text, fix, gbps)
        return Finding(Severity.OK, subject, text, gbps=gbps)

    async def _test_rdma_rail(
        self, peer: PeerAddress, rail: Rail, port: RdmaPort, port_info: PortInfo, subject: str
    ) -> Finding:
        source = RegisteredBuffer(port, os.urandom(NBYTES))
        with await self._connections.listener.call(peer, rail, Role.RAIL_TEST) as sock:
            await messages.send(sock, [port_info.nic, port.info, source.pair.name])
            reply = await messages.receive(sock)
            if isinstance(reply, str):
                raise ConnectionError(f"at its end, {reply}")
            name, address, key, checked_by = reply
            await asyncio.to_thread(source.pair.connect, port.path_to(port_info), name)
            write = partial(source.pair.write, source.address, NBYTES, address, key)
            gbps = await asyncio.to_thread(_measure_gbps, write)
            await messages.send(sock, None)
            if await messages.receive(sock) != zlib.crc32(source.read()):
                return Finding(
                    Severity.FAIL, subject, "the data arrived wrong", _FIX_FOR_WRONG_DATA
                )
        expected = min(port.hca.gbps, port_info.gbps)
        return _rate_finding(subject, gbps, expected, f"checked by {checked_by}")

    async def _serve(self, sock: socket.socket, process_id: int, subject: int) -> None:
        """Serves one test. A TCP test's request is None, and an RDMA test's names the ports."""
        request = await messages.receive(sock)
        if request is None:
            await messages.send(sock, await _drain(sock))
            return
        nic, port_info, name = request
        try:
            target = await asyncio.to_thread(
                make_target,
                self._pyverbs,
                self._rdma.ports[nic],
                msgspec.convert(port_info, PortInfo),
                name,
            )
        except (OSError, Unusable) as error:
            await messages.send(sock, str(error))
            return
        await messages.send(sock, [target.name, target.address, target.key, target.checked_by])
        await messages.receive(sock)
        await messages.send(sock, zlib.crc32(target.read()))


async def _run_test(subject: str, fix: str, test: Callable[[str], Awaitable[Finding]]) -> Finding:
    try:
        return await asyncio.wait_for(test(subject), _TIMEOUT_SECONDS)
    except Unusable as why:
        return finding_from_problem(Severity.FAIL, subject, why)
    except OSError as error:
        return Finding(Severity.FAIL, subject, error.strerror or error_text(error), fix)


async def _drain(sock: socket.socket) -> tuple[int, int]:
    """Reads to the end. Returns the number of bytes, and the checksum of the last `NBYTES`."""
    loop = asyncio.get_running_loop()
    ring = memoryview(bytearray(NBYTES))
    total = 0
    while got := await loop.sock_recv_into(sock, ring[total % NBYTES :]):
        total += got
    return total, zlib.crc32(ring)


def _test_device_memory(port: RdmaPort, buffers: Buffers) -> Finding:
    """Writes to device memory and back through a port.

    A registration can succeed where transfers do not, as when PCI ACS is on.
    """
    subject = f"device memory through {port.hca.name}"
    data = os.urandom(NBYTES)
    host = buffers.staging
    device = buffers.direct_staging
    ctypes.memmove(host, data + bytes(NBYTES), 2 * NBYTES)
    fix = "turn off PCI ACS and set the IOMMU to passthrough, or set HETCCL_GDR_LEVEL=LOC"

    def copy(dst: int, src: int) -> float:
        return _measure_gbps(port.loopback_write(dst, src, NBYTES))

    try:
        gbps = min(copy(device, host), copy(host + NBYTES, device))
    except OSError as error:
        return Finding(Severity.FAIL, subject, error.strerror or str(error), fix)
    if ctypes.string_at(host + NBYTES, NBYTES) != data:
        return Finding(Severity.FAIL, subject, "the data came back wrong", fix)
    return _rate_finding(subject, gbps, port.hca.gbps, "there and back, checked")


def _measure_gbps(write: Callable[[int, float], None]) -> float:
    """Doubles the number of writes until they take long enough to time, or credits run out."""
    writes = 1
    while True:
        start = time.perf_counter()
        write(writes, _TIMEOUT_SECONDS)
        seconds = time.perf_counter() - start
        if seconds > _TEST_SECONDS / 2 or 4 * writes > verbs().MAX_WRITES:
            return _gbps(writes, seconds)
        writes *= 2


def _gbps(writes: int, seconds: float) -> float:
    return 8e-9 * writes * NBYTES / seconds


def _rate_finding(subject: str, gbps: float, expected: float, how: str) -> Finding:
    text = f"{gbps:.3g} Gb/s of {expected:g}, {how}"
    if gbps >= _SLOW_FRACTION * expected:
        return Finding(Severity.OK, subject, text, gbps=gbps)
    fix = "look for other traffic, a narrow PCI link (lspci -vv) or errors on the cable"
    return Finding(Severity.WARN, subject, text, fix, gbps)
