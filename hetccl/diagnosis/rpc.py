"""Sends one request to another process, behind the handshake that its peers use."""

import asyncio
import contextlib
import ipaddress
import socket
import struct
from collections.abc import Iterable
from typing import Any

from hetccl.border import dial_errors, handshake, messages
from hetccl.border.address import PeerAddress
from hetccl.border.handshake import Role
from hetccl.border.tcp.nics import network_id
from hetccl.border.tcp.rails import Rail
from hetccl.diagnosis import formats
from hetccl.diagnosis.records import Peer, Record, Silence, SilenceReason

ANSWER_SECONDS = 2.0
FRAMING = messages.Framing(struct.Struct("<I"), formats.MAX_BYTES)
_MAX_IN_FLIGHT = 32
# If a process's addresses fail in different ways, the first of these reasons is given.
_REASON_PRIORITY = (
    SilenceReason.REFUSED,
    SilenceReason.FROZEN,
    SilenceReason.GONE,
    SilenceReason.UNREACHABLE,
)


class NoAnswer(Exception):
    """A process did not answer a request, for the reason `why`."""

    def __init__(self, why: SilenceReason) -> None:
        self.why = why


class RpcClient:
    """Sends diagnosis requests, a limited number at a time. It needs no link, and opens none."""

    def __init__(self, process_id: int, token: str) -> None:
        self._process_id = process_id
        self._token = token
        self._network = network_id()
        self._in_flight = asyncio.Semaphore(_MAX_IN_FLIGHT)

    async def records(self, peers: Iterable[tuple[Peer, PeerAddress]]) -> list[Record | Silence]:
        """Get each process's record, or the reason that it gave none."""
        return await asyncio.gather(*(self._record(peer, address) for peer, address in peers))

    async def _record(self, peer: Peer, address: PeerAddress) -> Record | Silence:
        try:
            answer = await self.ask(address, {"ask": "record"})
        except NoAnswer as error:
            return Silence(peer, error.why)
        return formats.parse(Record, answer)

    async def ask(self, address: PeerAddress, request: object) -> Any:
        """Send a request and return the answer. Raises `NoAnswer`.

        All the process's endpoints are tried at once, since some rails may be down.
        """
        reasons = {SilenceReason.UNREACHABLE}
        async with self._in_flight:
            attempts = [
                asyncio.ensure_future(self._connect(address, rail, reasons))
                for rail in self._paths(address)
            ]
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    for attempt in asyncio.as_completed(attempts):
                        if sock := await attempt:
                            await messages.send(sock, request, FRAMING)
                            return await messages.receive(sock, FRAMING)
            except TimeoutError:
                pass
            except OSError:
                reasons = {SilenceReason.GONE}
            finally:
                for task in attempts:
                    _cancel_or_close(task)
        raise NoAnswer(min(reasons, key=_REASON_PRIORITY.index))

    def _paths(self, address: PeerAddress) -> list[Rail]:
        if address.network == self._network:
            return [Rail(address.local.ip, address.local.port, address.local.gbps)]
        ends = (end for end in address.endpoints if not ipaddress.ip_address(end.ip).is_loopback)
        return [Rail(end.ip, end.routed_port, end.gbps) for end in ends]

    async def _connect(
        self, address: PeerAddress, rail: Rail, reasons: set[SilenceReason]
    ) -> socket.socket | None:
        """Open a connection, or return `None`.

        It adds to `reasons` what the attempt shows of the process, in case no answer comes.
        """
        key = handshake.make_key(address.secret, self._token)
        with contextlib.ExitStack() as on_error:
            try:
                sock = on_error.enter_context(await rail.connect())
                reasons.add(SilenceReason.FROZEN)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await handshake.dial(
                    sock, key, self._process_id, address.process_id, Role.DIAGNOSIS
                )
            except dial_errors.OtherSecret:
                reasons.discard(SilenceReason.FROZEN)
                reasons.add(SilenceReason.REFUSED)
            except (dial_errors.Refused, ConnectionResetError, BrokenPipeError):
                reasons.discard(SilenceReason.FROZEN)  # Another program has the port.
                reasons.add(SilenceReason.GONE)
            except ConnectionError:
                reasons.add(SilenceReason.GONE)
            except OSError:
                pass
            else:
                on_error.pop_all()
                return sock
        return None


def _cancel_or_close(attempt: asyncio.Task[socket.socket | None]) -> None:
    if not attempt.done():
        attempt.cancel()
    elif not attempt.cancelled():
        sock = attempt.result()
        if sock:
            sock.close()
