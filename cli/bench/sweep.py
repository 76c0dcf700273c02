"""The cases that `hetccl bench` measures, parsed from flags in the style of nccl-tests."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from hetccl.engine.errors import UsageError

TYPES = {
    "int8": "int8",
    "uint8": "uint8",
    "int32": "int32",
    "uint32": "uint32",
    "int64": "int64",
    "uint64": "uint64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bfloat16": "bfloat16",
}
"""Maps each type's name in nccl-tests to its name in torch."""
OPS = ("sum", "prod", "max", "min", "avg")

_TYPE_ALIASES = {torch: name for name, torch in TYPES.items()} | {
    "fp16": "half",
    "fp32": "float",
    "fp64": "double",
    "bf16": "bfloat16",
}
_COLLECTIVE_ALIASES = {
    "alltoall": "all_to_all",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
}
_MAX_BYTES = 1 << 40
_MAX_SIZES = 10_000
_DEFAULT_STEP = 1 << 20  # With -f 1, as in nccl-tests.
_BYTES_BY_PREFIX = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


class Shape(NamedTuple):
    """The arguments that a collective takes, and how its arrays are divided."""

    reduces: bool = False
    rooted: bool = False
    split_in: bool = False
    """Whether the input has a block for each rank."""
    split_out: bool = False
    """Whether the output has a block for each rank."""
    in_place: bool = True
    """Whether the collective has an in-place form."""

    @property
    def is_whole(self) -> bool:
        """Whether the input and the output can be one array, which is the form that torch has."""
        return self.in_place and not (self.split_in or self.split_out)


COLLECTIVES = {
    "all_reduce": Shape(reduces=True),
    "reduce_scatter": Shape(reduces=True, split_in=True),
    "all_gather": Shape(split_out=True),
    "broadcast": Shape(rooted=True),
    "reduce": Shape(reduces=True, rooted=True),
    "gather": Shape(rooted=True, split_out=True),
    "scatter": Shape(rooted=True, split_in=True),
    "all_to_all": Shape(split_in=True, split_out=True, in_place=False),
    "sendrecv": Shape(in_place=False),
    "barrier": Shape(in_place=False),
}


class Case(NamedTuple):
    """The call that one row of the table measures."""

    collective: str
    type: str
    op: str | None
    root: int | None
    nbytes: int
    compress: str = "none"


@dataclass(frozen=True)
class Sweep:
    """The parsed flags of `hetccl bench`, which yield its cases."""

    collectives: list[str]
    types: list[str]
    ops: list[str]
    root: int | None
    """The root of rooted collectives. With None, every rank is the root in turn."""
    sizes: list[int]
    iterations: int
    warmups: int
    checks: int
    baseline: str | None
    """The library that `--compare` names."""
    timeout: float
    trace: Path | None = None
    cycles: int = 1
    """How often the table is measured. With 0, it is for ever."""
    blocking: int = 0
    average: int = 1
    """These two are the numbers that nccl-tests takes for -z and -a."""
    output_file: Path | None = None
    compress: str = "none"
    """For the cases that can be compressed."""

    def require_ranks(self, ranks: int) -> None:
        if self.root is not None and self.root >= ranks:
            raise UsageError(
                f"-r is {self.root}, but the ranks are 0 to {ranks - 1}; use one of them"
            )
        if self.collectives == ["sendrecv"] and ranks < 2:
            raise UsageError("sendrecv needs two ranks; add one with --vendors")

    def cases(self, collective: str, ranks: int) -> Iterator[Case]:
        shape = COLLECTIVES[collective]
        if collective == "barrier":
            yield Case(collective, self.types[0], None, None, 0)
            return
        if collective == "sendrecv" and ranks < 2:
            return
        ops: Sequence[str | None] = self.ops if shape.reduces else [None]
        roots: Sequence[int | None] = [None]
        if shape.rooted:
            roots = range(ranks) if self.root is None else [self.root]
        for type_name, op, root, nbytes in product(self.types, ops, roots, self.sizes):
            can_compress = not shape.rooted and op in ("sum", "avg") and "float" in TYPES[type_name]
            compress = self.compress if can_compress else "none"
            yield Case(collective, type_name, op, root, nbytes, compress)


def parse_collectives(text: str) -> list[str]:
    return _parse_choices("--collective", text.replace("-", "_"), COLLECTIVES, _COLLECTIVE_ALIASES)


def parse_types(text: str) -> list[str]:
    return _parse_choices("-d", text, TYPES, _TYPE_ALIASES)


def parse_ops(text: str) -> list[str]:
    return _parse_choices("-o", text, OPS, {})


def parse_root(text: str) -> int | None:
    if text in ("all", "-1"):
        return None
    if not text.isdecimal():
        raise UsageError(f"-r is {text!r}; give a rank, or all")
    return int(text)


def parse_sizes(
    first: str | None, last: str | None, factor: int | None, step: str | None
) -> list[int]:
    start = 8 if first is None else parse_bytes("-b", first)
    stop = max(start, 32 << 20) if last is None else parse_bytes("-e", last)
    if first is None:
        start = min(start, stop)
    if start > stop:
        raise UsageError(f"-b {first} is more than -e {last}; swap them")
    if step is not None and (factor or 1) == 1:
        increment = parse_bytes("-i", step)
        if not increment:
            raise UsageError("-i is 0; give a step of at least one byte")
        sizes = list(islice(range(start, stop + 1, increment), _MAX_SIZES + 1))
    elif factor == 1:
        sizes = list(islice(range(start, stop + 1, _DEFAULT_STEP), _MAX_SIZES + 1))
    else:
        sizes = []
        size = start
        while size <= stop:
            sizes.append(size)
            size = max(1, size * (factor or 4))
    if len(sizes) > _MAX_SIZES:
        raise UsageError(f"that is more than {_MAX_SIZES} sizes; give a larger -i")
    return sizes


def parse_bytes(flag: str, text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmg])i?)?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{flag} is {text!r}; give a size such as 512, 64K, 32M or 1G")
    number, prefix = match.groups(default="")
    nbytes = int(float(number) * _BYTES_BY_PREFIX[prefix])
    if nbytes > _MAX_BYTES:
        raise UsageError(f"{flag} is {text}; the largest size is 1024G")
    return nbytes


def _parse_choices(
    flag: str, text: str, known: Collection[str], aliases: dict[str, str]
) -> list[str]:
    words = [word.strip() for word in text.lower().split(",")]
    names = list(known) if "all" in words else [aliases.get(word, word) for word in words]
    for name in names:
        if name not in known:
            raise UsageError(f"{flag} has no {name!r}; use {', '.join(known)} or all")
    return list(dict.fromkeys(names))
