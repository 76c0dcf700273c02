"""The group that torch's users hold. It sends each call to hetccl, Gloo or torch's dispatcher.

From torch 2.14 every call goes through the dispatcher, to a `Backend` written in Python. Before,
a Python backend can only be a `ProcessGroup`, which the dispatcher cannot reach. Either way the
caller gets hetccl's own `Work`: the one that torch wraps it in forwards only two of its methods.
"""

import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from hetccl.bootstrap.create import create_group, create_subgroup
from hetccl.core.group import Group, GroupOptions
from hetccl.diagnosis import directory
from hetccl.torch_backend.backend import HAS_PYTHON_BACKEND, BackendHetccl, BackendStandIn
from hetccl.torch_backend.collectives import METHODS, Collectives
from hetccl.torch_backend.creation import GroupRequest
from hetccl.torch_backend.functional import register_kernels
from hetccl.torch_backend.hooks import dispatch_modes, untraced_methods
from hetccl.torch_backend.signals import uninterrupted
from hetccl.torch_backend.work import TorchWork

_CPU = torch.device("cpu")
_OLD_NAMES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}


def _first_tensor(arguments: Any) -> Tensor | None:
    for argument in arguments:
        if isinstance(argument, Tensor):
            return argument
        if isinstance(argument, list) and (found := _first_tensor(argument)) is not None:
            return found
    return None


def _entry_point(name: str, method: str) -> Callable[..., Any]:
    """The group's method `name`, which `Collectives` has as `method`."""
    run = getattr(Collectives, method)
    dispatch = getattr(dist.ProcessGroup, name, None)

    def through_backend(self: "ProcessGroupHetccl", *args: Any, **named: Any) -> Any:
        if self._gloo:
            x = _first_tensor([*args, *named.values()])
            if x is not None and x.is_cpu:
                # torch holds the GIL through a call on a group that is written in Python. Gloo
                # would then deadlock with its own thread, which takes the GIL to free a tensor.
                return dispatch(self._dispatched, *args, **named)  # type: ignore[misc]
        self._backend.take_work()
        wrapped = dispatch(self, *args, **named)  # type: ignore[misc]
        return self._backend.take_work() or wrapped

    def around_dispatcher(self: "ProcessGroupHetccl", *args: Any, **named: Any) -> Any:
        x = args[0][0] if args and type(args[0]) is list and args[0] else None
        if not isinstance(x, Tensor):  # That was the usual case, which is worth the short cut.
            x = _first_tensor(args)
        if x is not None and dispatch:
            has_no_data = x.is_meta or (type(x) is not Tensor and is_fake(x))
            if has_no_data or (self._gloo and x.is_cpu):
                return dispatch(self._dispatched, *args, **named)
        if not HAS_PYTHON_BACKEND and dispatch_modes():
            warnings.warn(
                "before torch 2.14, a dispatch mode such as CommDebugMode does not see hetccl's "
                "collectives; upgrade torch, or use the functional collectives",
                stacklevel=3,
            )
        return run(self._collectives, *args, **named)

    # torch's `Backend` cannot forward `gather_single` to Python.
    uses_backend = HAS_PYTHON_BACKEND and method != "gather_single"
    chosen = through_backend if uses_backend else around_dispatcher
    # pybind11 tells a call of the base class's method from an override by the caller's name.
    chosen.__code__ = chosen.__code__.replace(co_name=name)
    return uninterrupted(chosen)


def _with_entry_points(cls: type["ProcessGroupHetccl"]) -> type["ProcessGroupHetccl"]:
    names = {name: name for name in METHODS} | ({} if HAS_PYTHON_BACKEND else _OLD_NAMES)
    for name, method in names.items():
        setattr(cls, name, _entry_point(name, method))
    return cls


