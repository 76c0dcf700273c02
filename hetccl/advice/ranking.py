"""Ranks the layouts, and says whether the islands beyond the best one pay."""

import math
from collections.abc import Sequence

from hetccl.advice.devices import GIB, Devices
from hetccl.advice.pipelined import pipelined
from hetccl.advice.replicated import Replicated
from hetccl.advice.workload import Estimate, Workload
from hetccl.topology.group_topology import GroupTopology

_PAYS = 1.1
"""A smaller gain is within the prediction's error."""
_INEXACT_HANDICAP = 0.97
"""A layout that changes the arithmetic ranks above an exact one only if it is clearly faster."""
_SHARDING_HANDICAP = 0.98
"""Sharding costs the host time for each layer, which the prediction leaves out."""


def rank_layouts(
    work: Workload, topology: GroupTopology, pool: Sequence[Devices]
) -> list[Estimate]:
    """The fastest comes first, and those that do not fit come last."""
    kinds = [Replicated(work, is_sharded=False)]
    if any(devices.size > 1 for devices in pool):
        kinds.append(Replicated(work, is_sharded=True))
    found = [min((kind.on_one_island(each) for kind in kinds for each in pool), key=_order)]
    if len(pool) > 1:
        for kind in kinds:
            found += [kind.in_lock_step(topology, pool, each) for each in ("none", "bf16", "int8")]
            found.append(kind.with_local_steps(topology, pool))
        found += filter(None, [pipelined(work, pool)])
    return sorted(found, key=_order)


def _order(estimate: Estimate) -> tuple[float, float]:
    handicap = _INEXACT_HANDICAP if estimate.changes_arithmetic else 1
    if estimate.is_sharded:
        handicap *= _SHARDING_HANDICAP
    return max(0, estimate.memory.missing), -handicap * estimate.tokens_per_second


def verdict(ranked: Sequence[Estimate]) -> str:
    best = ranked[0]
    if not best.fits:
        return (
            f"The model fits no layout: the nearest, {best.name}, lacks "
            f"{math.ceil(10 * best.memory.missing / GIB) / 10:,.1f} GiB on each device of "
            f"{best.memory.devices.name}."
        )
    if len(ranked) == 1:
        return "There are no extra nodes: all devices are in one island, with no border to cross."
    alone = next(each for each in ranked if each.is_alone)
    if not alone.fits:
        return f"The extra nodes are needed: the model fits no island alone. Use {best.name}."

    def gain(estimate: Estimate) -> float:
        return estimate.tokens_per_second / alone.tokens_per_second

    exact = next(each for each in ranked if not each.changes_arithmetic)
    times = f"times the tokens a second of {alone.memory.devices.name} alone"
    changed = f"{gain(best):.2f} {times}, by {best.name}"
    if gain(exact) >= _PAYS:
        more = "" if best is exact else f" With {best.name}, it is {gain(best):.2f} times."
        return f"The extra nodes pay: {gain(exact):.2f} {times}, by {exact.name}.{more}"
    if gain(best) >= _PAYS:
        return f"The extra nodes pay only if you change the arithmetic: {changed}."
    return f"The extra nodes do not pay: no layout reaches {_PAYS} {times}."
