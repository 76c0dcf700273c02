"""The speed and memory of each island's devices: as the user gives them, or else nominal."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hetccl.engine.errors import UsageError
from hetccl.topology.group_topology import GroupTopology, Island

GIB = 1 << 30
UTILIZATION = 0.4
"""The part of a device's peak that training is assumed to reach."""
_RANGE = (1e-6, 1e9)


class Nominal(NamedTuple):
    name: str
    peak_tflops: float
    """In bf16, without sparsity."""
    gib: float


NOMINAL = {
    "nvidia": Nominal("an H100", 989, 80),
    "amd": Nominal("an MI300X", 1307, 192),
    "ascend": Nominal("a 910B", 320, 64),
    "cpu": Nominal("a server's cores", 2, 64),
}


class Devices(NamedTuple):
    """One island's devices, which are all alike."""

    number: int
    island: Island
    tokens_per_second: float
    """Of one device, on the whole model, with no communication."""
    memory: float
    is_speed_nominal: bool
    is_memory_nominal: bool

    @property
    def name(self) -> str:
        return f"island {self.number} ({self.island.vendor})"

    @property
    def size(self) -> int:
        return len(self.island.ranks)


def devices_of(
    topology: GroupTopology,
    token_flops: float,
    speeds: Sequence[str],
    tflops: Sequence[str],
    memories: Sequence[str],
) -> list[Devices]:
    """The last three hold the values of the flags, each like `nvidia=400` or `1=400`."""
    islands = topology.islands
    speed, reached = _by_island("--speed", speeds, islands), _by_island("--tflops", tflops, islands)
    memory = _by_island("--memory", memories, islands)
    if both := speed.keys() & reached.keys():
        raise UsageError(f"island {min(both)} has both --speed and --tflops; give one")
    found = []
    for number, island in enumerate(islands):
        nominal = NOMINAL[island.vendor]
        flops = 1e12 * reached.get(number, UTILIZATION * nominal.peak_tflops)
        found.append(
            Devices(
                number,
                island,
                tokens_per_second=speed.get(number, flops / token_flops),
                memory=GIB * memory.get(number, nominal.gib),
                is_speed_nominal=number not in speed and number not in reached,
                is_memory_nominal=number not in memory,
            )
        )
    return found


def _by_island(flag: str, values: Sequence[str], islands: Sequence[Island]) -> dict[int, float]:
    """A value for an island's number wins over one for its vendor."""
    by_vendor: dict[int, float] = {}
    by_number: dict[int, float] = {}
    for pair in (pair for value in values for pair in value.split(",")):
        key, _, text = (part.strip() for part in pair.lower().partition("="))
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not _RANGE[0] <= value <= _RANGE[1]:
            example = f"{islands[0].vendor}=80"
            raise UsageError(f"{flag} has {pair!r}; give a number above 0 with no unit: {example}")
        of_vendor = [number for number, island in enumerate(islands) if island.vendor == key]
        if of_vendor:
            by_vendor |= dict.fromkeys(of_vendor, value)
        elif key in map(str, range(len(islands))):
            by_number[int(key)] = value
        else:
            known = ", ".join(f"{n} ({island.vendor})" for n, island in enumerate(islands))
            raise UsageError(f"{flag} names {key!r}; use the number or vendor of {known}")
    return by_vendor | by_number
