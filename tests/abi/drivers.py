"""One interface over CuPy and hip-python, each on its vendor's emulation.

Types, operations and calls come from the binding alone, and never from hetccl's tables.
"""

import ctypes
import os

import numpy as np
from witnesses import emulated_cupy_nccl, emulated_hip_python, import_binding

from hetccl.vendors import VENDORS
from hetccl.vendors.emulation import Emulator


class Cupy:
    """CuPy has a CUDA runtime linked into it, which needs a driver. So its arrays wrap memory
    that the emulation allocated, and use the default stream."""

    stream = 0

    def __init__(self):
        # Version 3 would ask that runtime for the current stream.
        os.environ["CUPY_CUDA_ARRAY_INTERFACE_EXPORT_VERSION"] = "2"
        self.nccl, self.cupy = emulated_cupy_nccl(), import_binding("cupy")
        self._runtime, self._emulator = VENDORS["nvidia"].load(True).runtime, Emulator("nvidia")

    def array(self, values):
        address, cuda = self._runtime.allocate(values.nbytes), self.cupy.cuda
        self._emulator.upload(address, values.tobytes())
        memory = cuda.UnownedMemory(address, values.nbytes, self, device_id=0)
        return self.cupy.ndarray(values.shape, values.dtype, cuda.MemoryPointer(memory, 0))

    def get(self, array):
        return np.frombuffer(self._emulator.download(array.data.ptr, array.nbytes), array.dtype)

    def type(self, name):
        return getattr(self.nccl, f"NCCL_{name.upper()}")

    op = type

    def unique_id(self):
        return self.nccl.get_unique_id()

    def connect(self, unique_id, size, rank):
        self.comm = self.nccl.NcclCommunicator(size, unique_id, rank)

    def place(self):
        return self.comm.rank_id(), self.comm.size(), self.comm.device_id()

    def call(self, name, *arguments):
        plain = (a.data.ptr if isinstance(a, self.cupy.ndarray) else a for a in arguments)
        getattr(self.comm, name[0].lower() + name[1:])(*plain, self.stream)

    def start_group(self):
        self.nccl.groupStart()

    def end_group(self):
        self.nccl.groupEnd()

    def destroy(self):
        self.comm.check_async_error()
        self.comm.destroy()


def checked(result):
    """The output of a call of hip-python's, which must have succeeded."""
    status, *outputs = result
    assert status == 0, repr(status)
    return outputs[0] if outputs else None


class HipPython:
    def __init__(self):
        self.hip, self.rccl = emulated_hip_python()
        self.stream = self.new_stream()

    def new_stream(self):
        return checked(self.hip.hipStreamCreateWithFlags(self.hip.hipStreamNonBlocking))

    def copy(self, dst, src, nbytes, kind, stream):
        kind = self.hip.hipMemcpyKind[f"hipMemcpy{kind}"]
        checked(self.hip.hipMemcpyAsync(dst, src, nbytes, kind, stream))

    def array(self, values):
        array = checked(self.hip.hipMalloc(values.nbytes))
        self.copy(array, values, values.nbytes, "HostToDevice", self.stream)
        checked(self.hip.hipStreamSynchronize(self.stream))
        return array.configure(shape=values.shape, typestr=values.dtype.name, stream=self.stream)

    def get(self, array):
        values = np.empty(array.shape, array.typestr)
        self.copy(values, array, values.nbytes, "DeviceToHost", self.stream)
        checked(self.hip.hipStreamSynchronize(self.stream))
        return values.reshape(-1)

    def hold(self, stream):
        """Stops the stream until 1 is written to the flag that this returns."""
        hip = self.hip
        pinned = checked(hip.hipHostMalloc(8, hip.hipHostMallocMapped))
        on_device = checked(hip.hipHostGetDevicePointer(pinned, 0))
        flag = ctypes.c_uint64.from_address(int(pinned))
        flag.value = 0
        checked(
            hip.hipStreamWaitValue64(stream, on_device, 1, hip.hipStreamWaitValueGte, 2**64 - 1)
        )
        return flag

    def type(self, name):
        return self.rccl.ncclDataType_t[f"nccl{name.capitalize()}"]

    def op(self, name):
        return self.rccl.ncclRedOp_t[f"nccl{name.capitalize()}"]

    def unique_id(self):
        unique_id = checked(self.rccl.ncclGetUniqueId())
        return ctypes.string_at(int(unique_id), unique_id.c_sizeof())

    def connect(self, unique_id, size, rank):
        given = self.rccl.ncclUniqueId()
        ctypes.memmove(int(given), unique_id, given.c_sizeof())
        self.comm = checked(self.rccl.ncclCommInitRank(size, given, rank))

    def place(self):
        queries = (self.rccl.ncclCommUserRank, self.rccl.ncclCommCount, self.rccl.ncclCommCuDevice)
        return tuple(checked(query(self.comm)) for query in queries)

    def call(self, name, *arguments):
        checked(getattr(self.rccl, f"nccl{name}")(*arguments, self.comm, self.stream))

    def start_group(self):
        checked(self.rccl.ncclGroupStart())

    def end_group(self):
        checked(self.rccl.ncclGroupEnd())

    def destroy(self):
        state = ctypes.c_int(-1)
        checked(self.rccl.ncclCommGetAsyncError(self.comm, ctypes.addressof(state)))
        assert state.value == 0
        checked(self.rccl.ncclCommDestroy(self.comm))


DRIVERS = {"nvidia": Cupy, "amd": HipPython}
