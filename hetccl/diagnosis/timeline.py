"""Times each step of a schedule as the engine saw it, and writes that as a trace for Perfetto.

An empty step, a marker, is put behind every real one, and the engine notes when each marker becomes
ready. Behind a device's step, that needs only a signal on the stream, and no vendor's profiler.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hetccl.engine.schedule import (
    Action,
    Combine,
    Copy,
    Decode,
    Encode,
    Exchange,
    Primitive,
    Pull,
    Recv,
    Region,
    Schedule,
    ScheduleStep,
    Send,
    Space,
    VendorCall,
    footprint,
)

FORMAT = 1
TRACKS = ("collective", "1 collect in the island", "2 cross the border", "3 spread in the island")
"""The name of each stage's track, indexed by stage."""
_COLLECT, _CROSS, _SPREAD = 1, 2, 3
_EMPTY = Region(Space.STAGING, 0, 0)
_TRACKS_A_STAGE = 1000  # Each stage of each rank has this many track ids.


class TraceEvent(NamedTuple):
    """One step of a schedule, as it ran on one rank."""

    stage: int
    name: str
    began: float
    ended: float
    nbytes: int


def with_markers(schedule: Schedule, apart: bool) -> Schedule:
    """Return the schedule with a marker for each step.

    A device that runs `apart` may start only after the engine has finished, so the engine must not
    wait for it. Its steps are then timed only if a step on the host waits for them anyway.
    """
    steps = schedule.steps
    awaited_by_host = {index for step in steps if not step.on_device for index in step.after}
    markers = []
    for index, step in enumerate(steps):
        is_timed = not (apart and step.on_device) or index in awaited_by_host
        after = (index,) if is_timed else ()
        markers.append(ScheduleStep(Copy(_EMPTY, _EMPTY), after, on_device=False))
    return dataclasses.replace(schedule, steps=(*steps, *markers))


def spans(schedule: Schedule, start: float, marked: Sequence[float]) -> Iterator[TraceEvent]:
    """Yield an event for each step that moved data, given the times of the markers.

    A step begins when the last step that it waits for ends. A receive is shown as only its arrival.
    """
    ends = marked[len(marked) - len(schedule.steps) :]
    stream_free = {False: start, True: start}
    for step, ended in zip(schedule.steps, ends, strict=True):
        stream = schedule.is_on_second_stream(step.action)
        earliest = stream_free[stream] if step.on_device else start
        began = max([earliest, *(ends[index] for index in step.after)])
        if step.on_device:
            stream_free[stream] = ended
        nbytes = _nbytes(step.action)
        if nbytes and ended >= start:
            began = ended if isinstance(step.action, Recv) else min(began, ended)
            stage, name = _describe(step.action)
            yield TraceEvent(stage, name, began, ended, nbytes)


def _nbytes(action: Action) -> int:
    """Return the larger of the numbers of bytes that an action reads and writes."""
    if isinstance(action, VendorCall):
        return max(action.src.nbytes, action.dst.nbytes)
    return max(sum(region.nbytes for region in side) for side in footprint(action))


def _describe(action: Action) -> tuple[int, str]:
    """Return an action's stage and its name."""
    read_regions, written_regions = footprint(action)
    reads = {region.space for region in read_regions}
    writes = {region.space for region in written_regions}
    match action:
        case Send(peer):
            return _CROSS, f"send to rank {peer}"
        case Recv(peer) | Pull(_, peer):
            return _CROSS, f"{type(action).__name__.lower()} from rank {peer}"
        case VendorCall(primitive) if action.on_border:
            return _CROSS, f"{primitive.value} on the border"
        case Exchange(on_border=True):
            return _CROSS, "exchange on the border"
        case VendorCall(primitive):
            spreads = primitive in (Primitive.ALL_GATHER, Primitive.BROADCAST)
            stage = _SPREAD if spreads else _COLLECT
            return stage, primitive.value
        case Exchange():
            stage = _SPREAD if Space.OUTPUT in writes else _COLLECT
            return stage, "exchange"
        case Combine(_, sources) if len(sources) > 1:
            return _CROSS, "reduce"
        case Encode() | Decode():
            return _CROSS, type(action).__name__.lower()
    if Space.STAGING in writes:
        return _CROSS, "copy to staging"
    if Space.STAGING in reads:
        return _CROSS, "copy from staging"
    if Space.INPUT in reads:
        stage = _COLLECT
    elif Space.OUTPUT in writes:
        stage = _SPREAD
    else:
        stage = _CROSS
    return stage, type(action).__name__.lower()


def chrome_trace(titles: Sequence[str], ranks: Sequence[Sequence[TraceEvent]]) -> dict[str, Any]:
    """Return the ranks' events in Chrome's trace format.

    Each rank is a process, and each stage has as many tracks as it has steps running at once.
    """
    events = []
    for rank, (title, rank_events) in enumerate(zip(titles, ranks, strict=True)):
        pid = rank + 1
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        busy_until: list[list[float]] = [[] for _ in TRACKS]  # By stage, and then by track.
        for event in sorted(rank_events, key=lambda event: event.began):
            tracks = busy_until[event.stage]
            stage_name = TRACKS[event.stage]
            free = (track for track, until in enumerate(tracks) if until <= event.began)
            track = next(free, len(tracks))
            first_tid = (rank * len(TRACKS) + event.stage + 1) * _TRACKS_A_STAGE
            ids = {"pid": pid, "tid": first_tid + track}
            if track == len(tracks):
                tracks.append(event.ended)
                events.append(
                    {"ph": "M", "name": "thread_name", **ids, "args": {"name": stage_name}}
                )
            else:
                tracks[track] = event.ended
            start = round(event.began * 1e6)
            stop = round(event.ended * 1e6)
            timing = {"ph": "X", "ts": start, "dur": stop - start}
            args = {"bytes": event.nbytes}
            events.append({"name": event.name, "cat": stage_name, **ids, **timing, "args": args})
    return {"traceEvents": events, "otherData": {"format": FORMAT}}
