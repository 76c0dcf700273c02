"""Pairs this process's NICs with a peer's, by trying which of them reach each other."""

import asyncio
import ipaddress
import math
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from hetccl.border.dial_errors import Refused
from hetccl.border.tcp.delay import LONG_ROUND_TRIP, sockets_to_fill
from hetccl.border.tcp.mtu import BlackHole
from hetccl.border.tcp.nics import GBPS_A_RANK, Interface
from hetccl.engine.exhaustion import explain_exhaustion

_CONNECT_SECONDS = 10.0
_STRAGGLER_SECONDS = 0.5  # Once one path has answered, the others have this long to.
GBPS_A_SOCKET = 10.0  # Clouds limit one flow to about this.
_MAX_SOCKETS = 8  # For data, on a rail and on a short link. One process cannot fill more.


class Endpoint(NamedTuple):
    """Where a process listens."""

    nic: str
    ip: str
    port: int
    """This port takes only what arrives on the NIC, and answers through the NIC."""
    routed_port: int
    """This port follows the host's routes instead."""
    gbps: float

    @property
    def ranks_to_saturate(self) -> int:
        """The number of ranks needed to saturate the NIC."""
        return math.ceil(self.gbps / GBPS_A_RANK)


class Rail(NamedTuple):
    """A path from a local NIC to a peer's endpoint. With no NICs named, routes decide the path."""

    ip: str
    port: int
    gbps: float
    remote_nic: str = ""
    local_nic: str = ""
    local_ip: str = ""
    bound: bool = False
    """Whether its sockets are tied to the local NIC. Routes alone would use one NIC a subnet."""
    max_sockets: int = _MAX_SOCKETS
    round_trip: float = 0.0
    """The round trip in seconds, or 0 if it has not been measured."""

    @property
    def sockets(self) -> int:
        """The number of data sockets needed to fill this rail."""
        for_rate = math.ceil(self.gbps / GBPS_A_SOCKET)
        for_delay = sockets_to_fill(self.gbps, self.round_trip)
        return min(self.max_sockets, max(for_rate, for_delay))

    async def connect(self) -> socket.socket:
        sock = new_socket(self.ip, self.local_nic if self.bound else "")
        try:
            if self.local_ip:
                sock.bind((self.local_ip, 0))
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(sock, (self.ip, self.port))
        except BaseException:
            sock.close()
            raise
        return sock


Probe = Callable[[Rail], Awaitable[None]]
"""A probe raises `OSError` unless the expected peer answers on the rail."""


def share_sockets(rails: Sequence[Rail], round_trip: float) -> list[Rail]:
    """Size a link's rails for its round trip, within a number of sockets for the whole link."""
    budget = 2 * _MAX_SOCKETS if round_trip >= LONG_ROUND_TRIP else _MAX_SOCKETS
    return [
        rail._replace(
            round_trip=round_trip, max_sockets=min(rail.max_sockets, max(1, budget // len(rails)))
        )
        for rail in rails
    ]


def new_socket(ip: str, device: str) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    sock.setblocking(False)
    if device:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
    return sock


async def find_rails(
    nics: Sequence[Interface], theirs: Sequence[Endpoint], probe: Probe
) -> list[Rail]:
    """Find the rails to a peer, with each NIC in at most one. Raises `ConnectionError` if none.

    Paths inside a subnet are preferred to routed ones.
    """
    in_subnet: list[Rail] = []
    across_subnets: list[Rail] = []
    for nic in nics:
        for address in nic.addresses:
            for end in theirs:
                ip = ipaddress.ip_address(end.ip)
                if ip.version != address.version:
                    continue
                rail = Rail(
                    ip=end.ip,
                    port=end.port,
                    gbps=min(nic.gbps, end.gbps),
                    remote_nic=end.nic,
                    local_nic=nic.name,
                    local_ip=str(address.ip),
                    bound=len(nics) > 1,
                )
                if ip in address.network:
                    in_subnet.append(rail)
                else:
                    across_subnets.append(rail)
    errors: dict[str, BaseException] = {}
    rails = await try_rails(in_subnet, [], probe, errors)
    rails = await try_rails(across_subnets, rails, probe, errors)
    if not rails:
        routed = [
            Rail(end.ip, end.routed_port, end.gbps)
            for end in theirs
            if not isinstance(errors.get(end.ip), TimeoutError | BlackHole)
        ]
        rails = await try_rails(routed, [], probe, errors)
    if not rails:
        raise _summary(errors)
    return rails


def _summary(errors: dict[str, BaseException]) -> OSError:
    """One error for all the addresses that were tried, of the kind that tells the most."""
    for kind in (Refused, BlackHole):
        for ip, error in errors.items():
            if isinstance(error, kind):
                return type(error)(f"{ip}: {error}")
    message = "; ".join(f"{ip}: {error_text(why)}" for ip, why in errors.items())
    if any(isinstance(why, ConnectionRefusedError) for why in errors.values()):
        return ConnectionRefusedError(message)
    return ConnectionError(message)


def error_text(error: BaseException) -> str:
    """Return an error's message. A timeout has none of its own."""
    return str(error) or "no answer"


async def try_rails(
    candidates: list[Rail],
    chosen: list[Rail],
    probe: Probe,
    errors: dict[str, BaseException],
    grace: float | None = _STRAGGLER_SECONDS,
) -> list[Rail]:
    """Return `chosen`, and as many candidates as answer a probe and use NICs that are still free.

    Once there is a rail, each further answer has `grace` seconds to come. Probes that time out by
    themselves need no such limit. Failures are added to `errors`, by address.
    """
    # The fastest come first, and then those that join NICs of the same name.
    candidates = sorted(
        candidates, key=lambda rail: (-rail.gbps, rail.local_nic != rail.remote_nic)
    )
    tasks = {
        asyncio.ensure_future(probe(rail)): rail
        for rail in candidates
        if uses_free_nics(rail, chosen)
    }
    possible = len(_add_disjoint(chosen, tasks.values()))
    found = chosen
    pending = set(tasks)
    try:
        while pending and len(found) < possible:
            timeout = grace if found else None
            done, pending = await asyncio.wait(
                pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                break
            for task in done:
                if error := task.exception():
                    errors[tasks[task].ip] = error
            for error in filter(explain_exhaustion, errors.values()):
                raise error
            answered = (
                rail for task, rail in tasks.items() if task.done() and not task.exception()
            )
            found = _add_disjoint(chosen, answered)
    finally:
        for task in pending:
            task.cancel()
    return found


def uses_free_nics(rail: Rail, chosen: Iterable[Rail]) -> bool:
    return all(
        rail.local_nic != other.local_nic and rail.remote_nic != other.remote_nic
        for other in chosen
    )


def _add_disjoint(chosen: list[Rail], candidates: Iterable[Rail]) -> list[Rail]:
    rails = list(chosen)
    for rail in candidates:
        if uses_free_nics(rail, rails):
            rails.append(rail)
    return rails
