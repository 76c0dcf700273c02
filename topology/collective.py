"""What a rank asks for: one collective, with its type, size and operation."""

from enum import StrEnum
from typing import NamedTuple

from hetccl.engine import datatypes as dt
from hetccl.engine.compression import Compression
from hetccl.engine.datatypes import DType, Op, Reduction
from hetccl.engine.errors import UsageError
from hetccl.engine.schedule import Region, Space


class Kind(StrEnum):
    """The kinds of collective, including send/recv and barrier."""

    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    GATHER = "gather"
    SCATTER = "scatter"
    ALL_TO_ALL = "all_to_all"
    SEND_RECV = "send/recv"
    BARRIER = "barrier"

    @property
    def has_blocks(self) -> bool:
        """Whether an array has a block for each rank."""
        return self not in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST)


class Collective(NamedTuple):
    """The arguments of one rank's call that its schedule depends on."""

    kind: Kind
    dtype: DType = dt.UINT8
    elements: int = 0
    """The number of elements in the array, or in one rank's block if `kind.has_blocks`."""
    op: Op | None = None
    root: int | None = None
    """The root rank. For send/recv it is the sender."""
    receiver: int | None = None
    sent: tuple[int, ...] = ()
    """The number of elements that this rank sends to each rank, in an all-to-all."""
    received: tuple[int, ...] = ()
    alias: int | None = None
    """For a call in place, the input's address minus the output's. Ranks may differ in this."""
    staged_whole: bool = False
    """Whether this rank has pinned memory for a whole send/recv. The two ends may differ."""
    compress: Compression | None = None
    """What a floating-point sum or average may be compressed to, where it crosses a border."""

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.size

    @property
    def reduction(self) -> Reduction | None:
        return None if self.op is None else _simplest_reduction(self.dtype, self.op)

    def input(self, offset: int, nbytes: int) -> Region:
        """A region of the input.

        Arrays that alias are described as one space, so that the hazards between them are seen.
        """
        if self.alias is not None and self.alias >= 0:
            return Region(Space.OUTPUT, self.alias + offset, nbytes)
        return Region(Space.INPUT, offset, nbytes)

    def output(self, offset: int, nbytes: int) -> Region:
        if self.alias is not None and self.alias < 0:
            return Region(Space.INPUT, offset - self.alias, nbytes)
        return Region(Space.OUTPUT, offset, nbytes)

    @property
    def signature(self) -> str:
        """The text that all ranks must agree on, which an error quotes if they do not."""
        if self.kind is Kind.BARRIER:
            return "barrier()"
        # These two compare their sizes between each pair of ranks, through `Send.claim`.
        pairwise = self.kind in (Kind.ALL_TO_ALL, Kind.SEND_RECV)
        words = [self.dtype.name if pairwise else f"{self.dtype.name}[{self.elements}]"]
        if self.op is not None:
            words.append(f"op={self.op}")
        if self.root is not None and not pairwise:
            words.append(f"root={self.root}")
        if self.compress:
            words.append(f"compress={self.compress}")
        return f"{self.kind}({', '.join(words)})"


_ON_BOOL = {
    Op.SUM: Op.MAX,
    Op.MAX: Op.MAX,
    Op.BOR: Op.MAX,
    Op.PROD: Op.MIN,
    Op.MIN: Op.MIN,
    Op.BAND: Op.MIN,
    Op.BXOR: Op.BXOR,
}


def _simplest_reduction(dtype: DType, op: Op) -> Reduction:
    """The simplest reduction that gives the same bytes, since vendors have few types."""
    if dtype == dt.BOOL:
        choices = {asked: Reduction(dt.INT8, done) for asked, done in _ON_BOOL.items()}
    elif dtype in dt.COMPLEX:
        part = dt.FLOAT32 if dtype == dt.COMPLEX64 else dt.FLOAT64
        choices = {asked: Reduction(part, asked) for asked in (Op.SUM, Op.AVG)}
        choices[Op.PROD] = Reduction(dtype, Op.PROD)
    elif dtype in dt.INTEGERS + dt.FLOATS:
        choices = {asked: Reduction(dtype, asked) for asked in (*dt.ARITHMETIC, Op.AVG)}
        if dtype in dt.INTEGERS:
            choices |= {asked: Reduction(dt.INT8, asked) for asked in dt.BITWISE}
    else:
        raise UsageError(f"{dtype.name} can be moved but not reduced; convert it to float32 first")
    if op not in choices:
        raise UsageError(f"{op} is not defined for {dtype.name}; use one of {', '.join(choices)}")
    return choices[op]
