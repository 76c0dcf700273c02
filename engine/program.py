"""Splits a schedule into a native program for the engine and a list of steps for a device's stream.

The two meet only through a pair of flags, which are counters in pinned memory. The stream writes a
value to one when the engine may go on (`WriteFlag`), and waits until the engine has written a value
to the other (`WaitFlag`).
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hetccl.engine import _native
from hetccl.engine.compression import Compression
from hetccl.engine.datatypes import Op, Reduction
from hetccl.engine.schedule import (
    NOTHING,
    Action,
    Await,
    Combine,
    ConsistencyCheck,
    Copy,
    Decode,
    Encode,
    Exchange,
    Fence,
    Recv,
    Region,
    Schedule,
    ScheduleStep,
    Send,
    Signal,
    Space,
    VendorCall,
    footprint,
)


class Cell(NamedTuple):
    """A place on a `cpu` island's shared-memory segment: one of the lanes of a member's slot."""

    member: int
    lane: int


class Take(NamedTuple):
    """Copy one source, or reduce several, to `dst`."""

    dst: Region
    sources: list[Cell | Region]


class Phase(NamedTuple):
    """Every member puts regions in the lanes of its slot, and then takes from the others'."""

    puts: dict[int, Region]
    takes: list[Take]
    how: Reduction | None = None


class ShmCollective(NamedTuple):
    """A collective in shared memory, which takes its regions through all phases piece by piece."""

    phases: list[Phase]
    pairwise: bool = False
    """Whether a slot has a lane for each member, which only that one reads, or one for all."""


class WaitFlag(NamedTuple):
    """The stream waits until the engine has written this flag value."""

    value: int


class WriteFlag(NamedTuple):
    """The stream writes this flag value, which the engine waits for."""

    value: int


class WaitStream(NamedTuple):
    """One of a schedule's two streams waits for all that the other has so far."""

    second_waits: bool


class OnSecondStream(NamedTuple):
    action: Action


StreamStep = Action | WaitFlag | WriteFlag | WaitStream | OnSecondStream


@dataclass(slots=True)
class Compiled:
    """A schedule that is ready to run: the engine's program and the stream's steps."""

    program: _native.Program
    stream: tuple[StreamStep, ...] = ()
    span: int = 0
    """The flag value that the stream must write after all its steps."""
    direct: bool = False
    """Whether its staging is in device memory."""
    scratch_bytes: int = 0
    staging_bytes: int = 0
    replay: Callable[..., None] | None = None
    """Enqueues its steps, once they have been recorded."""

    @property
    def calls(self) -> int:
        """The number of calls of the vendor's library and runtime in one run on a device."""
        return _CALLS_AROUND + sum(map(calls_of, self.stream))


# Every run also makes calls to choose the device, refuse a capture, order the stream after the
# caller's (2), write the last flag value, record the end, and order the caller's stream after that.
_CALLS_AROUND = 7


def calls_of(step: StreamStep) -> int:
    """The number of calls of the vendor's library and runtime that enqueue a step."""
    match step:
        case OnSecondStream(action):
            return calls_of(action)
        case WaitStream():
            return 2  # An event is recorded, and waited for.
        case Combine():
            divisions = 0 if step.divisor == 1 else 1
            return len(step.sources) - 1 + divisions
        case Encode() | Decode() if step.codec.compression is Compression.INT8:
            return 13 if isinstance(step, Encode) else 9
        case Exchange(sends, recvs):
            transfers = len(sends) + len(recvs)
            return transfers + 2 if transfers else 0  # Two calls open and close the batch.
        case Fence():
            return 0
    return 1


class ShmPlan(NamedTuple):
    """How a `cpu` island runs the vendor calls of a schedule in shared memory."""

    lower: Callable[[VendorCall | Exchange], ShmCollective]
    members: int
    is_whole_group: bool


def compile_for_host(schedule: Schedule, signature: str, shm: ShmPlan) -> Compiled:
    program = _native.Program(signature, schedule.scratch_bytes)
    # Every shared-memory collective compares signatures. So if the segment holds the whole group,
    # it also serves as the consistency check.
    is_checked_anyway = not schedule.peers() and any(
        isinstance(step.action, VendorCall | Exchange) for step in schedule.steps
    )
    placed: list[list[int]] = []
    last_collective: list[int] = []
    for action, after, _ in schedule.steps:
        waits = [index for earlier in after for index in placed[earlier]]
        if isinstance(action, VendorCall | Exchange):
            collectives = [shm.lower(action)]
        elif isinstance(action, ConsistencyCheck) and shm.is_whole_group:
            collectives = [] if is_checked_anyway else [ShmCollective([Phase({}, [])])]
        else:
            placed.append([_add(program, action, waits)])
            continue
        for phases, pairwise in collectives:
            native = [_phase(phase, shm.members) for phase in phases]
            waits = [program.add_shm_collective(pairwise, native, waits + last_collective)]
            last_collective = waits
        placed.append(waits)
    return Compiled(program)


def compile_for_device(schedule: Schedule, signature: str, detached: bool = False) -> Compiled:
    """Split a schedule between the engine and the stream.

    Each of the two ends by waiting for the other, unless they are `detached`.
    """
    split = _Split(schedule, signature)
    for index, step in enumerate(schedule.steps):
        if step.on_device:
            split.add_device_step(index, step)
        else:
            split.add_engine_step(index, step)
    split.join_streams()
    if not detached:
        split.make_both_wait()
    return Compiled(
        split.program,
        tuple(split.stream),
        span=len(split.stream) + 1,
        scratch_bytes=schedule.scratch_bytes,
        staging_bytes=schedule.staging_bytes,
    )


