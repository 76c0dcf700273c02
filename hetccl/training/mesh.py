"""Where the ranks of torch's default group are: this rank's device, and a mesh of the islands."""

import itertools
import logging
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hetccl.core.group import Group
from hetccl.device import use_in_torch
from hetccl.engine.errors import UsageError
from hetccl.torch_backend import ProcessGroupHetccl

_log = logging.getLogger("hetccl")


def local_device() -> torch.device:
    """This rank's device, which becomes torch's current one. An emulated rank's is the CPU."""
    return use_in_torch(_world().device)


def island_mesh(across: str = "replicate", /, **within: int) -> DeviceMesh:
    """A mesh of all ranks, of which only the first dimension, `across`, crosses a border.

    `within` gives the other dimensions' names and sizes, by default `shard=-1`. A size of -1 is the
    largest that every island allows. A larger island holds several places along `across`.
    """
    world = _world()
    within = within or {"shard": -1}
    islands = [island.ranks for island in world.topology.islands]
    shape = fit(within, [len(ranks) for ranks in islands])
    rows = arrange(islands, [info.host for info in world.peer_infos], math.prod(shape))
    ranks = torch.tensor(rows, device="cpu").view(len(rows), *shape)
    return DeviceMesh(local_device().type, ranks, mesh_dim_names=(across, *within))


def shard_mesh() -> DeviceMesh:
    """A mesh of one dimension, which holds this rank's island, whatever the others' sizes.

    Shard the model over it with `fully_shard`, and then call `replicate`.
    """
    world = _world()
    islands = [list(island.ranks) for island in world.topology.islands]
    group, _ = dist.new_subgroups_by_enumeration(islands)
    return DeviceMesh.from_group(group, local_device().type, mesh_dim_names=("shard",))


def fit(within: dict[str, int], island_sizes: Sequence[int]) -> list[int]:
    """Returns the dimensions' sizes, with a -1 replaced by the largest size that fits."""
    asked = ", ".join(f"{name}={size}" for name, size in within.items())
    given = [size for size in within.values() if size != -1]
    widest = math.gcd(*island_sizes)
    if len(given) < len(within) - 1 or any(size < 1 for size in given):
        raise UsageError(f"the mesh has {asked}; give sizes above 0, and at most one -1")
    rest, remainder = divmod(widest, math.prod(given))
    problem = f"islands of {list(island_sizes)} ranks"
    if remainder:
        raise UsageError(
            f"{problem} cannot each be cut into blocks of {asked}; use sizes whose product divides "
            f"{widest}, or start another number of ranks"
        )
    if widest == 1 and max(island_sizes) > 1 and not given:
        _log.warning("%s have no common divisor, so %s is 1 and saves no memory", problem, asked)
    return [rest if size == -1 else size for size in within.values()]


def arrange(islands: Sequence[Sequence[int]], hosts: Sequence[str], width: int) -> list[list[int]]:
    """Arranges the ranks in rows of `width`, each in one island, and in one host if it can be."""
    first_on = {host: rank for rank, host in reversed(list(enumerate(hosts)))}
    ordered = [r for ranks in islands for r in sorted(ranks, key=lambda r: first_on[hosts[r]])]
    rows = sorted(sorted(ordered[at : at + width]) for at in range(0, len(ordered), width))
    # torch numbers a group's ranks in ascending order, whatever their order in the mesh. Ranks of
    # one row would then take themselves for different stages of a pipeline.
    for above, below in itertools.pairwise(rows):
        if any(a > b for a, b in zip(above, below, strict=True)):
            raise UsageError(
                f"ranks {above} and {below} cannot be rows of one mesh, since its columns must "
                "ascend; give each island consecutive ranks"
            )
    return rows


def _world() -> Group:
    world = dist.group.WORLD
    if not isinstance(world, ProcessGroupHetccl):
        raise UsageError('call torch.distributed.init_process_group("hetccl") first')
    return world.core_group
