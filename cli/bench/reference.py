"""Inputs that differ by rank and position, and the results that they must give.

They repeat with a prime period, so the expected result costs the same at any size. They are small
whole numbers, so that every type holds them, and their sums up to 127 ranks, exactly.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from hetccl.cli.bench.sweep import COLLECTIVES, Case

_PERIOD = 65521
_PIECE_ELEMENTS = 16 * _PERIOD
_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def fill_input(x: Tensor, case: Case, rank: int, ranks: int) -> None:
    _fill(x, _pattern(case.op, rank, ranks))


def count_wrong(
    out: Tensor, case: Case, rank: int, ranks: int, count: int, islands: int = 1
) -> int:
    """Counts the elements of this rank's output that differ from the collective's definition."""
    shape = COLLECTIVES[case.collective]
    if case.collective in ("reduce", "gather") and rank != case.root:
        return 0
    if case.op:
        expected = [_reduced(case.op, ranks, out.dtype)]
    elif shape.split_out:
        expected = [_pattern(None, source, ranks) for source in range(ranks)]
    else:
        source = (rank - 1) % ranks if case.root is None else case.root
        expected = [_pattern(None, source, ranks)]
    start = rank * count if shape.split_in else 0
    may_round = case.op == "avg" or (case.op == "sum" and ranks > 127)
    tolerance = ranks * torch.finfo(out.dtype).eps if may_round and out.is_floating_point() else 0
    wrong = 0
    for index, period in enumerate(expected):
        # Each island rounds once at most. No partial sum is above the whole, as none is negative.
        rounding = 0 if case.compress == "none" else islands * float(period.max()) / 125
        block = out[index * count : (index + 1) * count]
        for got, want in _pieces(block, period.roll(-start)):
            close = torch.isclose(got.cpu().double(), want.double(), rtol=tolerance, atol=rounding)
            wrong += int((~close).sum())
    return wrong


def _fill(x: Tensor, period: Tensor) -> None:
    for piece, values in _pieces(x, period):
        piece.copy_(values.to(x.dtype))


def _pieces(x: Tensor, period: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Splits `x` into pieces, each with the repeats of `period` that belong in it."""
    values = period.repeat(min(_PIECE_ELEMENTS, x.numel()) // _PERIOD + 1)
    return ((piece, values[: piece.numel()]) for piece in x.split(_PIECE_ELEMENTS))


@lru_cache(64)
def _pattern(op: str | None, rank: int, ranks: int) -> Tensor:
    """Returns one period of a rank's input."""
    position = torch.arange(_PERIOD)
    noise = torch.randint(1 << 30, (_PERIOD,), generator=torch.Generator().manual_seed(rank))
    if op == "prod":  # Three ranks at most have a factor other than 1.
        return torch.where((position + rank) % ranks < 3, 1 + noise % 5, 1)
    if op in ("sum", "avg"):
        return noise % (1 + max(1, 127 // ranks))
    return noise % 120


@lru_cache(8)
def _reduced(op: str, ranks: int, dtype: torch.dtype) -> Tensor:
    """Returns one period of the expected result of a reduction."""
    total = _pattern(op, 0, ranks)
    for rank in range(1, ranks):
        total = _FOLDS[op](total, _pattern(op, rank, ranks))
    if dtype.is_floating_point:
        return total.double() / (ranks if op == "avg" else 1)
    wrapped = total.to(dtype).double()
    return (wrapped / ranks).trunc() if op == "avg" else wrapped
