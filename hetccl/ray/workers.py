"""The nodes that one job has reserved, and the ranks that run on them."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hetccl.ray.nodes import Node, reserve
from hetccl.topology import labels

_VISIBLE_DEVICES = [f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR", "ASCEND_RT")]


def _run_rank(function: Callable[[str], object], store: str, settings: Mapping[str, str]) -> object:
    os.environ["LOCAL_RANK"] = str(_own_device())
    os.environ.update(settings)
    return function(store)


def _own_device() -> int:
    """The index of the task's device among the visible ones. Ray can be told to hide none."""
    given = [
        each for ids in ray.get_runtime_context().get_accelerator_ids().values() for each in ids
    ]
    if not given:
        return 0
    lists = (os.environ.get(name, "").split(",") for name in _VISIBLE_DEVICES)
    visible = min((ids for ids in lists if given[0] in ids), key=len, default=None)
    return visible.index(given[0]) if visible else int(given[0])


class WorkerGroup:
    """Reserves a job's nodes in Ray, and starts and stops its ranks on them as Ray tasks."""

    def __init__(
        self, function: Callable[[str], object], store: str, settings: Mapping[str, str]
    ) -> None:
        # A process serves one rank, and the job decides itself where a lost one starts again.
        self._task = ray.remote(max_calls=1, max_retries=0)(_run_rank)
        self._function = ray.put(function)
        self._store = store
        self._settings = settings
        self.bundles: dict[str, tuple[Any, int]] = {}
        """For each reserved node's id, its placement group and its bundle's index there."""
        self.ranks: dict[Any, tuple[Node, int]] = {}
        """The node and the rank of each running task, by the task's object ref."""

    @property
    def busy(self) -> dict[str, Node]:
        """The nodes that run a rank, by id."""
        return {node.id: node for node, _ in self.ranks.values()}

    def reserve_missing(self, sets: Sequence[Sequence[Node]], timeout: float) -> None:
        """Reserves a placement group for the nodes of each set that are in none yet."""
        new = [[node for node in nodes if node.id not in self.bundles] for nodes in sets]
        new = [nodes for nodes in new if nodes]
        if new:
            for nodes, group in zip(new, reserve(new, timeout), strict=True):
                self.bundles |= {node.id: (group, index) for index, node in enumerate(nodes)}

    def start(self, node: Node, first: int, count: int, size: int) -> None:
        """Starts `count` ranks on the node, numbered from `first`, in a job of `size` ranks."""
        task = self._task.options(
            num_cpus=1 if node.resource == "CPU" else 0,
            num_gpus=1 if node.resource == "GPU" else 0,
            resources={} if node.resource in ("CPU", "GPU") else {node.resource: 1},
            scheduling_strategy=PlacementGroupSchedulingStrategy(*self.bundles[node.id]),
        )
        for rank in range(first, first + count):
            settings = {
                "HETCCL_HOSTID": node.name,
                "HETCCL_VENDOR": node.labels.get(labels.VENDOR, "cpu"),
                "RANK": str(rank),
                "WORLD_SIZE": str(size),
                **self._settings,
            }
            self.ranks[task.remote(self._function, self._store, settings)] = node, rank

    def stop(self, node_id: str) -> None:
        for ref in [ref for ref, (node, _) in self.ranks.items() if node.id == node_id]:
            ray.cancel(ref, force=True)
            del self.ranks[ref]

    def release(self, keeping: Collection[str] = ()) -> None:
        """Removes each placement group that has none of these nodes, which also ends its ranks."""
        kept = {group.id for node, (group, _) in self.bundles.items() if node in keeping}
        for group in {g.id: g for g, _ in self.bundles.values() if g.id not in kept}.values():
            ray.util.remove_placement_group(group)
        self.bundles = {
            node: (group, index)
            for node, (group, index) in self.bundles.items()
            if group.id in kept
        }
