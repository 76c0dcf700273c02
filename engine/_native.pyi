from collections.abc import Sequence
from enum import Enum

_Region = tuple[int, int, int]
_After = Sequence[int]

WAIT_FOR_FLAG: int
WRITE_FLAG: int

def flag_token(flag: int, /) -> int: ...
def board_bytes(members: int, slot_bytes: int, /) -> int: ...

class Type(Enum):
    uint8 = ...

class Op(Enum):
    sum = ...

class Reduction:
    def __init__(self, type: Type, op: Op, divisor: float, /) -> None: ...

def reduce(
    how: Reduction, dst: int, sources: Sequence[int], nbytes: int, baseline: bool, /
) -> None: ...

class Program:
    def __init__(self, signature: str, scratch_bytes: int, /) -> None: ...
    def add_message(
        self, sends: bool, peer: int, tag: int, region: _Region, claim: int, after: _After, /
    ) -> int: ...
    def add_combine(
        self, dst: _Region, sources: Sequence[_Region], how: Reduction, after: _After, /
    ) -> int: ...
    def add_pass(
        self,
        lanes: int,
        puts: Sequence[tuple[int, _Region]],
        takes: Sequence[tuple[_Region, Sequence[tuple[int, int] | _Region]]],
        how: Reduction,
        after: _After,
        /,
    ) -> int: ...
    def add_vote(self, round: int, after: _After, /) -> int: ...
    def add_await(self, mark: int, after: _After, /) -> int: ...
    def add_release(self, gate: int, after: _After, /) -> int: ...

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
    parties: list[tuple[bytes, int, list[int]]]

class Operation:
    ended: bool
    failed: bool
    def wait(self, seconds: float, /) -> bool: ...

class Group:
    def submit(
        self,
        program: Program,
        input: int,
        output: int,
        envelope: tuple[int, int, int] | None,
        lease: tuple[int, int, int, int, int] | None,
        will_wait: bool,
        /,
    ) -> Operation: ...
    def fail(self, cause: Cause, detail: str, /) -> None: ...
    def lose(self, rank: int, detail: str, /) -> None: ...
    def failure(self) -> Failure | None: ...
    def close(self) -> None: ...

class Engine:
    @staticmethod
    def start(node: int, arena_bytes: int, scratch_bytes: int, /) -> Engine: ...
    def attach(self, node: int, fd: int, control: bool, /) -> None: ...
    def connected(self, node: int, /) -> bool: ...
    def stop(self) -> None: ...
    def open(
        self,
        *,
        id: int,
        epoch: int,
        rank: int,
        nodes: Sequence[int],
        island: Sequence[int],
        parent: int | None,
        is_root: bool,
        children: Sequence[int],
        board_fd: int,
        slot_bytes: int,
        timeout: float,
    ) -> Group: ...
