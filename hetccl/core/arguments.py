"""Checks a call's arguments, and describes it as a `Collective` with its arrays.

Each function that `Group.call` can be given takes the caller, the input and the output first.
"""

import operator
from typing import Any, NamedTuple

from hetccl.core.arrays import Array, describe
from hetccl.device import Device
from hetccl.engine.compression import Compression, parse_compression
from hetccl.engine.datatypes import FLOATS, Op
from hetccl.engine.errors import UsageError
from hetccl.topology.collective import Collective, Kind

_OPS: dict[str, Op] = {op.value: op for op in Op}
_LARGE_BYTES = 256 << 10
"""HETCCL_COMPRESS leaves smaller arrays alone, such as losses and norms."""

Counts = tuple[int, ...] | None


class Caller(NamedTuple):
    """The rank that makes a call."""

    rank: int
    size: int
    """The number of ranks in its group."""
    device: Device | None
    compress: Compression | None = None
    """HETCCL_COMPRESS."""


class CheckedCall(NamedTuple):
    call: Collective
    src: Array | None = None
    dst: Array | None = None
    tag: int = 0


def collective(
    caller: Caller, x: Any, out: Any, name: str, op: str | None = None, root: int | None = None
) -> CheckedCall:
    """A collective whose arrays are made of equal blocks: any but all-to-all and barrier."""
    kind = Kind(name)
    is_root = root is not None and checked_rank(root, caller.size) == caller.rank
    blocks_in, blocks_out = _block_counts(kind, caller.size, is_root)
    if op is not None and op not in _OPS:
        raise UsageError(f"{op!r} is not an operation; use one of {', '.join(_OPS)}")
    src = dst = alias = None
    if kind is Kind.BROADCAST and is_root and x is out:  # It is only read, whatever its strides.
        block = src = dst = describe(x, caller.device, writes=False)
        alias = 0
    elif not blocks_out:
        block = src = describe(x, caller.device, writes=False)
    elif not blocks_in:
        block = dst = describe(out, caller.device, writes=True)
    else:
        in_place_offset = _in_place_offset(caller.rank, blocks_in, blocks_out)
        src, dst, alias = _describe_both(caller, x, out, in_place_offset)
        block = src if blocks_in == 1 else dst
        if src.elements * blocks_out != dst.elements * blocks_in:
            each = block.elements
            wanted = f"{each * blocks_in} elements in and {each * blocks_out}"
            given = f"{src.elements} and {dst.elements}"
            raise UsageError(f"{kind} over {caller.size} ranks needs {wanted} out, not {given}")
    call = Collective(kind, block.dtype, block.elements, _OPS.get(op or ""), root, alias=alias)
    return CheckedCall(call, src, dst)


def reduction(
    caller: Caller, x: Any, out: Any, name: str, op: str, compress: str | None
) -> CheckedCall:
    """An all-reduce or a reduce-scatter, which can be compressed."""
    checked = collective(caller, x, out, name, op)
    call = checked.call
    if compress is not None:
        return checked._replace(call=compressed(call, compress))
    is_large = checked.src is not None and checked.src.nbytes >= _LARGE_BYTES
    if is_large and _can_be_compressed(call):
        return checked._replace(call=call._replace(compress=caller.compress))
    return checked


def compressed(call: Collective, compress: str) -> Collective:
    compression = parse_compression(compress)
    if compression and not _can_be_compressed(call):
        raise UsageError(
            f"{call.signature} cannot be compressed; only sums and averages of floating-point "
            "types can, so leave `compress` out"
        )
    return call._replace(compress=compression)


def _can_be_compressed(call: Collective) -> bool:
    return call.dtype in FLOATS and call.op in (Op.SUM, Op.AVG)