@untraced_methods
@_with_entry_points
class ProcessGroupHetccl(dist.ProcessGroup):
    """One of torch's groups, over one of hetccl's."""

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        creation = GroupRequest.under_way(options)
        # torch's last prefix is a device's name, which may be `cuda` here and `npu` on a peer.
        # Every release meets under `cpu/`, so that one can refuse another by name.
        self._store = dist.PrefixStore("cpu/", options.store.underlying_store)
        self._name = options.group_id
        # `bound_device_id` stays unset, or a `DeviceMesh` would try to split the group.
        self._gloo = creation.gloo
        self.core_group = self._create_group(options, creation.device_index)
        self._collectives = Collectives(self.core_group)
        backend_class = BackendHetccl if HAS_PYTHON_BACKEND else BackendStandIn
        self._backend: Any = backend_class(self._collectives)
        self._dispatched = creation.plain_group
        """Has no method in Python, so its calls go to the dispatcher, and from there to Gloo."""
        self._register_backends()

    def _create_group(self, options: Any, device_index: int | None) -> Group:
        members = options.global_ranks_in_group  # The default group has none.
        own_options = GroupOptions(options.timeout.total_seconds(), job_ranks=members)
        world = dist.group.WORLD
        if members and isinstance(world, ProcessGroupHetccl):
            return create_subgroup(world.core_group, self._store, "hetccl", members, own_options)
        group = create_group(
            self._store, "hetccl", self.rank(), self.size(), own_options, device_index=device_index
        )
        addresses = [info.address for info in group.peer_infos]
        if members:  # The default group is another backend's.
            own = addresses[group.rank]
            directory.publish_own(self._store, own, dist.get_rank(), dist.get_world_size())
        elif group.rank == 0:
            directory.publish(self._store, addresses)
        return group

    def _register_backends(self) -> None:
        kinds = dist.ProcessGroup.BackendType
        if self._gloo:
            self._register_backend(_CPU, kinds.GLOO, self._gloo)
        for device in self._device_types:
            register_kernels(device.type)
            if HAS_PYTHON_BACKEND and not (self._gloo and device == _CPU):
                self._register_backend(device, kinds.CUSTOM, self._backend)
        if HAS_PYTHON_BACKEND:
            # Also where this rank has no such device, so that the error is hetccl's own.
            self._register_backend(torch.device("cuda"), kinds.CUSTOM, self._backend)
            self._set_default_backend(kinds.CUSTOM)
        if (own := self.core_group.device) and not own.emulated:
            # Streams are made ahead, never while one waits on a flag. This fills torch's pool.
            getattr(torch, own.vendor.device_type).Stream(own.index)

    @uninterrupted
    def barrier(self, opts: Any = None) -> TorchWork:
        """It has no tensor to choose a backend by, and every rank must choose the same."""
        return self._collectives.barrier(opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._collectives.monitored_barrier(timeout)

    def _start_coalescing(self, device: torch.device) -> None:
        self._collectives.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> TorchWork:
        return self._collectives.end_coalescing()

    def set_timeout(self, timeout: timedelta) -> None:
        self._collectives.timeouts.set_default(timeout)
        if self._gloo:
            name = "set_timeout" if HAS_PYTHON_BACKEND else "_set_default_timeout"
            getattr(self._gloo, name)(timeout)

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self._collectives.timeouts.extend(timeout)

    def counters(self) -> dict[str, Any]:
        return self.core_group.counters()

    def abort(self) -> None:
        self._collectives.abort()
        if self._gloo:
            self._gloo.abort()

    def shutdown(self) -> None:
        self._collectives.shutdown()
        if self._gloo:
            self._gloo.shutdown()

    # torch keeps these in a group's backends, which before 2.14 one in Python does not have.

    def getBackendName(self) -> str:
        return "hetccl"

    _get_backend_name = getBackendName

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives.calls

    def _set_sequence_number_for_group(self) -> None:
        """Ranks count from 0, so they have nothing to agree on."""

    def _set_group_name(self, name: Any) -> None:
        self._name = name
        dist.ProcessGroup._set_group_name(self._dispatched, name)
        if HAS_PYTHON_BACKEND:
            super()._set_group_name(name)

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        device = self.core_group.device
        real = [torch.device(device.vendor.device_type)] if device and not device.emulated else []
        return [*real, _CPU]

    def _get_backend(self, device: torch.device) -> Any:
        if self._gloo and torch.device(device).type == "cpu":
            return self._gloo
        if not HAS_PYTHON_BACKEND:
            return self._backend.as_seen_by(sys._getframe(1))
        return self._backend

    get_backend = _get_backend
