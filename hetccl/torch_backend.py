"""The `torch.distributed` backend: each of torch's calls as calls of a `Communicator`."""

import atexit
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hetccl.arrays import copy_tensor
from hetccl.communicator import Communicator
from hetccl.engine.errors import UsageError
from hetccl.torch_work import Completer, TorchWork
from hetccl.work import Work

_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.BAND: "band",
    dist.ReduceOp.BOR: "bor",
    dist.ReduceOp.BXOR: "bxor",
}
_DEFAULTS: Any = SimpleNamespace(reduceOp=dist.ReduceOp.SUM, rootRank=0, asyncOp=True)
_JOIN_SECONDS = 5.0

Tensors = list[Tensor]


class ProcessGroupHetccl(dist.ProcessGroup):
    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._store, self._name = options.store, options.group_id
        timeout, members = options.timeout.total_seconds(), options.global_ranks_in_group
        self._comm: Communicator
        if members and isinstance(world := dist.group.WORLD, ProcessGroupHetccl):
            self._comm = world._comm._derive(options.store, "hetccl", members, timeout)
        else:
            self._comm = Communicator(options.store, self.rank(), self.size(), timeout=timeout)
        self._completer = Completer()
        if (device := self._comm._device) and not device.emulated:
            # Streams are made ahead, never while one waits on a flag. This fills torch's pool.
            getattr(torch, device.vendor.device_type).Stream(device.index)
        atexit.register(self._at_exit)

    def allreduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        tensors, op, later = _listed(tensors), _op(opts), _is_async(opts)
        return self._work([self._comm.all_reduce(x, op, async_op=later) for x in tensors], tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        tensors, root, op, later = _listed(tensors), opts.rootRank, _op(opts), _is_async(opts)
        return self._work(
            [self._comm.reduce(x, root, op, async_op=later) for x in tensors], tensors
        )

    def broadcast(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        tensors, root, later = _listed(tensors), getattr(opts, "rootRank", opts), _is_async(opts)
        return self._work([self._comm.broadcast(x, root, async_op=later) for x in tensors], tensors)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS) -> TorchWork:
        return self.all_gather_single_coalesced([out], [x], opts)

    def all_gather_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        pairs, later = zip(outs, xs, strict=True), _is_async(opts)
        return self._work([self._comm.all_gather(*pair, async_op=later) for pair in pairs], outs)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS) -> TorchWork:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        pairs, op, later = zip(outs, xs, strict=True), _op(opts), _is_async(opts)
        works = [self._comm.reduce_scatter(*pair, op, async_op=later) for pair in pairs]
        return self._work(works, outs)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], rows: list[int], opts: Any = _DEFAULTS
    ) -> TorchWork:
        counts = _counts(out, out_rows), _counts(x, rows)
        return self._work([self._comm.all_to_all(out, x, *counts, async_op=_is_async(opts))], [out])

    # The names in torch 2.11 and 2.12.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def allgather(self, lists: list[Tensors], xs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        (outs,), (x,) = ([lists], [xs]) if isinstance(xs, Tensor) else (lists, xs)
        flat = _room_for(self._one_each(outs, x))
        if all(out.numel() == x.numel() for out in outs):
            work = self._comm.all_gather(flat, x, async_op=_is_async(opts))
        else:
            copies, counts = x.detach().flatten().repeat(len(outs)), [o.numel() for o in outs]
            work = self._comm.all_to_all(flat, copies, counts, async_op=_is_async(opts))
        return self._work([work], outs, lambda: _unflatten(flat, outs))

    def reduce_scatter(
        self, outs: Tensors, lists: list[Tensors], opts: Any = _DEFAULTS
    ) -> TorchWork:
        (out,), (xs,) = outs, lists
        if all(x.numel() == out.numel() for x in self._one_each(xs, out)):
            return self.reduce_scatter_single(out, _flatten(xs), opts)
        op, later = _op(opts), _is_async(opts)
        works = [self._comm.reduce(x, r, op, out=out, async_op=later) for r, x in enumerate(xs)]
        return self._work(works, outs)

    def gather(self, lists: list[Tensors], xs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        (x,), outs = xs, lists[0] if opts.rootRank == self._comm.rank else []
        flat = _room_for(self._one_each(outs, x, equal=True)) if outs else x
        work = self._comm.gather(flat, x, opts.rootRank, async_op=_is_async(opts))
        return self._work([work], outs, lambda: _unflatten(flat, outs))

    def scatter(self, outs: Tensors, lists: list[Tensors], opts: Any = _DEFAULTS) -> TorchWork:
        (out,), is_root = outs, opts.rootRank == self._comm.rank
        flat = _flatten(self._one_each(lists[0], out, equal=True)) if is_root else None
        work = self._comm.scatter(out, flat, opts.rootRank, async_op=_is_async(opts))
        return self._work([work], outs)

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        flat, packed = _room_for(self._one_each(outs, xs[0])), _flatten(self._one_each(xs, xs[0]))
        counts = [out.numel() for out in outs], [x.numel() for x in xs]
        work = self._comm.all_to_all(flat, packed, *counts, async_op=_is_async(opts))
        return self._work([work], outs, lambda: _unflatten(flat, outs))

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> TorchWork:
        return self._work([self._comm.send(x, dst, tag, async_op=True) for x in tensors], tensors)

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> TorchWork:
        works = [self._comm.recv(x, src, tag, async_op=True) for x in tensors]
        return TorchWork(self._completer, works, tensors, source=src)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        raise UsageError("hetccl, like NCCL, cannot receive from any source; pass `src`")

    def barrier(self, opts: Any = _DEFAULTS) -> TorchWork:
        return self._work([self._comm.barrier(async_op=_is_async(opts))], [])

    def abort(self) -> None:
        self._comm.abort()
        self.shutdown()

    def shutdown(self) -> None:
        atexit.unregister(self._at_exit)
        self._comm.close()
        self._completer.stop(_JOIN_SECONDS)

    def _at_exit(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        self._comm._group.close_at_exit()
        self._completer.stop(_JOIN_SECONDS)

    # torch keeps these in the C++ backends of a group, which one written in Python does not have.

    def getBackendName(self) -> str:
        return "hetccl"

    def get_group_store(self) -> Any:
        return self._store

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        device = self._comm._device
        real = [torch.device(device.vendor.device_type)] if device and not device.emulated else []
        return [*real, torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        unsupported = ("splitting", "coalescing", "time_estimate", "shrinking")
        return SimpleNamespace(**{f"supports_{feature}": False for feature in unsupported})

    def _work(
        self, works: list[Work], outputs: Tensors, finish: Callable[[], object] | None = None
    ) -> TorchWork:
        return TorchWork(self._completer, works, outputs, finish)

    def _one_each(self, tensors: Tensors, like: Tensor, equal: bool = False) -> Tensors:
        if len(tensors) != self._comm.size or any(x.dtype != like.dtype for x in tensors):
            raise UsageError(
                f"the list needs a {like.dtype} tensor for each of {self._comm.size} ranks"
            )
        if equal and any(x.numel() != like.numel() for x in tensors):
            raise UsageError(f"each tensor in the list needs {like.numel()} elements")
        return tensors


def _listed(tensors: Tensors | Tensor) -> Tensors:
    """A group's methods also take a bare tensor."""
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _op(opts: Any) -> str:
    op = getattr(opts, "reduceOp", opts)
    if (name := _OPS.get(getattr(op, "op", op))) is None:
        raise UsageError("PREMUL_SUM is not supported; scale the tensor, and use SUM")
    return name


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _counts(x: Tensor, rows: Sequence[int]) -> list[int] | None:
    return [count * math.prod(x.shape[1:]) for count in rows] or None


def _room_for(tensors: Tensors) -> Tensor:
    return tensors[0].new_empty(sum(x.numel() for x in tensors))


def _flatten(tensors: Tensors) -> Tensor:
    return torch.cat([x.detach().reshape(-1) for x in tensors])


def _unflatten(flat: Tensor, tensors: Tensors) -> None:
    start = 0
    for x in tensors:
        copy_tensor(x, flat[start : start + x.numel()].view(x.shape))
        start += x.numel()