def _block_counts(kind: Kind, size: int, is_root: bool) -> tuple[int, int]:
    """The number of blocks in this rank's input and in its output. An array of none is not used."""
    one_on_root, all_on_root = (1, size) if is_root else (0, 0)
    return {
        Kind.ALL_REDUCE: (1, 1),
        Kind.REDUCE: (1, one_on_root),
        Kind.BROADCAST: (one_on_root, 1),
        Kind.ALL_GATHER: (1, size),
        Kind.REDUCE_SCATTER: (size, 1),
        Kind.GATHER: (1, all_on_root),
        Kind.SCATTER: (all_on_root, 1),
    }[kind]


def _in_place_offset(rank: int, blocks_in: int, blocks_out: int) -> int:
    """How many blocks after the output the input starts, in NCCL's in-place form of the call."""
    if blocks_out > blocks_in:
        return rank
    if blocks_in > blocks_out:
        return -rank
    return 0


def all_to_all(caller: Caller, x: Any, out: Any, counts: Counts, out_counts: Counts) -> CheckedCall:
    src, dst, _ = _describe_both(caller, x, out, None)
    sent = _split(caller.size, src, counts, "input")
    received = _split(caller.size, dst, out_counts, "output")
    if sent[caller.rank] != received[caller.rank]:
        raise UsageError(
            f"this rank sends itself {sent[caller.rank]} elements, but expects "
            f"{received[caller.rank]}"
        )
    call = Collective(Kind.ALL_TO_ALL, src.dtype, sent=sent, received=received)
    return CheckedCall(call, src, dst)


def send(caller: Caller, x: Any, _: None, receiver: int, tag: int) -> CheckedCall:
    src = describe(x, caller.device, writes=False)
    return CheckedCall(_transfer(caller, src, caller.rank, receiver, tag), src, None, tag)


def recv(caller: Caller, _: None, out: Any, sender: int, tag: int) -> CheckedCall:
    dst = describe(out, caller.device, writes=True)
    return CheckedCall(_transfer(caller, dst, sender, caller.rank, tag), None, dst, tag)


def barrier(*_: object) -> CheckedCall:
    return CheckedCall(Collective(Kind.BARRIER))


def checked_rank(rank: int, size: int) -> int:
    if not 0 <= operator.index(rank) < size:
        raise UsageError(f"there is no rank {rank}; this group has ranks 0 to {size - 1}")
    return operator.index(rank)


def check_tag(tag: int) -> None:
    if not 0 <= tag < 1 << 32:
        raise UsageError(f"the tag is {tag}; use one from 0 to 2^32 - 1")


def _describe_both(
    caller: Caller, x: Any, out: Any, in_place_offset: int | None
) -> tuple[Array, Array, int | None]:
    """Both arrays, and the input's offset in the output if that is `in_place_offset` blocks.

    That is the one overlap which a collective can work in. For any other, the input is copied.
    """
    dst = describe(out, caller.device, writes=True)
    if x is out and in_place_offset == 0:
        return dst, dst, 0
    src = describe(x, caller.device, writes=False)
    if src.dtype != dst.dtype:
        raise UsageError(
            f"the input is {src.dtype.name} but the output {dst.dtype.name}; convert one"
        )
    offset = src.address - dst.address
    if not -src.nbytes < offset < dst.nbytes:
        return src, dst, None
    if in_place_offset is not None and offset == in_place_offset * min(src.nbytes, dst.nbytes):
        return src, dst, offset
    return describe(x, caller.device, writes=False, copy=True), dst, None


def _split(size: int, array: Array, counts: Counts, side: str) -> tuple[int, ...]:
    if counts is None:
        counts = (array.elements // size,) * size
    if len(counts) != size or min(counts) < 0 or sum(counts) != array.elements:
        raise UsageError(
            f"the {side}'s {array.elements} elements do not split into {list(counts)}; give "
            f"{size} counts that add up to that"
        )
    return counts


def _transfer(caller: Caller, array: Array, sender: int, receiver: int, tag: int) -> Collective:
    if checked_rank(sender, caller.size) == checked_rank(receiver, caller.size):
        raise UsageError("a rank cannot send to itself; copy the array instead")
    check_tag(tag)
    return Collective(Kind.SEND_RECV, array.dtype, array.elements, None, sender, receiver)
