"""Runs steps on symbols in place of numbers, and compares the outputs with the definition."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from hetccl.engine import datatypes as dt
from hetccl.engine.compression import Codec
from hetccl.engine.datatypes import Op, Reduction
from hetccl.engine.schedule import (
    Action,
    Combine,
    Copy,
    Decode,
    Encode,
    Exchange,
    Primitive,
    Recv,
    Region,
    Schedule,
    ScheduleStep,
    Send,
    Space,
    VendorCall,
    footprint,
)
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology

MatchedSteps = dict[int, ScheduleStep]
"""Steps that run together, by rank in ascending order."""


class ScheduleError(Exception):
    """A schedule is wrong."""


class Term(NamedTuple):
    """One unit of one rank's input, and what it has been divided by."""

    rank: int
    offset: int
    divisor: float = 1


class SymbolicValue(NamedTuple):
    """The content of one unit of memory."""

    terms: tuple[Term, ...]
    """The inputs that were reduced into the value."""
    rounding: Hashable = None
    """A token that is equal for two values only if they were rounded alike."""


Cells = list[SymbolicValue | None]  # None is garbage.


class Machine:
    """Holds every rank's memory as symbolic values, and runs steps on it."""

    def __init__(
        self, topology: GroupTopology, calls: Sequence[Collective], schedules: Sequence[Schedule]
    ) -> None:
        self._calls = calls
        self._size = topology.size
        self._arrays = [_arrays(call, rank, topology.size) for rank, call in enumerate(calls)]
        actions = [step.action for schedule in schedules for step in schedule.steps]
        regions = [region for action in actions for side in footprint(action) for region in side]
        regions += [region for arrays in self._arrays for region in arrays]
        edges = [count * call.dtype.size for call in calls for count in (call.elements, *call.sent)]
        for codec in {action.codec for action in actions if isinstance(action, Encode)}:
            edges += [codec.block_bytes, codec.encoded_block_bytes]
        self._unit = math.gcd(*edges, *(n for r in regions for n in (r.offset, r.stop))) or 1
        self._memory: dict[tuple[int, Space], dict[int, SymbolicValue | None]] = defaultdict(dict)
        self._bounds = [
            (
                *arrays,
                Region(Space.SCRATCH, 0, s.scratch_bytes),
                Region(Space.STAGING, 0, s.staging_bytes),
            )
            for arrays, s in zip(self._arrays, schedules, strict=True)
        ]
        for rank, (source, _) in enumerate(self._arrays):
            self._write(rank, source, self._input(rank))

    def run(self, steps: MatchedSteps) -> None:
        actions = {rank: step.action for rank, step in steps.items()}
        rank, step = next(iter(steps.items()))
        match step.action:
            case Send() | Recv():
                self._message(actions)
            case VendorCall() | Exchange():
                self._vendor_call(actions)
            case Copy(dst, src):
                self._write(rank, dst, self._read(rank, src))
            case Combine(dst, sources, how, divisor):
                operands = [self._read(rank, source) for source in sources]
                result = self._reduce(operands, how, divisor, repeatable=not step.on_device)
                self._write(rank, dst, result)
            case Encode() | Decode() as action:
                convert = self._encode if isinstance(action, Encode) else self._decode
                result = convert(self._read(rank, action.src), action.codec)
                self._write(rank, action.dst, result[: action.dst.nbytes // self._unit])
                self._write(rank, action.work, [None] * (action.work.nbytes // self._unit))

    def verify(self) -> None:
        """Raises `ScheduleError` unless the outputs are right and the inputs are intact."""
        outputs = [self._read(rank, output) for rank, (_, output) in enumerate(self._arrays)]
        for rank, (source, output) in enumerate(self._arrays):
            for index, want in enumerate(self._expected(rank, output.nbytes)):
                got = outputs[rank][index]
                if got is None or got.terms != want:
                    where = f"rank {rank}, byte {index * self._unit}"
                    raise ScheduleError(f"wrong result: {where} holds {got}, not {want}")
            sides = self._offsets(rank, source), self._input(rank), self._read(rank, source)
            overwritten = self._offsets(rank, output) if output.space is source.space else ()
            if any(
                now != was and at not in overwritten for at, was, now in zip(*sides, strict=True)
            ):
                raise ScheduleError(f"wrong result: rank {rank} changes its input")
        call = self._calls[0]
        rounds = call.kind is Kind.ALL_REDUCE and call.dtype in dt.FLOATS + dt.COMPLEX
        if rounds and any(output != outputs[0] for output in outputs):
            raise ScheduleError("wrong result: ranks may get different bits")

    def _message(self, actions: dict[int, Action]) -> None:
        ((sender, send),) = ((r, a) for r, a in actions.items() if isinstance(a, Send))
        ((receiver, recv),) = ((r, a) for r, a in actions.items() if isinstance(a, Recv))
        if send.claim != recv.claim:
            raise ScheduleError(f"{send} and {recv} claim different sizes")
        self._write(receiver, recv.dst, self._read(sender, send.src))

    def _vendor_call(self, actions: dict[int, Action]) -> None:
        shapes = {
            (a.primitive, a.how, a.root) if isinstance(a, VendorCall) else None
            for a in actions.values()
        }
        if len(shapes) > 1:
            raise ScheduleError(f"the ranks launch different calls: {actions}")
        if calls := {rank: a for rank, a in actions.items() if isinstance(a, VendorCall)}:
            self._collective(calls)
            return
        exchanges = [(rank, a) for rank, a in actions.items() if isinstance(a, Exchange)]
        sent = {(rank, to): self._read(rank, src) for rank, a in exchanges for to, src in a.sends}
        wanted = {(sender, rank): dst for rank, a in exchanges for sender, dst in a.recvs}
        if sent.keys() != wanted.keys():
            raise ScheduleError(f"deadlock: unmatched transfers {sent.keys() ^ wanted.keys()}")
        for (sender, receiver), dst in wanted.items():
            self._write(receiver, dst, sent[sender, receiver])

    def _collective(self, calls: dict[int, VendorCall]) -> None:
        first = next(iter(calls.values()))
        inputs = {rank: self._read(rank, call.src) for rank, call in calls.items()}
        if first.how is not None:
            divisor = len(calls) if first.how.op is Op.AVG else 1
            result = self._reduce(list(inputs.values()), first.how, divisor)
        elif first.root is not None:
            result = inputs[first.root]
        else:
            result = [value for cells in inputs.values() for value in cells]
        for place, (rank, call) in enumerate(calls.items()):
            cells = result
            if call.primitive is Primitive.REDUCE_SCATTER:
                start = place * len(result) // len(calls)
                cells = result[start : start + len(result) // len(calls)]
            elif call.root is not None:
                # A broadcast writes everywhere but on its root, and a reduce only there.
                is_written = rank != call.root if call.how is None else rank == call.root
                if not is_written:
                    cells = []
            self._write(rank, call.dst, cells)

    def _reduce(
        self, operands: list[Cells], how: Reduction, divisor: float = 1, repeatable: bool = False
    ) -> Cells:
        asked = self._calls[0].reduction
        if asked is None or how not in (
            asked,
            (asked.dtype, Op.SUM if asked.op is Op.AVG else None),
        ):
            raise ScheduleError(f"wrong result: a step computes {how} in place of {asked}")
        if len({len(cells) for cells in operands}) > 1:
            raise ScheduleError("the operands of a reduction differ in size")
        place = object()
        result: Cells = []
        for column in zip(*operands, strict=True):
            values = [value for value in column if value is not None]
            terms = sorted([term for value in values for term in value.terms])
            if divisor != 1:
                terms = [Term(rank, at, earlier * divisor) for rank, at, earlier in terms]
            rounding = tuple(values) if repeatable else place
            result.append(
                SymbolicValue(tuple(terms), rounding) if len(values) == len(column) else None
            )
        return result

    def _encode(self, cells: Cells, codec: Codec) -> Cells:
        """Every unit of an encoded block holds the block's values, with a rounding of their own."""
        result: Cells = []
        width = codec.block_bytes // self._unit
        for start in range(0, len(cells), width):
            place = object()
            block = tuple(
                each and each._replace(rounding=place) for each in cells[start : start + width]
            )
            result += [SymbolicValue((), block)] * (codec.encoded_block_bytes // self._unit)
        return result

    def _decode(self, cells: Cells, codec: Codec) -> Cells:
        result: Cells = []
        width = codec.encoded_block_bytes // self._unit
        for start in range(0, len(cells), width):
            first, *rest = cells[start : start + width]
            if first is None or first.terms or any(each is not first for each in rest):
                raise ScheduleError("wrong result: a step decodes what is not one whole block")
            assert isinstance(first.rounding, tuple)
            result += first.rounding
        return result

    def _input(self, rank: int) -> Cells:
        source, _ = self._arrays[rank]
        offsets = range(0, source.nbytes, self._unit)
        return [SymbolicValue((Term(rank, offset),)) for offset in offsets]

    def _expected(self, rank: int, nbytes: int) -> Iterator[tuple[Term, ...]]:
        """Yields what each unit of a rank's output must hold. This defines each collective."""
        call = self._calls[rank]
        if call.kind is Kind.ALL_TO_ALL:
            for sender, theirs in enumerate(self._calls):
                start, stop = (sum(theirs.sent[:n]) * call.dtype.size for n in (rank, rank + 1))
                yield from ((Term(sender, at),) for at in range(start, stop, self._unit))
            return
        block = rank * call.nbytes if call.kind in (Kind.REDUCE_SCATTER, Kind.SCATTER) else 0
        for at in range(0, nbytes, self._unit):
            if call.op is not None:
                divisor = self._size if call.op is Op.AVG else 1
                yield tuple(Term(source, block + at, divisor) for source in range(self._size))
            elif call.kind in (Kind.ALL_GATHER, Kind.GATHER):
                yield (Term(*divmod(at, call.nbytes)),)
            else:
                assert call.root is not None
                yield (Term(call.root, block + at),)

    def _offsets(self, rank: int, region: Region) -> range:
        bounds = (bound for bound in self._bounds[rank] if bound.space is region.space)
        if region.nbytes and not any(
            b.offset <= region.offset <= region.stop <= b.stop for b in bounds
        ):
            raise ScheduleError(f"rank {rank} goes out of bounds at {region}")
        return range(region.offset, region.stop, self._unit)

    def _read(self, rank: int, region: Region) -> Cells:
        return [*map(self._memory[rank, region.space].get, self._offsets(rank, region))]

    def _write(self, rank: int, region: Region, values: Cells) -> None:
        if len(values) * self._unit != region.nbytes:
            raise ScheduleError(f"rank {rank} writes {len(values) * self._unit} bytes to {region}")
        memory = self._memory[rank, region.space]
        memory.update(zip(self._offsets(rank, region), values, strict=True))


def _arrays(call: Collective, rank: int, size: int) -> tuple[Region, Region]:
    """A rank's input and output."""
    on_root = 1 if rank == call.root else 0
    on_receiver = 1 if rank == call.receiver else 0
    blocks_in, blocks_out = {
        Kind.ALL_REDUCE: (1, 1),
        Kind.REDUCE_SCATTER: (size, 1),
        Kind.ALL_GATHER: (1, size),
        Kind.BROADCAST: (on_root, 1),
        Kind.REDUCE: (1, on_root),
        Kind.GATHER: (1, size * on_root),
        Kind.SCATTER: (size * on_root, 1),
        Kind.SEND_RECV: (on_root, on_receiver),
    }.get(call.kind, (0, 0))
    return (
        call.input(0, blocks_in * call.nbytes + sum(call.sent) * call.dtype.size),
        call.output(0, blocks_out * call.nbytes + sum(call.received) * call.dtype.size),
    )
