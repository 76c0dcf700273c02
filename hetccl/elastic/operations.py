"""Each collective as a function of the view. It reads the input, and makes a new array.

Arguments are checked here, before the other members hear of the call.
"""

import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hetccl.core.arguments import compressed
from hetccl.core.arrays import copy_tensor, describe
from hetccl.device import Device
from hetccl.elastic.data_plane import DataPlane
from hetccl.engine.datatypes import Op
from hetccl.engine.errors import DeadlineError, UsageError
from hetccl.topology.collective import Collective, Kind

_MAX_PAUSE = 0.001


class ElasticOperation(NamedTuple):
    """A checked call: what the members must agree on, and the function that runs it in a view."""

    signature: str
    body: Callable[[DataPlane], Any]


class Spare:
    """The last in-place collective's array, kept for the next, since fresh pages are slow."""

    array: Any = None

    def take(self, like: Any) -> Any:
        array, self.array = self.array, None
        if array is not None and _kind_of(array) == _kind_of(like):
            return array
        del array  # So that there are never two.
        return _empty(like, like.shape)


def _kind_of(x: Any) -> object:
    return str(x.dtype), x.shape, str(getattr(x, "device", ""))


def all_reduce(
    x: Any, op: str, compress: str | None, device: Device | None, spare: Spare
) -> ElasticOperation:
    x, signature = _checked(Kind.ALL_REDUCE, x, device, True, op, compress=compress)

    def body(data_plane: DataPlane) -> Any:
        out = spare.take(x)
        data_plane.comm.all_reduce(x, op, out=out, compress=compress)
        return out

    return ElasticOperation(signature, body)


def broadcast(x: Any, root: int | None, device: Device | None, spare: Spare) -> ElasticOperation:
    x, signature = _checked(Kind.BROADCAST, x, device, True, root=root)

    def body(data_plane: DataPlane) -> Any:
        ids = [info.id for info in data_plane.same_shard]
        if root is not None and root not in ids:
            return None
        root_rank = 0 if root is None else ids.index(root)
        out = spare.take(x)
        data_plane.comm.broadcast(x, root_rank, out=out)
        return out

    return ElasticOperation(signature, body)


def all_gather(x: Any, device: Device | None) -> ElasticOperation:
    x, signature = _checked(Kind.ALL_GATHER, x, device, False)

    def body(data_plane: DataPlane) -> Any:
        out = _empty(x, (data_plane.comm.size, *x.shape))
        data_plane.comm.all_gather(out, x)
        return out

    return ElasticOperation(signature, body)


def reduce_scatter(
    x: Any, op: str, compress: str | None, device: Device | None
) -> ElasticOperation:
    x, signature = _checked(Kind.REDUCE_SCATTER, x, device, False, op, compress=compress)
    if not x.ndim:
        raise UsageError("reduce_scatter splits the first axis; give the array one")

    def body(data_plane: DataPlane) -> Any:
        comm, last = data_plane.comm, data_plane.comm.size - 1
        rows, extra = divmod(len(x), comm.size)
        own_rows = rows + extra if comm.rank == last else rows
        out = _empty(x, (own_rows, *x.shape[1:]))
        comm.reduce_scatter(out[:rows], x[: rows * comm.size], op, compress)
        if extra:
            comm.reduce(x[rows * comm.size :], last, op, out=out[rows:])
        return out

    return ElasticOperation(f"{signature} of {len(x)} rows", body)


def overwrite(x: Any, value: Any) -> None:
    if isinstance(x, np.ndarray):
        np.copyto(x, value)
    else:
        copy_tensor(_usable(x), value)


def _usable(x: Any) -> Any:
    """The array as a numpy array or a tensor on the same memory, if it can be one."""
    if isinstance(x, np.ndarray) or not hasattr(x, "__dlpack__"):
        return x
    import torch

    return x.detach() if isinstance(x, torch.Tensor) else torch.from_dlpack(x)


def _empty(like: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(like, np.ndarray):
        return np.empty(shape, like.dtype)
    return like.new_empty(shape)


def _checked(
    kind: Kind,
    x: Any,
    device: Device | None,
    writes: bool,
    op: str | None = None,
    root: int | None = None,
    compress: str | None = None,
) -> tuple[Any, str]:
    if op is not None and op not in [*Op]:
        raise UsageError(f"{op!r} is not an operation; use one of {', '.join(Op)}")
    x = _usable(x)
    array = describe(x, device, writes)
    if not (isinstance(x, np.ndarray) or hasattr(x, "new_empty")):
        raise UsageError(
            f"an elastic group needs a second array like this {type(x).__name__}, and cannot make "
            "one; pass a numpy, torch or DLPack array"
        )
    root = None if root is None else operator.index(root)
    call = Collective(kind, array.dtype, array.elements, Op(op) if op else None, root)
    _ = call.reduction  # Raises if the type lacks the operation.
    return x, (call if compress is None else compressed(call, compress)).signature


def _on_device(x: Any) -> bool:
    return not getattr(x, "is_cpu", True)


def await_device(x: Any, timeout: float) -> None:
    """Waits for what is now on the current stream, if the array is on a device."""
    x = _usable(x)
    if not _on_device(x):
        return
    import torch

    event, start = torch.accelerator.current_stream(x.device).record_event(), time.monotonic()
    while not event.query():
        waited = time.monotonic() - start
        if waited > timeout:
            raise DeadlineError(
                f"the work on the current stream of {x.device} did not finish within {timeout:g} "
                "s; look for a kernel that is stuck, or raise the timeout"
            )
        time.sleep(min(waited / 16, _MAX_PAUSE))
