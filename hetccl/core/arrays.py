"""Finds the bytes of a user's array: numpy, torch, CuPy, or anything else that speaks DLPack.

An array that the rank cannot use where it is (it has gaps, or is on the host of a rank with a real
device) is replaced by a dense copy, which is written back when the collective is waited for.
"""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hetccl.device import Device
from hetccl.engine.datatypes import DType
from hetccl.engine.errors import UsageError

_ROW_MAJOR_NPU_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW.


class WriteBack:
    """Copies results to where the caller wants them. It runs once, however often it is called.

    Threads and streams other than the one that did the copy are ordered after it.
    """

    def __init__(self, copy: Callable[[], object], device: Any = None) -> None:
        self._copy: Callable[[], object] | None = copy
        self._device = None if device is None or device.type == "cpu" else device
        self._lock = threading.Lock()
        self._event = None

    def __call__(self) -> None:
        with self._lock:
            if self._copy is not None:
                self._copy()
                self._copy = None
                if self._device:
                    self._event = _current_stream(self._device).record_event()
            elif self._event is not None:
                _current_stream(self._device).wait_event(self._event)


class Array(NamedTuple):
    """The dense memory that stands for one of the user's arrays."""

    address: int
    elements: int
    dtype: DType
    owner: object
    """Keeps the memory alive."""
    stream: Callable[[], int] | None = None
    """Gives the caller's current stream, if the memory is a device's."""
    write_back: WriteBack | None = None
    on_host: bool = True
    """Whether the caller reads it from the host, and so has to wait there."""
    is_stream_ordered: bool = False
    """Whether, once freed, its memory is used again only behind the work on its stream."""

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.size


@dataclass(frozen=True, slots=True)
class Access:
    """How the caller gets at the arrays of a call."""

    on_host: bool = True
    streams: tuple[Callable[[], int], ...] = ()
    write_backs: tuple[WriteBack, ...] = ()
    is_stream_ordered: bool = False

    @classmethod
    def to(cls, arrays: Sequence[Array]) -> "Access":
        return cls(
            not arrays or any(array.on_host for array in arrays),
            tuple({array.stream for array in arrays if array.stream}),
            tuple({array.write_back: None for array in arrays if array.write_back}),
            all(array.is_stream_ordered for array in arrays),
        )

    def current_streams(self) -> list[int]:
        return [stream() for stream in self.streams]

    def write_back(self) -> None:
        for write_back in self.write_backs:
            write_back()


def describe(x: Any, device: Device | None, writes: bool, copy: bool = False) -> Array:
    """Check an array, and find its memory. With `copy`, it is copied even if it is usable."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        return _describe_tensor(x, device, writes, copy)
    if isinstance(x, np.ndarray):
        return _describe_numpy(x, device, writes, copy)
    if hasattr(x, "__cuda_array_interface__"):
        return _describe_device_array(x, device, writes, copy)
    if hasattr(x, "__dlpack__"):
        return _describe_dlpack(x, device, writes, copy)
    raise UsageError(f"a {type(x).__name__} is not an array; pass a numpy, torch or DLPack array")


def is_itself(array: Array | None, x: Any, address: int) -> bool:
    """Whether it describes `x` at this address, with no stand-in and no stream of its own."""
    if array is None:
        return True
    has_own_stream = array.stream and not isinstance(x, sys.modules["torch"].Tensor)
    return array.owner is x and array.address == address and not has_own_stream


def _aligned(address: int, dtype: DType) -> bool:
    return address % math.gcd(dtype.size, 16) == 0


@cache
def _torch_dtype(dtype: Any) -> DType:
    return DType(str(dtype).removeprefix("torch."), dtype.itemsize)


@cache
def _numpy_dtype(dtype: np.dtype[Any]) -> DType:
    if dtype.hasobject or not dtype.itemsize:
        raise UsageError(f"elements of type {dtype} cannot be sent; convert them to numbers")
    return DType(dtype.name, dtype.itemsize)


def _describe_tensor(x: Any, device: Device | None, writes: bool, copy: bool) -> Array:
    if hasattr(x, "trigger_wait"):  # A functional collective's result, which wraps the tensor.
        x = x.trigger_wait()
    torch, on_host = sys.modules["torch"], x.is_cpu
    if x.layout is not torch.strided:
        advice = "call to_dense() on it, or make its embedding with sparse=False"
        raise UsageError(f"a {x.layout} tensor cannot be sent; {advice}")
    home = None if device is None or device.emulated else _torch_device(device)
    if not on_host and x.device != home:
        raise UsageError(
            f"the tensor is on {x.device}, but this rank works on {home or 'the host'}; choose the "
            "device before creating the group, or set HETCCL_VENDOR"
        )
    dense, write_back = x, None
    dtype, address = _torch_dtype(x.dtype), x.data_ptr()
    count = x.numel()
    if count and address in (0, x.storage_offset() * dtype.size):
        raise UsageError(f"this {type(x).__name__} has no memory of its own; pass its local tensor")
    usable = x.is_contiguous() and _aligned(address, dtype) and not (x.is_conj() or x.is_neg())
    if copy or not usable or (home and on_host) or (home and _is_tiled(x)):
        axes = zip(x.shape, x.stride(), strict=True)
        if writes and any(size > 1 and not step for size, step in axes):
            raise UsageError("the output's elements share memory, as after expand(); clone it")
        if device and home and on_host:
            return _stand_in_on_device(x, device, writes)
        dense = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())
        write_back = WriteBack(lambda: copy_tensor(x, dense), x.device) if writes else None
        address = dense.data_ptr()
    stream = None if home is None else _torch_stream(home)
    return Array(
        address, count, dtype, dense, stream, write_back, on_host, is_stream_ordered=not on_host
    )


def _is_tiled(x: Any) -> bool:
    """Whether it is in one of Ascend's private formats, such as FRACTAL_NZ. A copy is in none."""
    if x.device.type != "npu":
        return False
    return int(sys.modules["torch_npu"].get_npu_format(x)) not in _ROW_MAJOR_NPU_FORMATS


