"""Cuts a sequence of layers into the stages of a pipeline, by the stages' speed and memory."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

MAX_LAYERS = 1024


class Split(NamedTuple):
    """Each stage's layers."""

    stages: list[range]
    missing_bytes: float
    """The most memory that any stage lacks. It is 0 if all fit."""


def split(
    costs: Sequence[float], speeds: Sequence[float], missing: Callable[[int, range], float]
) -> Split:
    """The split whose slowest stage is fastest, or if none fits, the one that lacks least memory.

    Every stage gets a layer at least, so there must be enough. `missing(stage, layers)` is the
    bytes that they need, less those that the stage has.
    """
    ends = [0.0, *accumulate(costs)]

    def seconds(stage: int, layers: range) -> float:
        if missing(stage, layers) > 0:
            return math.inf
        return (ends[layers.stop] - ends[layers.start]) / speeds[stage]

    slowest, stages = _minimize_largest(seconds, len(costs), len(speeds))
    if slowest < math.inf:
        return Split(stages, 0)
    least, stages = _minimize_largest(missing, len(costs), len(speeds))
    return Split(stages, least)


def _minimize_largest(
    load: Callable[[int, range], float], layers: int, stages: int
) -> tuple[float, list[range]]:
    """The least that the largest load can be, and the ranges that give it."""
    # By the number of layers that the stages so far have taken.
    best: dict[int, tuple[float, list[range]]] = {0: (-math.inf, [])}
    for stage in range(stages):
        before, best = best, {}
        last = layers - (stages - 1 - stage)
        for stop in range(stage + 1, last + 1):
            largest, start = min(
                (max(so_far, load(stage, range(start, stop))), start)
                for start, (so_far, _) in before.items()
                if start < stop
            )
            best[stop] = largest, [*before[start][1], range(start, stop)]
    return best[layers]
