"""Each of torch's calls, as calls of hetccl's. Every version of torch ends up here."""

import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from hetccl import settings
from hetccl.communicator import communicator_for
from hetccl.core.arrays import copy_tensor
from hetccl.core.group import Group
from hetccl.core.work import Work
from hetccl.engine import exits
from hetccl.engine.datatypes import Op
from hetccl.engine.errors import DeadlineError, UsageError
from hetccl.torch_backend import cpp_references, signals
from hetccl.torch_backend.hooks import is_profiling, untraced_methods
from hetccl.torch_backend.profiling import start_profiled
from hetccl.torch_backend.sparse import all_reduce_sparse
from hetccl.torch_backend.threads import Completer
from hetccl.torch_backend.timeouts import NO_TIMEOUT, CallTimeouts
from hetccl.torch_backend.transfers import Transfers
from hetccl.torch_backend.work import FinishedWork, TorchWork, WorkContext

METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("gather", "gather_single", "scatter", "alltoall", "all_to_all_single"),
    *("send", "recv", "recv_anysource"),
)
"""The methods that take tensors, by their names in torch 2.14."""

_OPS = {
    hash(getattr(dist.ReduceOp, "PRODUCT" if op is Op.PROD else op.name)): op.value for op in Op
}
"""The operations by hash, which is the number of a `ReduceOp` or its kind. `==` is slow."""
_DEFAULTS: Any = SimpleNamespace(reduceOp=dist.ReduceOp.SUM, rootRank=0, asyncOp=True)

Tensors = list[Tensor]
_Method = TypeVar("_Method", bound=Callable[..., TorchWork])
_JOIN_SECONDS = 5.0


def call(name: str, inputs: int = 0, is_collective: bool = True) -> Callable[[_Method], _Method]:
    """Adds to a method what all calls share: their order, timeouts, profiling and coalescing.

    The profile shows the call by `name`, with the tensors of its argument number `inputs`.
    """

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def wrapper(self: "Collectives", *args: Any, **named: Any) -> TorchWork:
            signals.wrap_handlers()
            cpp_references.release_dropped()
            completer = self._context.completer
            if is_collective:
                completer.await_callbacks()
            opts = named.get("opts") or (args[-1] if args else None)
            timeout = getattr(opts, "timeout", NO_TIMEOUT)
            if timeout > NO_TIMEOUT or self.timeouts.extension or is_profiling():
                start = functools.partial(method, self, *args, **named)
                if is_profiling():
                    shown = args[inputs : inputs + 1]
                    start = functools.partial(start_profiled, completer, name, shown, start)
                work = self.timeouts.start(timeout, start)
            else:
                work = method(self, *args, **named)
            self.calls += 1
            if self._coalesced is not None:
                self._coalesced.append(work)
            return work

        return cast(_Method, wrapper)

    return decorate


