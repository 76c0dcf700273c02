from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

_Region = tuple[int, int, int]
_After = Sequence[int]
_Take = tuple[_Region, Sequence[tuple[int, int] | _Region]]
_Phase = tuple[Sequence[tuple[int, _Region]], Sequence[_Take], KernelReduction]
# A socket, which is taken over; a pipe's memory, or -1 for TCP; and whether this end dialled.
_Stream = tuple[int, int, bool]
_Rail = tuple[_Stream, _Stream | None, Sequence[_Stream]]  # Control, lifeline and stripes.

PIPE_BYTES: int
EXCLUDED: int
WAIT_FOR_FLAG: int
WRITE_FLAG: int

class Flag:
    """A 64-bit counter. Whoever reads a value also sees all that was done before its write."""

    value: int
    @staticmethod
    def at(address: int, /) -> Flag: ...

def flag_token(flag: int, /) -> int: ...
def start_callback_thread(set_device: int, device: int, run_next: int, /) -> int: ...

# Returns both addresses, and the pair's array signature if both are dense. Pass None for a side
# that the call lacks.
def array_signature(x: object, out: object, /) -> tuple[int, int, bytes | None]: ...
def shm_bytes(members: int, slot_bytes: int, /) -> int: ...

class KernelType(Enum):
    uint8 = ...

class KernelOp(Enum):
    sum = ...

class KernelCompression(Enum):
    bf16 = 0
    int8 = 1

class KernelReduction:
    def __init__(self, type: KernelType, op: KernelOp, divisor: float, /) -> None: ...

def reduce(
    how: KernelReduction, dst: int, sources: Sequence[int], nbytes: int, baseline: bool, /
) -> None: ...

class Program:
    """The steps that the engine runs for one call. Each `add_` returns the new step's index."""

    def __init__(self, signature: str, scratch_bytes: int, /) -> None: ...
    def add_message(
        self, sends: bool, peer: int, tag: int, region: _Region, claim: int, after: _After, /
    ) -> int: ...
    def add_combine(
        self, dst: _Region, sources: Sequence[_Region], how: KernelReduction, after: _After, /
    ) -> int: ...
    def add_convert(
        self,
        encodes: bool,
        plain: _Region,
        encoded: _Region,
        compression: KernelCompression,
        type: KernelType,
        after: _After,
        /,
    ) -> int: ...
    def add_shm_collective(
        self, pairwise: bool, phases: Sequence[_Phase], after: _After, /
    ) -> int: ...
    def add_consistency_check(self, round: int, after: _After, /) -> int: ...
    # A copy with a new size for each message, which is left out if that is 0. For a message that
    # has no data, it is the size that it states.
    def resized(self, sizes: Sequence[int], /) -> Program: ...
    def add_probe(self, sender: _Region, after: _After, /) -> int: ...
    def add_await(self, value: int, after: _After, /) -> int: ...
    def add_release(self, value: int, after: _After, /) -> int: ...

class Cause(Enum):
    deadline = ...
    mismatch = ...
    claim = ...
    died = ...
    left = ...
    aborted = ...
    vendor = ...

class Failure:
    cause: Cause
    reporter: int
    offered: int
    expected: int
    suspects: list[int]
    signature: bytes
    detail: bytes
    callers: list[tuple[bytes, int, list[int]]]

class Snapshot:
    """A copy of a group's flight recorder."""

    called: int
    failed_at: float | None
    latest: float
    finished: list[tuple[Any, ...]]
    open: list[tuple[Any, ...]]
    totals: list[tuple[int, int, int, float]]

def count_as(program: Program, kind: int, nbytes: int, /) -> None: ...
def keep_timeline(program: Program, /) -> None: ...
def timeline(program: Program, /) -> list[float]: ...

class Operation:
    """One run of a program."""

    ended: bool
    failed: bool
    def wait(self, seconds: float, /) -> bool: ...

class Group:
    """Runs one group's operations on the engine, and fails them all together."""

    def submit(
        self,
        program: Program,
        input: int,
        output: int,
        envelope: tuple[int, int, int] | None,
        flag_range: tuple[int, int, int, int, int] | None,
        will_wait: bool,
        /,
    ) -> Operation: ...
    # Submits and waits. Returns None if the operation succeeded within `seconds`.
    def run(
        self,
        program: Program,
        input: int,
        output: int,
        envelope: tuple[int, int, int] | None,
        seconds: float,
        /,
    ) -> Operation | None: ...
    def fail(self, cause: Cause, detail: str, /) -> None: ...
    def report_unreachable(self, rank: int, detail: str, /) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def failure(self) -> Failure | None: ...
    @property
    def failed(self) -> bool: ...
    def snapshot(self) -> Snapshot: ...
    def direct(self, rank: int, /) -> bool: ...
    def close(self) -> None: ...

class Calls:
    """A recorded list of C function calls, which `run` replays without the GIL."""

    # An argument is the sum of a variable, an entry of the table (each from 1, or 0 for none) and a
    # constant. The call is left out whenever the entry `size` is 0.
    def add(
        self, function: int, arguments: Sequence[tuple[int, int, int]], size: int, /
    ) -> None: ...
    # While the last call that was added answers `in_progress`, `query(handle, &code)` is polled.
    def poll_last(self, in_progress: int, query: int, handle: int, /) -> None: ...
    def stop_if(self, flag: int, /) -> None: ...
    # `on_stop` gets a call's index, its code (0 for function 0 or a set flag), and the values.
    # The last value may be the table.
    def run(
        self, on_stop: Callable[[int, int, Sequence[Any]], None], /, *values: int | Sequence[int]
    ) -> None: ...

class Transport:
    """Moves a link's large messages in place of its streams. `Engine.attach` takes it over."""

class RailState:
    tier: int
    fault: str
    failures: int
    corrupted: int
    sent: int
    eager: int
    resent: int
    packets: int
    lost: int
    rate: float
    busy: float

# The connection to one peer. Once it has broken, it has no rails and its methods do nothing.
class Link:
    up: bool
    needs_failed_transport: bool
    def rails(self) -> list[RailState]: ...
    def reconnect(self, rail: int, streams: _Rail, /) -> None: ...
    def set_tier(self, rail: int, tier: int, /) -> None: ...
    def set_fault(self, rail: int, why: str, /) -> None: ...
    def add_push_credit(self, nbytes: int, /) -> None: ...
    def cut(self, why: str, /) -> None: ...

class Engine:
    """The progress loop of one process, with its groups and links."""

    notes_fd: int
    @staticmethod
    def start(process_id: int, arena_bytes: int, scratch_bytes: int, /) -> Engine: ...
    def attach(
        self,
        process_id: int,
        rails: Sequence[_Rail],
        rdma: Transport | None,
        /,
        checksums: bool = False,
    ) -> Link: ...
    def attached(self, process_id: int, /) -> bool: ...
    def send_note(self, process_id: int, note: str, /) -> None: ...
    def take_notes(self) -> list[tuple[int, bytes]]: ...
    def connected(self, process_id: int, /) -> bool: ...
    def stop(self, outage: float = 0) -> None: ...
    def open(
        self,
        *,
        id: int,
        epoch: int,
        rank: int,
        process_ids: Sequence[int],
        island: Sequence[int],
        parent: int | None,
        is_root: bool,
        children: Sequence[int],
        shm_fd: int,
        slot_bytes: int,
        timeout: float,
    ) -> Group: ...
