"""What torch finds behind a group: from 2.14 a `Backend`, which its dispatcher calls."""

import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from hetccl.torch_backend.collectives import METHODS, Collectives
from hetccl.torch_backend.hooks import untraced_methods
from hetccl.torch_backend.signals import uninterrupted
from hetccl.torch_backend.work import TorchWork

HAS_PYTHON_BACKEND = torch.__version__ >= (2, 14)  # type: ignore[operator]


class _LatestWork(threading.local):
    """Passes a work around torch's dispatcher, which would wrap it."""

    reference: "weakref.ref[TorchWork] | None" = None


def _forwarder(method: str) -> Callable[..., TorchWork]:
    run = getattr(Collectives, method)

    def forward(self: "BackendHetccl", *args: Any, **named: Any) -> TorchWork:
        work: TorchWork = run(self.collectives, *args, **named)
        self._latest.reference = weakref.ref(work)
        return work

    return uninterrupted(forward)


def _with_collectives(cls: type["BackendHetccl"]) -> type["BackendHetccl"]:
    for name in (*METHODS, "barrier"):
        setattr(cls, name, _forwarder(name))
    cls.allreduce_sparse = _forwarder("allreduce")  # type: ignore[attr-defined]
    return cls


@untraced_methods
@_with_collectives
class BackendHetccl(Backend):
    """Hands the dispatcher's calls to the implementation that all versions of torch share."""

    supports_splitting = supports_coalescing = supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False

    def __init__(self, collectives: Collectives) -> None:
        super().__init__(collectives.comm.rank, collectives.comm.size)
        self.collectives, self._latest = collectives, _LatestWork()

    def take_work(self) -> TorchWork | None:
        """The work of this thread's latest call. It is returned only once."""
        reference, self._latest.reference = self._latest.reference, None
        return reference() if reference else None

    def getBackendName(self) -> str:
        return "hetccl"

    def _get_sequence_number_for_group(self) -> int:
        return self.collectives.calls

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self.collectives.monitored_barrier(getattr(opts, "timeout", opts))

    def start_coalescing(self) -> None:
        self.collectives.start_coalescing()

    def end_coalescing(self) -> TorchWork:
        return self.collectives.end_coalescing()

    def set_timeout(self, timeout: timedelta) -> None:
        self.collectives.timeouts.set_default(timeout)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self.collectives.abort()

    def shutdown(self) -> None:
        self.collectives.shutdown()


class BackendStandIn:
    """Answers the questions that torch 2.13 and older put to a group's backend."""

    supports_splitting = supports_coalescing = False
    supports_time_estimate = supports_shrinking = False

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def name(self) -> str:
        return "hetccl"

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._collectives.timeouts.set_default(timeout)

    def as_seen_by(self, caller: FrameType) -> "BackendStandIn":
        """`_set_pg_timeout` ignores a backend unless it is an instance of Gloo's or NCCL's."""
        is_setting_timeout = caller.f_code.co_name == "_set_pg_timeout"
        return _PassesForGloo(self._collectives) if is_setting_timeout else self


class _PassesForGloo(BackendStandIn):
    """A stand-in that `isinstance` takes for Gloo's backend."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dist.ProcessGroupGloo
