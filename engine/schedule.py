"""A schedule: one rank's part of one collective, as plain data.

The same description is run, printed and checked. Ranks are always ranks of the whole group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

from hetccl.engine.compression import Codec
from hetccl.engine.datatypes import Reduction


class Space(IntEnum):
    """The buffer that a region is in. With a device, the first three are device memory."""

    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2
    STAGING = 3  # Between a device and the wire: pinned, or on the direct path device memory.


class Region(NamedTuple):
    space: Space
    offset: int
    nbytes: int

    @property
    def stop(self) -> int:
        return self.offset + self.nbytes

    def part(self, start: int, nbytes: int) -> "Region":
        return Region(self.space, self.offset + start, nbytes)

    def overlaps(self, other: "Region") -> bool:
        start = max(self.offset, other.offset)
        stop = min(self.stop, other.stop)
        return self.space == other.space and start < stop

    def __repr__(self) -> str:
        return f"{self.space.name.lower()}[{self.offset}:{self.stop}]"


NOTHING = Region(Space.SCRATCH, 0, 0)


@dataclass(frozen=True, slots=True)
class Send:
    """Send a region. It is done when `src` may be reused, at the latest when the peer has it."""

    peer: int
    tag: int
    src: Region
    claim: int = 0
    """A size in bytes that both ends state. The group fails if they state different ones."""


@dataclass(frozen=True, slots=True)
class Recv:
    peer: int
    tag: int
    dst: Region
    claim: int = 0


@dataclass(frozen=True, slots=True)
class Signal:
    """A message with no data, for the peer's `Await`."""

    peer: int
    tag: int
    claim: int = 0


@dataclass(frozen=True, slots=True)
class Await:
    """Wait for the peer's `Signal`."""

    peer: int
    tag: int
    claim: int = 0


@dataclass(frozen=True, slots=True)
class Pull:
    """A device copies from the staging of a peer's device."""

    dst: Region
    peer: int
    src: Region


@dataclass(frozen=True, slots=True)
class Copy:
    dst: Region
    src: Region


@dataclass(frozen=True, slots=True)
class Combine:
    """dst = (sources[0] op sources[1] op ...) / divisor. On a device, only the first may be dst."""

    dst: Region
    sources: tuple[Region, ...]
    how: Reduction
    divisor: float = 1


@dataclass(frozen=True, slots=True)
class Encode:
    """Compress `src`. A device's array library spoils `work` for it."""

    dst: Region
    src: Region
    codec: Codec
    work: Region
    seed: int
    """Ranks differ in it, so that they do not round alike."""


@dataclass(frozen=True, slots=True)
class Decode:
    """Restore what `Encode` has made. Every rank gets the same bits from it."""

    dst: Region
    src: Region
    codec: Codec
    work: Region


class Primitive(Enum):
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    BROADCAST = "broadcast"


@dataclass(frozen=True, slots=True)
class VendorCall:
    """A collective of the vendor's library. A side that this rank has no part in is `NOTHING`."""

    primitive: Primitive
    dst: Region
    src: Region
    how: Reduction | None = None
    root: int | None = None
    on_border: bool = False
    """Whether it runs on the rank's border communicator, and not on the island's."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """The vendor's grouped sends and receives. Every rank of the communicator takes this step."""

    sends: tuple[tuple[int, Region], ...]
    recvs: tuple[tuple[int, Region], ...]
    on_border: bool = False


@dataclass(frozen=True, slots=True)
class ConsistencyCheck:
    """Wait until every rank of the group has reached this step with the same signature."""

    round: int = 0


@dataclass(frozen=True, slots=True)
class Fence:
    """Wait until the device has finished what was enqueued before the collective."""


Action = (
    Send
    | Recv
    | Signal
    | Await
    | Pull
    | Copy
    | Combine
    | Encode
    | Decode
    | VendorCall
    | Exchange
    | ConsistencyCheck
    | Fence
)


class ScheduleStep(NamedTuple):
    action: Action
    after: tuple[int, ...]
    """The earlier steps that it waits for, by index."""
    on_device: bool
    """The steps of one stream also run in order. The engine runs the rest once they can run."""


@dataclass(frozen=True)
class Schedule:
    """The steps of one rank in one collective, and the memory that they need."""

    steps: tuple[ScheduleStep, ...]
    scratch_bytes: int
    staging_bytes: int
    needs_direct: bool = False
    """Whether the device computes on the staging, which must then be in device memory."""
    overlaps_calls: bool = False
    """Whether the vendor's calls have a second stream. The schedule is also right on one."""

    def is_on_second_stream(self, action: Action) -> bool:
        return self.overlaps_calls and isinstance(action, VendorCall | Exchange)

    def peers(self) -> set[int]:
        """The ranks that the engine needs a link to."""
        return {s.action.peer for s in self.steps if isinstance(s.action, Send | Recv | Signal)}

    def computes_on_host(self) -> bool:
        return any(isinstance(s.action, Combine) and not s.on_device for s in self.steps)

    def __str__(self) -> str:
        return "\n".join(
            f"{index:4} {'device' if on_device else 'host':6} {action} after {list(after)}"
            for index, (action, after, on_device) in enumerate(self.steps)
        )


def footprint(action: Action) -> tuple[Sequence[Region], Sequence[Region]]:
    """The regions that an action reads, and those that it writes."""
    match action:
        case Send():
            return (action.src,), ()
        case Recv() | Pull():
            return (), (action.dst,)
        case Combine():
            return action.sources, (action.dst,)
        case Encode() | Decode():
            return (action.src,), (action.dst, action.work)
        case VendorCall(Primitive.ALL_GATHER, dst, src) if dst.overlaps(src):
            before = dst.part(0, src.offset - dst.offset)
            return (src,), (before, Region(dst.space, src.stop, dst.stop - src.stop))
        case Copy() | VendorCall():
            return (action.src,), (action.dst,)
        case Exchange():
            return [src for _, src in action.sends], [dst for _, dst in action.recvs]
        case _:
            return (), ()
