"""A process group for torchft's `Manager`, on any supported torch."""

from typing import Any

from torchft.process_group import ProcessGroupWrapper

from hetccl.bootstrap.create import create_group
from hetccl.core.group import Group, GroupOptions
from hetccl.engine.errors import HetcclError
from hetccl.torch_backend.collectives import Collectives

__all__ = ["ProcessGroupHetccl"]


class _Quorum(Collectives):
    """The collectives of one of torchft's quorums, under the names by which torchft calls them."""

    allgather_into_tensor_coalesced = Collectives.all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = Collectives.reduce_scatter_single_coalesced
    alltoall_base = Collectives.all_to_all_single

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.group = group

    def size(self) -> int:
        return self.group.size


class ProcessGroupHetccl(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of torchft's `ProcessGroupNCCL`, and the same `timeout`."""

    _pg: _Quorum | None

    def getBackendName(self) -> str:
        return "torchft-hetccl"

    def errored(self) -> Exception | None:
        """torchft asks before it commits a step. On a device, a failure may show only now."""
        try:
            if self._pg:
                self._pg.group.flush()
        except HetcclError as error:
            return error
        return None

    def shutdown(self) -> None:
        quorum, self._pg = self._pg, None
        if quorum:
            quorum.shutdown()

    def _create_pg(self, store: Any, rank: int, world_size: int) -> _Quorum:
        options = GroupOptions(self._timeout.total_seconds())
        return _Quorum(create_group(store, "hetccl", rank, world_size, options))
