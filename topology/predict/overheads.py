"""What a device's steps cost besides their own work: the host's enqueueing, flags and events."""

from typing import NamedTuple

from hetccl.engine.program import (
    OnSecondStream,
    StreamStep,
    WaitFlag,
    WaitStream,
    WriteFlag,
    calls_of,
    compile_for_device,
)
from hetccl.engine.schedule import Combine, Decode, Encode, Exchange, Schedule, VendorCall

# The host's seconds for one call. docs/reference/planner.md has their sources.
_LIBRARY_CALL = 10e-6
_ELEMENTWISE_CALL = 30e-6
_RUNTIME_CALL = 3e-6


class Overhead(NamedTuple):
    """The overheads of one step."""

    enqueued_at: float = 0
    """The seconds after which the host has enqueued it, and all that comes before it."""
    waits: int = 0
    """The number of flags and events that the device waits for just before it."""
    signals: int = 0
    """The number of flags that the device writes just after it."""


def overheads(schedule: Schedule) -> list[Overhead]:
    """Returns each step's overheads, as the compiled schedule has them. The engine's have none."""
    found = [Overhead()] * len(schedule.steps)
    device_steps = [index for index, step in enumerate(schedule.steps) if step.on_device]
    if not device_steps:
        return found
    upcoming = iter(device_steps)
    index, waits, now = 0, 0, 0.0
    for step in compile_for_device(schedule, "").stream:
        now += _host_seconds(step)
        if isinstance(step, WaitFlag | WaitStream):
            waits += 1
        elif isinstance(step, WriteFlag):
            found[index] = found[index]._replace(signals=found[index].signals + 1)
        else:
            index = next(upcoming)
            found[index] = Overhead(now, waits)
            waits = 0
    # The launch ends with its last waits, and one more flag.
    found[index] = found[index]._replace(signals=found[index].signals + waits + 1)
    return found


def _host_seconds(step: StreamStep) -> float:
    if isinstance(step, OnSecondStream):
        return _host_seconds(step.action)
    if isinstance(step, VendorCall):
        return _LIBRARY_CALL
    if isinstance(step, Exchange):
        return _LIBRARY_CALL + _RUNTIME_CALL * calls_of(step) if calls_of(step) else 0
    is_elementwise = isinstance(step, Combine | Encode | Decode)
    return calls_of(step) * (_ELEMENTWISE_CALL if is_elementwise else _RUNTIME_CALL)
