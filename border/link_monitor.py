"""Monitors one link for as long as it lasts: assesses its rails, and reconnects broken ones."""

import asyncio
import contextlib
import logging
import math
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Self

import msgspec

from hetccl.border.health import Health, RailReport, RailStatus, Reading, assess
from hetccl.border.rdma.counters import PortStatus
from hetccl.border.tcp.mtu import BlackHole
from hetccl.engine._native import EXCLUDED, Link, RailState

_log = logging.getLogger("hetccl")
# The time between polls, and between attempts to reconnect.
_SLOW_POLL_SECONDS = 2.0
_FAST_POLL_SECONDS = 0.2
# A peer's death looks like a reset at first. Polling this much later tells the two apart.
_SETTLE_SECONDS = 0.05

_Gbps = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
_MirroredRail = tuple[str, str, str, _Gbps]


class Tier(IntEnum):
    """A rail's priority. A rail is used only while none of a lower tier works."""

    FIRST = 0
    SPARE = 1
    EXCLUDED = EXCLUDED
    """The rail is down. The link prefers TCP to it, for all data that TCP can carry."""


@dataclass
class MonitoredRail:
    """What a link's monitor knows of one rail."""

    transport: str
    local_nic: str
    remote_nic: str
    gbps: float
    tier: Tier = Tier.FIRST
    reconnect: Callable[[], Awaitable[None]] | None = None
    """Tries once to reconnect, and may raise `OSError`. Only the end that dialled has this."""
    port_status: Callable[[], PortStatus] = PortStatus
    """Reads the rail's RDMA port. The default, for other transports, reports no problem."""
    health: Health = field(default_factory=Health)
    cause: str = ""
    """What the latest attempt to reconnect has shown to be wrong with the path, if anything."""

    @property
    def mirrored(self) -> _MirroredRail:
        """The rail as the other end sees it, to be sent to that end's `from_peer`."""
        return self.transport, self.remote_nic, self.local_nic, self.gbps

    @classmethod
    def from_peer(cls, mirrored: object) -> Self:
        """Build this end's rail from the peer's `mirrored`. Raises `msgspec.ValidationError`."""
        transport, local_nic, remote_nic, gbps = msgspec.convert(mirrored, _MirroredRail)
        return cls(transport, local_nic, remote_nic, gbps)

    def __str__(self) -> str:
        return f"{self.local_nic} to {self.remote_nic} ({self.transport})"


