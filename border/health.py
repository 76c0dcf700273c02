"""Assesses a rail's health from readings taken over time. Nothing here has a clock or a socket."""

from enum import StrEnum
from typing import NamedTuple

import msgspec

from hetccl.border.structs import NamedStruct

FIRST_BACKOFF_SECONDS = 3.0
"""How long a rail stays out of use once it works again after its first failure."""
MAX_BACKOFF_SECONDS = 300.0
FAILURE_DECAY_SECONDS = 300.0
"""Each such period without a failure takes one off a rail's count of recent failures."""

_MAX_ERRORS_A_SECOND = 100  # More signal errors than this on a port count as a failure.
_MAX_LOSS = 0.01  # A rail that loses a larger fraction of its packets is degraded.
_MIN_RELATIVE_SPEED = 0.5  # So is one that is slower than this, relative to the best rail.
# Loss and speed are assessed only once a rail has carried this many packets or bytes.
_MIN_PACKETS = 1000
_MIN_BYTES = 4 << 20


class RailStatus(StrEnum):
    """Whether a rail is in use, from best to worst."""

    UP = "up"
    DEGRADED = "degraded"
    """The rail is in use, but is slow or loses packets."""
    DOWN = "down"
    """The rail is broken, or is still kept out of use after a failure."""


class RailReport(NamedStruct, frozen=True):
    """One rail of one link, as one end sees it. It is stored in flight records."""

    process_id: int = msgspec.field(name="node")
    """The peer's process id."""
    host: str
    """The peer's host."""
    local_nic: str
    remote_nic: str
    transport: str
    state: RailStatus
    reason: str
    sent: int
    resent: int
    """The bytes that the rail carried in place of another rail, or of an earlier connection."""
    rate: float
    """The bytes a second that the rail moves while it is busy, or 0 until that is known."""
    failures: int
    corrupted: int = 0
    """The frames that arrived on the rail, failed their checksums, and were sent again."""


class Reading(NamedTuple):
    """A rail's state at one moment. The counts only grow, unless they are reset."""

    time: float = 0
    fault: str = ""
    """Why the rail does not work now, or empty if it does."""
    failures: int = 0
    """The number of failures, including those that began and ended between two readings."""
    errors: int = 0
    """The number of signal errors on the rail's port."""
    packets: int = 0
    lost: int = 0
    sent: int = 0
    relative_speed: float = 1
    """The rail's rate as a fraction of the best similar rail's, each scaled by its NIC's speed."""


class Health(NamedTuple):
    """The assessment of a rail, and what the next assessment needs to remember."""

    state: RailStatus = RailStatus.UP
    reason: str = ""
    recent_failures: int = 0
    backoff_until: float = 0
    reading: Reading = Reading()
    """The latest reading."""
    traffic_problem: str = ""
    """What was wrong with the rail's loss or speed when they were last assessed, if anything."""
    baseline: Reading = Reading()
    """The reading at which loss and speed were last assessed."""


def assess(previous: Health, now: Reading) -> Health:
    """Return a rail's health after a new reading.

    A rail is down while it is broken, and then for a backoff that doubles with each failure. Only
    a failure takes it down. Loss and slowness may be congestion, which the striping allows for.
    """
    last = previous.reading if previous.reading.time else now._replace(fault="")
    errors = now.errors - last.errors
    is_noisy = errors > _MAX_ERRORS_A_SECOND * max(1, now.time - last.time)
    broke = not last.fault and bool(now.fault or now.failures > last.failures)
    # A burst of errors is one failure, however many readings it spans.
    failed = broke or (is_noisy and previous.state is not RailStatus.DOWN)
    health = _assess_traffic(previous._replace(reading=now), now)
    if failed:
        expired = int(max(0, now.time - previous.backoff_until) / FAILURE_DECAY_SECONDS)
        health = health._replace(recent_failures=max(0, previous.recent_failures - expired) + 1)
    if now.fault:
        return health._replace(state=RailStatus.DOWN, reason=now.fault)
    if last.fault:
        return _back_off(health, last.fault)
    if is_noisy:
        return _back_off(health, f"its port had {errors} errors")
    if failed:
        return _back_off(health, "it was interrupted")
    if now.time < previous.backoff_until:
        return health
    problem = f"its port had {errors} new errors" if errors > 0 else health.traffic_problem
    return health._replace(state=RailStatus.DEGRADED if problem else RailStatus.UP, reason=problem)


def _back_off(health: Health, cause: str) -> Health:
    """Keep a rail that works again out of use for a while, from its latest reading on."""
    failures = health.recent_failures
    seconds = min(FIRST_BACKOFF_SECONDS * 2 ** min(failures - 1, 30), MAX_BACKOFF_SECONDS)
    return health._replace(
        state=RailStatus.DOWN,
        reason=f"{cause}; it works again, and rests for {seconds:g} s after failure {failures}",
        backoff_until=health.reading.time + seconds,
    )


def _assess_traffic(health: Health, now: Reading) -> Health:
    before = health.baseline
    packets = now.packets - before.packets
    lost = now.lost - before.lost
    if now.fault or packets < 0:  # The rail's next connections count from zero.
        return health._replace(traffic_problem="", baseline=now)
    if packets < _MIN_PACKETS and now.sent - before.sent < _MIN_BYTES:
        return health
    if lost > _MAX_LOSS * max(packets, _MIN_PACKETS):
        problem = f"{lost / max(packets, lost):.0%} of its packets are sent again"
    elif now.relative_speed < _MIN_RELATIVE_SPEED:
        problem = f"it has {now.relative_speed:.0%} of another rail's speed"
    else:
        problem = ""
    return health._replace(traffic_problem=problem, baseline=now)
