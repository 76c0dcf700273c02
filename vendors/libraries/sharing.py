"""Device memory that NICs and other processes can reach, on CUDA and HIP."""

import ctypes
from collections.abc import Callable
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_int,
    c_size_t,
    c_ubyte,
    c_uint,
    c_ulonglong,
    c_void_p,
    create_string_buffer,
)

from hetccl.vendors.base import Sharing
from hetccl.vendors.loader import Binding, Prototype


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", c_ubyte * 64),)


_OUT = POINTER(c_void_p)
_SHARED = {
    "Free": Prototype((c_void_p,)),
    "DeviceGetPCIBusId": Prototype((c_char_p, c_int, c_int)),
    "IpcGetMemHandle": Prototype((POINTER(IpcHandle), c_void_p)),
    "IpcOpenMemHandle": Prototype((_OUT, IpcHandle, c_uint)),
}
CUDA_PROTOTYPES = {f"cuda{name}": prototype for name, prototype in _SHARED.items()}
DRIVER_PROTOTYPES = {
    "cuMemGetHandleForAddressRange": Prototype(
        (POINTER(c_int), c_ulonglong, c_size_t, c_int, c_ulonglong), optional=True
    ),
}
HIP_PROTOTYPES = {f"hip{name}": prototype for name, prototype in _SHARED.items()} | {
    "hipExtMallocWithFlags": Prototype((_OUT, c_size_t, c_uint)),
    "hipMemGetHandleForAddressRange": Prototype(
        (POINTER(c_int), c_void_p, c_size_t, c_int, c_ulonglong), optional=True
    ),
}
CUDA_CONSTANTS = {"cudaIpcMemLazyEnablePeerAccess": 1, "CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD": 1}
HIP_CONSTANTS = {
    "hipIpcMemLazyEnablePeerAccess": 1,
    "hipMemRangeHandleTypeDmaBufFd": 1,
    "hipDeviceMallocUncached": 3,
}

FindPages = Callable[[int, int], int]


def same_address(address: int, nbytes: int) -> int:
    """The `FindPages` of a real device. With any peer memory module, a NIC takes its addresses."""
    return address


class _CudaLikeSharing(Sharing):
    """The part of memory sharing that CUDA and HIP have in common."""

    def __init__(self, api: Binding, prefix: str, find_pages: FindPages) -> None:
        self._api = api
        self._prefix = prefix
        self._find_pages = find_pages

    def bus_id(self, index: int) -> str:
        text = create_string_buffer(32)
        self._api(f"{self._prefix}DeviceGetPCIBusId", text, len(text), index)
        return text.value.decode()

    def free(self, address: int) -> None:
        self._api(f"{self._prefix}Free", address)

    def peer_memory(self, address: int, nbytes: int) -> int:
        return self._find_pages(address, nbytes)

    def export(self, address: int) -> bytes:
        handle = IpcHandle()
        self._api(f"{self._prefix}IpcGetMemHandle", byref(handle), address)
        return bytes(handle)

    def open(self, handle: bytes) -> int:
        lazily = (CUDA_CONSTANTS | HIP_CONSTANTS)[f"{self._prefix}IpcMemLazyEnablePeerAccess"]
        theirs = IpcHandle.from_buffer_copy(handle)
        return self._api.fetch(f"{self._prefix}IpcOpenMemHandle", c_void_p, theirs, lazily)


class CudaSharing(_CudaLikeSharing):
    """Shares CUDA device memory. The driver API provides the dma-buf."""

    def __init__(self, api: Binding, driver: Binding, find_pages: FindPages) -> None:
        super().__init__(api, "cuda", find_pages)
        self._driver = driver

    def allocate(self, nbytes: int) -> int:
        return self._api.fetch("cudaMalloc", c_void_p, nbytes)

    def dma_buf(self, address: int, nbytes: int) -> int:
        kind = CUDA_CONSTANTS["CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD"]
        return self._driver.fetch("cuMemGetHandleForAddressRange", c_int, address, nbytes, kind, 0)


class HipSharing(_CudaLikeSharing):
    """Shares HIP device memory."""

    def __init__(self, api: Binding, find_pages: FindPages) -> None:
        super().__init__(api, "hip", find_pages)

    def allocate(self, nbytes: int) -> int:
        # The device's cache does not see a NIC's writes.
        uncached = HIP_CONSTANTS["hipDeviceMallocUncached"]
        return self._api.fetch("hipExtMallocWithFlags", c_void_p, nbytes, uncached)

    def dma_buf(self, address: int, nbytes: int) -> int:
        kind = HIP_CONSTANTS["hipMemRangeHandleTypeDmaBufFd"]
        return self._api.fetch("hipMemGetHandleForAddressRange", c_int, address, nbytes, kind, 0)