@untraced_methods
class Collectives:
    """Runs the calls of one of torch's groups. They have the arguments of a `ProcessGroup`'s."""

    def __init__(self, group: Group) -> None:
        self.comm = communicator_for(group)
        self.calls = 0
        self.timeouts = CallTimeouts(group.status)
        completer = Completer(lambda: group.status.timeout)
        self._context = WorkContext(group, completer, settings.waits_in_backward())
        self.finished = FinishedWork(self._context, [], [])
        self._transfers = Transfers(self.comm, self._context)
        self._coalesced: list[TorchWork] | None = None
        exits.register(self._at_exit)

    @call("all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        tensors = _listed(tensors)
        op, scale = _reduction(opts)
        async_op = _parts_are_async(opts, tensors)
        works = []
        for x in tensors:
            if x.is_sparse and len(tensors) == 1 and scale is _unscaled:
                work, finish = all_reduce_sparse(self.comm, x, op)
                return self._work([work], tensors, opts, finish)
            works.append(self.comm.all_reduce(scale(x), op, out=x, async_op=async_op))
        return self._work(works, tensors, opts)

    allreduce_coalesced = allreduce

    @call("reduce")
    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        tensors, root = _listed(tensors), opts.rootRank
        op, scale = _reduction(opts)
        async_op = _parts_are_async(opts, tensors)
        works = [self.comm.reduce(scale(x), root, op, out=x, async_op=async_op) for x in tensors]
        return self._work(works, tensors, opts)

    @call("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        tensors, root = _listed(tensors), getattr(opts, "rootRank", opts)
        async_op = _parts_are_async(opts, tensors)
        return self._work(
            [self.comm.broadcast(x, root, async_op=async_op) for x in tensors], tensors, opts
        )

    @call("all_gather", 1)
    def all_gather_single(self, outs: Tensors, xs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        outs = _listed(outs)
        pairs = zip(outs, _listed(xs), strict=True)
        async_op = _parts_are_async(opts, outs)
        return self._work(
            [self.comm.all_gather(*pair, async_op=async_op) for pair in pairs], outs, opts
        )

    @call("reduce_scatter", 1)
    def reduce_scatter_single(self, outs: Tensors, xs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        return self._reduce_scatter(_listed(outs), _listed(xs), opts)

    @call("all_to_all", 1)
    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], rows: list[int], opts: Any = _DEFAULTS
    ) -> TorchWork:
        counts = _counts(out, out_rows), _counts(x, rows)
        return self._work(
            [self.comm.all_to_all(out, x, *counts, async_op=_is_async(opts))], [out], opts
        )

    @call("gather", 1)
    def gather_single(self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS) -> TorchWork:
        work = self.comm.gather(out, x, opts.rootRank, async_op=_is_async(opts))
        return self._work([work], [out], opts)

    all_gather_single_coalesced = all_gather_single
    reduce_scatter_single_coalesced = reduce_scatter_single

    @call("all_gather", 1)
    def allgather(self, lists: list[Tensors], xs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        (outs,), (x,) = ([lists], [xs]) if isinstance(xs, Tensor) else (lists, xs)
        flat = _empty_flat(self._one_per_rank(outs, x))
        if all(out.numel() == x.numel() for out in outs):
            work = self.comm.all_gather(flat, x, async_op=_is_async(opts))
        else:
            copies = x.detach().flatten().repeat(len(outs))
            counts = [out.numel() for out in outs]
            work = self.comm.all_to_all(flat, copies, counts, async_op=_is_async(opts))
        return self._work([work], outs, opts, lambda: _unflatten(flat, outs))

    @call("all_gather", 1)
    def allgather_coalesced(
        self, lists: list[Tensors], xs: Tensors, opts: Any = _DEFAULTS
    ) -> TorchWork:
        """`lists` has a list like `xs` for each rank."""
        outs = [out for each in lists for out in each]
        like = [(x.dtype, x.numel()) for x in xs]
        if [(out.dtype, out.numel()) for out in outs] != like * self.comm.size:
            raise UsageError(
                f"the output needs, for each of {self.comm.size} ranks, a list like the input"
            )
        flat = _empty_flat(outs)
        work = self.comm.all_gather(flat, _flatten(xs), async_op=_is_async(opts))
        return self._work([work], outs, opts, lambda: _unflatten(flat, outs))

    @call("reduce_scatter", 1)
    def reduce_scatter(
        self, outs: Tensors, lists: list[Tensors], opts: Any = _DEFAULTS
    ) -> TorchWork:
        (out,), (xs,) = ([outs], [lists]) if isinstance(outs, Tensor) else (outs, lists)
        if all(x.numel() == out.numel() for x in self._one_per_rank(xs, out)):
            return self._reduce_scatter([out], [_flatten(xs)], opts)
        op, scale = _reduction(opts)
        async_op = _parts_are_async(opts, xs)
        works = [
            self.comm.reduce(scale(x), root, op, out=out, async_op=async_op)
            for root, x in enumerate(xs)
        ]
        return self._work(works, [out], opts)

    @call("gather", 1)
    def gather(self, lists: list[Tensors], xs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        (x,) = xs
        outs = lists[0] if opts.rootRank == self.comm.rank else []
        flat = _empty_flat(self._one_per_rank(outs, x, equal=True)) if outs else x
        work = self.comm.gather(flat, x, opts.rootRank, async_op=_is_async(opts))
        return self._work(
            [work], outs or [x], opts, (lambda: _unflatten(flat, outs)) if outs else None
        )

    @call("scatter", 1)
    def scatter(self, outs: Tensors, lists: list[Tensors], opts: Any = _DEFAULTS) -> TorchWork:
        (out,) = outs
        is_root = opts.rootRank == self.comm.rank
        flat = _flatten(self._one_per_rank(lists[0], out, equal=True)) if is_root else None
        work = self.comm.scatter(out, flat, opts.rootRank, async_op=_is_async(opts))
        return self._work([work], outs, opts)

    @call("all_to_all", 1)
    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = _DEFAULTS) -> TorchWork:
        flat = _empty_flat(self._one_per_rank(outs, xs[0]))
        packed = _flatten(self._one_per_rank(xs, xs[0]))
        counts = [out.numel() for out in outs], [x.numel() for x in xs]
        work = self.comm.all_to_all(flat, packed, *counts, async_op=_is_async(opts))
        return self._work([work], outs, opts, lambda: _unflatten(flat, outs))

    @call("barrier", 1)
    def barrier(self, opts: Any = None) -> TorchWork:
        """After it, the results of earlier collectives are in place, waited for or not.

        So are those of the receives that were waited for, if only on a stream.
        """
        context = self._context
        timeout = context.group.status.timeout
        work = TorchWork(context, [self.comm.barrier(async_op=_is_async(opts))], [])
        work.after_wait = (lambda: context.completer.drain(timeout), context.group.flush)
        return work

    def monitored_barrier(self, timeout: timedelta) -> None:
        """Any barrier names the ranks that it misses. This one's error starts as Gloo's does."""
        try:
            self.barrier(SimpleNamespace(timeout=max(timeout, timedelta(milliseconds=1)))).wait()
        except DeadlineError as error:
            words = f"Rank {self.comm.rank} timed out in monitoredBarrier: {error}"
            raise DeadlineError(words) from None

    @call("send", is_collective=False)
    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> TorchWork:
        (x,) = tensors
        return self._transfers.send(x, dst, tag)

    @call("recv", is_collective=False)
    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> TorchWork:
        (x,) = tensors
        return self._transfers.recv(x, src, tag)

    @call("recvAnySource", is_collective=False)
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        (x,) = tensors
        return self._transfers.recv(x, None, tag)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> TorchWork:
        """One work for all the calls since `start_coalescing`."""
        works, self._coalesced = self._coalesced or [], None
        whole = TorchWork(
            self._context,
            [part for work in works for part in work.parts],
            [output for work in works for output in work.result()],
            lambda: [work.wait() for work in works],
        )
        whole.in_order = all(work.in_order for work in works)
        return whole

    def abort(self) -> None:
        self.comm.abort()
        self.shutdown()

    def shutdown(self) -> None:
        exits.unregister(self._at_exit)
        self.comm.close()
        self._context.completer.stop(_JOIN_SECONDS)
        cpp_references.release_dropped()
        signals.unwrap_handlers()  # Any other group wraps them again with its next call.

    def _at_exit(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        self._context.group.close_at_exit()
        self._context.completer.stop(_JOIN_SECONDS)

    def _reduce_scatter(self, outs: Tensors, xs: Tensors, opts: Any) -> TorchWork:
        pairs = zip(outs, xs, strict=True)
        op, scale = _reduction(opts)
        async_op = _parts_are_async(opts, xs)
        works = [self.comm.reduce_scatter(out, scale(x), op, async_op=async_op) for out, x in pairs]
        return self._work(works, outs, opts)

    def _work(
        self,
        works: list[Work],
        outputs: Tensors,
        opts: Any,
        finish: Callable[[], object] | None = None,
    ) -> TorchWork:
        """What torch gets for these works. `finish` copies the results to the outputs."""
        if not _is_async(opts):
            if finish or len(works) != 1:
                TorchWork(self._context, works, outputs, finish).wait()
            elif works[0].is_waited_for:
                self._context.guard_gradients(works[0])
            return self.finished
        work = TorchWork(self._context, works, outputs, finish)
        if finish or any(map(Work.writes_back, works)):
            work.own_future()  # It copies the results out, even if the caller never waits.
        return work

    def _one_per_rank(self, tensors: Tensors, like: Tensor, equal: bool = False) -> Tensors:
        if len(tensors) != self.comm.size or any(x.dtype != like.dtype for x in tensors):
            raise UsageError(
                f"the list needs a {like.dtype} tensor for each of {self.comm.size} ranks"
            )
        if equal and any(x.numel() != like.numel() for x in tensors):
            raise UsageError(f"each tensor in the list needs {like.numel()} elements")
        return tensors


def _listed(tensors: Tensors | Tensor) -> Tensors:
    """A group's methods also take a bare tensor."""
    return tensors if isinstance(tensors, (list, tuple)) else [tensors]


def _reduction(opts: Any) -> tuple[str, Callable[[Tensor], Tensor]]:
    """The operation, and what to do to each input first."""
    op = getattr(opts, "reduceOp", opts)
    if name := _OPS.get(hash(op)):
        return name, _unscaled
    factor = op.__getstate__()[1] if hasattr(op, "op") else None
    if factor is None:
        raise UsageError("PREMUL_SUM needs a factor; use dist._make_nccl_premul_sum(factor)")
    return "sum", functools.partial(_scaled, factor)


def _unscaled(x: Tensor) -> Tensor:
    return x


def _scaled(factor: float | Tensor, x: Tensor) -> Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        raise UsageError(f"PREMUL_SUM is for floating-point tensors, not {x.dtype}; use SUM")
    if isinstance(factor, Tensor):
        factor = factor.detach().reshape(()).to(x.device)
    return x.detach() * factor


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _parts_are_async(opts: Any, parts: Tensors) -> bool:
    """A call of several parts starts them all before it blocks, when a signal's handler may run."""
    return _is_async(opts) or (len(parts) > 1 and parts[0].is_cpu)


def _counts(x: Tensor, rows: Sequence[int]) -> list[int] | None:
    return [count * math.prod(x.shape[1:]) for count in rows] or None


def _empty_flat(tensors: Tensors) -> Tensor:
    return tensors[0].new_empty(sum(x.numel() for x in tensors))


def _flatten(tensors: Tensors) -> Tensor:
    """Autocast would refuse some types to `cat`, but it leaves a call with `out` alone."""
    return torch.cat([x.detach().reshape(-1) for x in tensors], out=_empty_flat(tensors))


def _unflatten(flat: Tensor, tensors: Tensors) -> None:
    start = 0
    for x in tensors:
        copy_tensor(x, flat[start : start + x.numel()].view(x.shape))
        start += x.numel()