class _Split:
    """The two halves of a schedule, as they grow. Only the first stream touches the flags."""

    def __init__(self, schedule: Schedule, signature: str) -> None:
        self.program = _native.Program(signature, 0)
        self.stream: list[StreamStep] = []
        self._schedule = schedule
        self._watched = {i for step in schedule.steps if not step.on_device for i in step.after}
        self._placed: dict[int, int] = {}
        """By step of the schedule, the step of the program that ends with it."""
        self._unawaited: set[int] = set()
        """The engine's steps on staging that the stream has not waited for."""
        self._unjoined: set[int] = set()
        """The second stream's steps that the first has not waited for."""
        if schedule.overlaps_calls:
            self.stream.append(WaitStream(second_waits=True))
        # Flag value 0 is the previous operation's last, after which the staging buffers are ours.
        self._start = self.program.add_await(0, [])
        self._last_await = self._last_release = self._start

    def add_device_step(self, index: int, step: ScheduleStep) -> None:
        self._wait_for_engine(self._unawaited.intersection(step.after))
        if self._schedule.is_on_second_stream(step.action):
            earlier = (self._schedule.steps[each].action for each in step.after)
            if not all(map(self._schedule.is_on_second_stream, earlier)):
                self.stream.append(WaitStream(second_waits=True))
            self.stream.append(OnSecondStream(step.action))
            self._unjoined.add(index)
            return
        if self._unjoined.intersection(step.after):
            self.join_streams()
        self.stream.append(step.action)
        self._tell_engine({index})

    def add_engine_step(self, index: int, step: ScheduleStep) -> None:
        action, after, _ = step
        if self._unjoined.intersection(after):
            self.join_streams()
        waits = [self._placed[earlier] for earlier in after]
        if isinstance(action, Await) or any(r.nbytes for side in footprint(action) for r in side):
            self._unawaited.add(index)
            waits.append(self._start)
        self._placed[index] = _add(self.program, action, waits)

    def join_streams(self) -> None:
        if self._unjoined:
            self.stream.append(WaitStream(second_waits=False))
            self._tell_engine(self._unjoined)
            self._unjoined = set()

    def make_both_wait(self) -> None:
        self._wait_for_engine(set(self._unawaited))
        self.program.add_await(len(self.stream) + 1, [self._last_await])

    def _wait_for_engine(self, steps: set[int]) -> None:
        if steps:
            value = len(self.stream) + 1
            self.stream.append(WaitFlag(value))
            after = [self._last_release, *(self._placed[step] for step in steps)]
            self._last_release = self.program.add_release(value, after)
            self._unawaited -= steps

    def _tell_engine(self, finished: set[int]) -> None:
        if watched := self._watched & finished:
            value = len(self.stream) + 1
            self.stream.append(WriteFlag(value))
            self._last_await = self.program.add_await(value, [self._last_await])
            self._placed.update(dict.fromkeys(watched, self._last_await))


@functools.lru_cache(512)
def consistency_program(signature: str) -> _native.Program:
    """A program that only checks that all ranks run one with the same signature."""
    program = _native.Program(signature, 0)
    program.add_consistency_check(0, [])
    return program


@functools.cache
def probe_program() -> _native.Program:
    """A program that waits for any rank's message, and writes that rank as 32 bits of output."""
    program = _native.Program("a receive from any source", 0)
    program.add_probe(Region(Space.OUTPUT, 0, 4), [])
    return program


def _add(program: _native.Program, action: Action, after: Sequence[int]) -> int:
    match action:
        case Send(peer, tag, region, claim) | Recv(peer, tag, region, claim):
            return program.add_message(isinstance(action, Send), peer, tag, region, claim, after)
        case Signal(peer, tag, claim) | Await(peer, tag, claim):
            return program.add_message(isinstance(action, Signal), peer, tag, NOTHING, claim, after)
        case Copy(dst, src):
            return program.add_combine(dst, [src], _kernel(None, 1), after)
        case Combine(dst, sources, how, divisor):
            return program.add_combine(dst, sources, _kernel(how, divisor), after)
        case Encode(encoded, plain, codec) | Decode(plain, encoded, codec):
            compression = _native.KernelCompression[codec.compression.value]
            kinds = compression, _native.KernelType[codec.dtype.name]
            return program.add_convert(isinstance(action, Encode), plain, encoded, *kinds, after)
        case ConsistencyCheck(round):
            return program.add_consistency_check(round, after)
    raise ValueError(f"the engine cannot run {action}")


def _phase(phase: Phase, members: int) -> "_native._Phase":
    puts, takes, how = phase
    divisor = members if how and how.op is Op.AVG else 1
    return list(puts.items()), takes, _kernel(how, divisor)


def _kernel(how: Reduction | None, divisor: float) -> _native.KernelReduction:
    if how is None:
        return _native.KernelReduction(_native.KernelType.uint8, _native.KernelOp.sum, 1)
    op = Op.SUM if how.op is Op.AVG else how.op
    return _native.KernelReduction(
        _native.KernelType[how.dtype.name], _native.KernelOp[op.value], divisor
    )
