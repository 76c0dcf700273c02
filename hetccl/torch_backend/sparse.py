"""All-reduce of sparse tensors, such as the gradients of a sparse embedding."""

import contextlib
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from hetccl.communicator import Communicator, group_of
from hetccl.core.arrays import used_on_this_stream
from hetccl.core.work import Work
from hetccl.engine.errors import MismatchError, UsageError


def all_reduce_sparse(comm: Communicator, x: Tensor, op: str) -> tuple[Work, Callable[[], None]]:
    """Starts it, and returns what puts the result in `x` after the work.

    The host waits while ranks swap their indices. The rows that any rank has are then reduced as
    one dense tensor, so all ranks get the same bits.
    """
    if op not in ("sum", "avg"):
        raise UsageError(f"sparse tensors can be summed or averaged; for {op}, call to_dense()")
    own, shape = x.detach().coalesce(), x.shape[: x.sparse_dim()]
    keys = own.indices().new_zeros(own._nnz())
    for size, index in zip(shape, own.indices(), strict=True):
        keys = keys * size + index
    union = _union(comm, keys, f"{list(x.shape)} with {len(shape)} sparse dimensions")
    rows = own.values().new_zeros(len(union), *x.shape[len(shape) :])
    rows[torch.searchsorted(union, keys)] = own.values()
    indices = union.new_empty(len(shape), len(union))
    for axis in reversed(range(len(shape))):
        indices[axis], union = union % shape[axis], union // shape[axis]

    def finish() -> None:
        total = torch.sparse_coo_tensor(
            indices, rows, x.shape, check_invariants=False, is_coalesced=True
        )
        with torch.inference_mode(x.is_inference()), torch.no_grad(), _keeping_version(x):
            x.copy_(total)
        used_on_this_stream(indices, rows)

    return comm.all_reduce(rows, op, async_op=True), finish


def _keeping_version(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """An inference tensor has no version counter."""
    if x.is_inference():
        return contextlib.nullcontext()
    return torch.autograd._unsafe_preserve_version_counter(x)  # type: ignore[attr-defined]


def _union(comm: Communicator, keys: Tensor, layout: str) -> Tensor:
    """Every rank's keys, sorted, each once."""
    header = keys.new_tensor([len(keys), zlib.crc32(layout.encode())])
    comm.all_gather(headers := keys.new_empty(comm.size, 2), header).synchronize()
    counts, layouts = headers.T.tolist()
    for rank, theirs in enumerate(layouts):
        if theirs != layouts[comm.rank]:
            owner = group_of(comm).status.name(rank)
            raise MismatchError(f"the sparse tensor of {owner} is not, like this one, {layout}")
    padded = torch.nn.functional.pad(keys, (0, max(counts) - len(keys)), value=-1)
    comm.all_gather(everyones := keys.new_empty(comm.size * len(padded)), padded).synchronize()
    return torch.unique(everyones[everyones >= 0])  # type: ignore[no-any-return]