def _describe_dlpack(x: Any, device: Device | None, writes: bool, copy: bool) -> Array:
    import torch

    array = _describe_tensor(torch.from_dlpack(x), device, writes, copy)
    return array._replace(is_stream_ordered=False)  # The memory is not from torch's allocator.


def _stand_in_on_device(x: Any, device: Device, writes: bool) -> Array:
    """A host tensor's copies have a stream of their own, so they wait for no other device work."""
    torch, stream = sys.modules["torch"], device.host_stream
    with device.torch_stream(stream):
        dense = torch.empty(x.shape, dtype=x.dtype, device=_torch_device(device)).copy_(x.detach())

    def copy_back() -> None:
        with device.torch_stream(stream):
            copy_tensor(x, dense)

    write_back = WriteBack(copy_back) if writes else None
    return Array(dense.data_ptr(), x.numel(), _torch_dtype(x.dtype), dense, None, write_back)


def copy_tensor(x: Any, dense: Any) -> None:
    """Copy into `x`. Like a collective's own write, this leaves the version counter alone."""
    torch = sys.modules["torch"]
    with torch.inference_mode(x.is_inference()):
        x.data.copy_(dense)
    used_on_this_stream(x, dense)


def used_on_this_stream(*tensors: Any) -> None:
    """Keep torch from reusing a freed tensor's memory before the current stream is done with it."""
    for x in tensors:
        if not x.is_cpu:
            x.record_stream(_current_stream(x.device))


@cache
def _torch_device(device: Device) -> Any:
    return sys.modules["torch"].device(device.vendor.device_type, device.index)


@cache
def _torch_stream(home: Any) -> Callable[[], int]:
    raw = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
    if raw and home.type == "cuda":  # As Inductor's code does, since a `Stream` is slow to make.
        return partial(raw, home.index)
    return lambda: int(getattr(_current_stream(home), f"{home.type}_stream"))


def _current_stream(device: Any) -> Any:
    return getattr(sys.modules["torch"], device.type).current_stream(device)


def _describe_numpy(x: Any, device: Device | None, writes: bool, copy: bool) -> Array:
    dtype, flags = _numpy_dtype(x.dtype), x.flags
    if writes and not flags.writeable:
        raise UsageError("the output array is read-only; pass a copy of it")
    on_device = device is not None and not device.emulated
    address = x.ctypes.data
    usable = flags.c_contiguous and x.dtype.isnative and _aligned(address, dtype)
    if usable and not (copy or on_device):
        return Array(address, x.size, dtype, x)
    dense = np.array(x, x.dtype.newbyteorder("="), order="C")
    array = Array(dense.ctypes.data, x.size, dtype, dense)
    if on_device:
        import torch

        raw = torch.from_numpy(dense.reshape(-1).view(np.uint8))
        array = _describe_tensor(raw, device, writes, False)._replace(elements=x.size, dtype=dtype)

    def write_back() -> None:
        if array.write_back:
            array.write_back()
        np.copyto(x, dense)

    return array._replace(write_back=WriteBack(write_back) if writes else None)


def _describe_device_array(x: Any, device: Device | None, writes: bool, copy: bool) -> Array:
    if device is None:
        raise UsageError("the array is on a device, but this is a cpu rank; set HETCCL_VENDOR")
    interface = x.__cuda_array_interface__
    address, read_only = interface["data"]
    if writes and read_only:
        raise UsageError("the output array is read-only; pass a copy of it")

    def stream() -> int:
        handle = x.__cuda_array_interface__.get("stream")
        return 0 if handle in (None, 1) else int(handle)  # Both name the default stream.

    dtype = _numpy_dtype(np.dtype(getattr(x, "dtype", interface["typestr"])))
    shape = interface["shape"]
    dense = tuple(dtype.size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if copy or tuple(interface.get("strides") or dense) != dense:
        if device.emulated or not hasattr(x, "__dlpack__"):  # torch makes the copy.
            raise UsageError(
                f"this {type(x).__name__} has gaps or overlaps the output, and cannot be copied "
                "here; pass a dense array of its own"
            )
        return _describe_dlpack(x, device, writes, copy)
    return Array(address, math.prod(shape), dtype, x, stream, on_host=False)