class LinkMonitor:
    """Polls a link's rails, and tells the engine which of them to use.

    It cuts the link once no usable rail has reached the peer for `outage_seconds`.
    """

    def __init__(self, link: Link, process_id: int, host: str, outage_seconds: float) -> None:
        self.link = link
        self.process_id = process_id
        self.host = host
        self.rails: list[MonitoredRail] = []
        """The link's rails, in the engine's order."""
        self.round_trip = 0.0
        """The seconds that the kernel measured when the link opened, or 0."""
        self.push_credit = 0
        """The bytes that the peer may send over this link before their receives are posted."""
        self.on_rdma_change: Callable[[], None] = lambda: None
        """This is called when the last RDMA rail fails, and when the first one returns."""
        self._outage_seconds = outage_seconds
        self._has_rdma = True
        self._woken = asyncio.Event()
        self._reconnecting: dict[int, asyncio.Task[None]] = {}
        self._outage_began = math.inf

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Poll until the link closes."""
        try:
            while self.link.up:
                states = self.link.rails()
                if not states:
                    break
                self._poll(states)
                any_down = any(rail.health.state is RailStatus.DOWN for rail in self.rails)
                interval = _FAST_POLL_SECONDS if any_down else _SLOW_POLL_SECONDS
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(interval):
                        await self._woken.wait()
                    await asyncio.sleep(_SETTLE_SECONDS)
                self._woken.clear()
        finally:
            for task in self._reconnecting.values():
                task.cancel()

    def reports(self) -> list[RailReport]:
        """Report on each rail as it is now. Any thread may call this."""
        reports = []
        for rail, state, reading in self._read(self.link.rails()):
            previous = rail.health
            health = assess(previous, reading)
            if previous.state is RailStatus.DOWN and health.state is not RailStatus.DOWN:
                health = previous  # The rail carries nothing until the next poll puts it back.
            report = RailReport(
                process_id=self.process_id,
                host=self.host,
                local_nic=rail.local_nic,
                remote_nic=rail.remote_nic,
                transport=rail.transport,
                state=health.state,
                reason=health.reason,
                sent=state.sent + state.eager,
                resent=state.resent,
                rate=state.rate,
                failures=state.failures,
                corrupted=state.corrupted,
            )
            reports.append(report)
        return reports

    def is_broken(self, index: int) -> bool:
        states = self.link.rails()  # A link that has closed has none.
        return index < len(states) and bool(states[index].fault)

    def _read(
        self, states: Sequence[RailState]
    ) -> Iterator[tuple[MonitoredRail, RailState, Reading]]:
        pairs = list(zip(self.rails, states, strict=False))
        best_speed: dict[tuple[str, int], float] = defaultdict(float)
        for rail, state in pairs:
            kind = rail.transport, state.tier
            best_speed[kind] = max(best_speed[kind], state.rate / rail.gbps)
        for rail, state in pairs:
            port = rail.port_status()
            relative_speed = 1.0
            if state.rate:
                relative_speed = state.rate / rail.gbps / best_speed[rail.transport, state.tier]
            reading = Reading(
                time=time.monotonic(),
                fault=port.fault or state.fault,
                failures=state.failures + port.flaps,
                errors=port.errors,
                packets=state.packets,
                lost=state.lost,
                sent=state.sent,
                relative_speed=relative_speed,
            )
            yield rail, state, reading

    def _poll(self, states: Sequence[RailState]) -> None:
        for index, (rail, state, reading) in enumerate(self._read(states)):
            previous = rail.health
            health = assess(previous, reading)
            tier = Tier.EXCLUDED if health.state is RailStatus.DOWN else rail.tier
            if tier != state.tier:
                self.link.set_tier(index, tier)
            rail.health = health
            if health.state is not previous.state:
                self._log_change(rail, previous.state)
            if reading.fault and not state.fault:
                self.link.set_fault(index, reading.fault)
            if reading.fault and rail.reconnect and index not in self._reconnecting:
                task = asyncio.create_task(self._reconnect(index, rail.reconnect))
                self._reconnecting[index] = task
        self._notify_if_rdma_changed()
        self._cut_if_unreachable()

    def _log_change(self, rail: MonitoredRail, previous: RailStatus) -> None:
        health = rail.health
        level = logging.WARNING if RailStatus.DOWN in (previous, health.state) else logging.INFO
        status = f"{health.state}: {health.reason}" if health.reason else health.state
        _log.log(level, "the rail from %s on %s is %s", rail, self.host, status)

    def _notify_if_rdma_changed(self) -> None:
        rdma_rails = [rail for rail in self.rails if rail.transport == "rdma"]
        has_rdma = any(rail.health.state is not RailStatus.DOWN for rail in rdma_rails)
        if rdma_rails and has_rdma != self._has_rdma:
            self._has_rdma = has_rdma
            self.on_rdma_change()

    async def _reconnect(self, index: int, attempt: Callable[[], Awaitable[None]]) -> None:
        start = time.monotonic()
        try:
            while self.is_broken(index):
                rail = self.rails[index]
                try:
                    await attempt()
                    rail.cause = ""
                except OSError as error:
                    rail.cause = str(error) if isinstance(error, BlackHole) else ""
                    _log.debug("cannot reconnect %s yet: %r", rail, error)
                is_recent = time.monotonic() < start + self._outage_seconds
                await asyncio.sleep(_FAST_POLL_SECONDS if is_recent else _SLOW_POLL_SECONDS)
        finally:
            del self._reconnecting[index]

    def _cut_if_unreachable(self) -> None:
        stream_rails = [rail for rail in self.rails if rail.transport != "rdma"]
        if all(rail.health.reading.fault for rail in stream_rails):
            cause = "no path reaches it"
            needed = stream_rails
        elif self.link.needs_failed_transport:
            cause = "no RDMA path reaches it, and TCP cannot carry device memory"
            needed = [rail for rail in self.rails if rail.transport == "rdma"]
        else:
            self._outage_began = math.inf
            return
        self._outage_began = min(self._outage_began, time.monotonic())
        is_overdue = time.monotonic() >= self._outage_began + self._outage_seconds
        if is_overdue and all(rail.health.reading.fault for rail in needed):
            faults = "; ".join(
                f"{rail}: {rail.cause or rail.health.reading.fault}" for rail in needed
            )
            self.link.cut(f"{cause} ({faults}), after {self._outage_seconds:g} s")
