"""Elementwise operations by torch, on tensors that are laid over raw addresses."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hetccl.engine import datatypes as dt
from hetccl.engine.compression import Codec, Compression
from hetccl.engine.datatypes import DType, Op, Reduction, reductions
from hetccl.engine.errors import VendorError
from hetccl.vendors.base import Elementwise
from hetccl.vendors.codec import Int8Blocks

if TYPE_CHECKING:
    from torch import Tensor

# torch stores the wider unsigned types, but does not compute with them.
_INTEGERS = (*dt.SIGNED, dt.UINT8)
_NUMERIC = (*dt.ARITHMETIC, Op.AVG)
NPU_REDUCTIONS = reductions(_INTEGERS, _NUMERIC + dt.BITWISE) | reductions(
    (dt.FLOAT16, dt.BFLOAT16, dt.FLOAT32), _NUMERIC
)
GPU_REDUCTIONS = (
    NPU_REDUCTIONS
    | reductions((dt.FLOAT64,), _NUMERIC)
    | reductions(dt.COMPLEX, (Op.SUM, Op.PROD, Op.AVG))
)

_FUNCTIONS = {
    Op.SUM: "add",
    Op.PROD: "mul",
    Op.MIN: "minimum",
    Op.MAX: "maximum",
    Op.BAND: "bitwise_and",
    Op.BOR: "bitwise_or",
    Op.BXOR: "bitwise_xor",
}
_PARTS = {dt.COMPLEX64: dt.FLOAT32, dt.COMPLEX128: dt.FLOAT64}
_MAX_VIEWS = 4096

TensorAt = Callable[[int], "Tensor"]


class TorchElementwise(Elementwise):
    """Runs elementwise operations on any torch device. A subclass selects the stream."""

    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._view = functools.lru_cache(_MAX_VIEWS)(self._new_view)
        """Making a tensor takes longer than launching a kernel. None of them owns its memory."""
        self._blocks = functools.lru_cache(_MAX_VIEWS)(self._new_blocks)
        self._generator = functools.cache(self._new_generator)
        """Its own, so that the user's random numbers stay as they are."""

    @contextmanager
    def _on_stream(self, stream: int) -> Iterator[Any]:
        """Send torch's work to the stream, and yield its device."""
        yield self._torch.device("cpu")

    def _tensor(self, address: int, nbytes: int, dtype: DType, device: Any) -> Tensor:
        torch = self._torch
        storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
        tensor: Tensor = torch.empty(0, dtype=getattr(torch, dtype.name), device=device)
        return tensor.set_(storage, 0, (nbytes // dtype.size,), (1,))

    def _new_view(self, address: int, nbytes: int, dtype: DType, device: Any) -> Tensor:
        with self._torch.inference_mode(False):  # Or it could be written only in that mode.
            return self._tensor(address, nbytes, dtype, device)

    def _new_blocks(
        self, plain: int, encoded: int, nbytes: int, codec: Codec, work: int, device: Any
    ) -> Int8Blocks:
        with self._torch.inference_mode(False):
            return Int8Blocks(
                self._view(plain, nbytes, codec.dtype, device),
                self._view(encoded, codec.encoded_bytes(nbytes), dt.INT8, device),
                self._view(work, codec.work_bytes(nbytes), dt.FLOAT32, device),
            )

    def _new_generator(self, seed: int, device: Any) -> Any:
        return self._torch.Generator(device).manual_seed(seed)

    @contextmanager
    def _working(self, dtype: DType, stream: int) -> Iterator[Any]:
        """Yields the stream's device."""
        try:
            with self._on_stream(stream) as device:
                yield device
        except RuntimeError as error:
            text = " ".join(str(error).split())
            raise VendorError(f"torch failed on {dtype.name} elements: {text}") from error

    @contextmanager
    def _views(self, nbytes: int, dtype: DType, stream: int) -> Iterator[TensorAt]:
        with self._working(dtype, stream) as device:
            yield lambda address: self._view(address, nbytes, dtype, device)

    def combine(self, dst: int, a: int, b: int, nbytes: int, how: Reduction, stream: int) -> None:
        function = getattr(self._torch, _FUNCTIONS[how.op])
        with self._views(nbytes, how.dtype, stream) as view:
            function(view(a), view(b), out=view(dst))

    def divide(
        self, dst: int, src: int, nbytes: int, dtype: DType, divisor: float, stream: int
    ) -> None:
        with self._views(nbytes, _PARTS.get(dtype, dtype), stream) as view:
            if dtype in dt.INTEGERS:
                self._divide_integers(view(dst), view(src), int(divisor))
            else:
                self._torch.div(view(src), divisor, out=view(dst))

    def encode(
        self, dst: int, src: int, nbytes: int, codec: Codec, work: int, seed: int, stream: int
    ) -> None:
        with self._working(codec.dtype, stream) as device:
            if codec.compression is Compression.INT8:
                self._blocks(src, dst, nbytes, codec, work, device).encode(
                    self._generator(seed, device)
                )
            else:
                halves = self._view(dst, codec.encoded_bytes(nbytes), dt.BFLOAT16, device)
                halves.copy_(self._view(src, nbytes, codec.dtype, device))

    def decode(self, dst: int, src: int, nbytes: int, codec: Codec, work: int, stream: int) -> None:
        with self._working(codec.dtype, stream) as device:
            if codec.compression is Compression.INT8:
                self._blocks(dst, src, nbytes, codec, work, device).decode()
            else:
                halves = self._view(src, codec.encoded_bytes(nbytes), dt.BFLOAT16, device)
                self._view(dst, nbytes, codec.dtype, device).copy_(halves)

    def _divide_integers(self, dst: Tensor, src: Tensor, divisor: int) -> None:
        """Divide towards zero, even by a divisor too large for the type, which torch would wrap."""
        limits = self._torch.iinfo(dst.dtype)
        if divisor <= limits.max:
            self._torch.div(src, divisor, rounding_mode="trunc", out=dst)
        elif divisor == -limits.min:  # The least value alone gives -1.
            self._divide_integers(dst, src, divisor // 2)
            self._divide_integers(dst, dst, 2)
        else:
            dst.zero_()


class DeviceElementwise(TorchElementwise):
    """Runs on the devices of `torch.cuda`, which include AMD's, or of a module like it."""

    def __init__(self, device_type: str, current_device: Callable[[], int]) -> None:
        super().__init__()
        self._module: Any = getattr(self._torch, device_type)
        self._current_device = current_device
        self._streams: dict[int, Any] = {}

    @contextmanager
    def _on_stream(self, stream: int) -> Iterator[Any]:
        module = self._module
        if stream not in self._streams:
            index = self._current_device()
            # Given the default stream's handle, `ExternalStream` may take a stream from the pool.
            made = module.ExternalStream(stream, index) if stream else module.default_stream(index)
            self._streams[stream] = made
        ours = self._streams[stream]
        # torch's own context manager takes longer than the launch.
        previous = module.current_stream(ours.device_index)
        module.set_stream(ours)
        try:
            yield ours.device
        finally:
            module.set_stream(previous)


class NpuElementwise(DeviceElementwise):
    """Runs on Ascend devices, through torch_npu."""

    def __init__(self, torch_npu: Any, current_device: Callable[[], int]) -> None:
        if not hasattr(torch_npu.npu, "ExternalStream"):
            raise VendorError(
                f"torch_npu {torch_npu.__version__} has no ExternalStream; install 2.11.0.post3, "
                "2.12.0.post3, 2.13 or later"
            )
        if os.environ.get("PER_STREAM_QUEUE") == "1":
            raise VendorError(
                "torch_npu takes no stream of hetccl's with PER_STREAM_QUEUE; unset it"
            )
        super().__init__("npu", current_device)
        self._native = torch_npu._C

    @contextmanager
    def _on_stream(self, stream: int) -> Iterator[Any]:
        with super()._on_stream(stream) as device:
            yield device
        # torch_npu launches from a thread of its own, which our next direct call could overtake.
        # Reading a raw stream waits for that thread.
        for queued_on in (self._streams[stream], self._module.current_stream()):
            _ = queued_on.npu_stream

    def _tensor(self, address: int, nbytes: int, dtype: DType, device: Any) -> Tensor:
        """An NPU's storage also describes its layout, so torch_npu has its own constructors."""
        storage = self._native._construct_storage_from_data_pointer(address, device, nbytes)
        layout = {
            "data_ptr": address,
            "nbytes": nbytes,
            "device": device,
            "dtype": getattr(self._torch, dtype.name),
            "size": (nbytes // dtype.size,),
            "stride": (1,),
            "storage_offset": 0,
        }
        tensor: Tensor = self._native._construct_NPU_Tensor_From_Storage_And_Metadata(
            layout, storage
        )
        return tensor
