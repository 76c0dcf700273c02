"""The AscendCL runtime."""

import ctypes
import mmap
import platform
import re
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)

from hetccl.vendors.base import Direction, Runtime
from hetccl.vendors.libraries.acl_streams import AclStreams
from hetccl.vendors.loader import Binding, Prototype
from hetccl.vendors.replay import in_python

_OUT = POINTER(c_void_p)
PROTOTYPES = {
    "aclInit": Prototype((c_char_p,)),
    "aclGetRecentErrMsg": Prototype((), c_char_p),
    "aclrtGetVersion": Prototype((POINTER(c_int32),) * 3),
    "aclsysGetVersionStr": Prototype((c_char_p, c_char_p), optional=True),
    "aclrtGetDeviceCount": Prototype((POINTER(c_uint32),)),
    "aclrtGetDevice": Prototype((POINTER(c_int32),)),
    "aclrtGetDeviceInfo": Prototype((c_uint32, c_int, POINTER(c_int64)), optional=True),
    "aclrtSetDevice": Prototype((c_int32,)),
    "aclrtMalloc": Prototype((_OUT, c_size_t, c_int)),
    "aclrtMallocHost": Prototype((_OUT, c_size_t)),
    "aclrtHostRegisterV2": Prototype((c_void_p, c_uint64, c_uint32), optional=True),
    "aclrtCreateStream": Prototype((_OUT,)),
    "aclrtStreamAbort": Prototype((c_void_p,)),
    "aclrtStreamWaitEvent": Prototype((c_void_p, c_void_p)),
    "aclrtCreateEventExWithFlag": Prototype((_OUT, c_uint32)),
    "aclrtRecordEvent": Prototype((c_void_p, c_void_p)),
    "aclrtQueryEventStatus": Prototype((c_void_p, POINTER(c_int))),
    "aclrtMemcpyAsync": Prototype((c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p)),
    "aclrtSubscribeReport": Prototype((c_uint64, c_void_p)),
    "aclrtProcessReport": Prototype((c_int32,)),
    "aclrtLaunchCallback": Prototype((c_void_p, c_void_p, c_int, c_void_p)),
    "aclmdlRICaptureGetInfo": Prototype((c_void_p, POINTER(c_int), _OUT)),
    "aclmdlRICaptureThreadExchangeMode": Prototype((POINTER(c_int),), optional=True),
}
CONSTANTS = {
    "ACL_ERROR_REPEAT_INITIALIZE": 100002,
    "ACL_MEM_MALLOC_HUGE_FIRST": 0,
    "ACL_HOST_REG_PINNED": 0x10000000,
    "ACL_PKG_VERSION_MAX_SIZE": 128,
    "ACL_CALLBACK_BLOCK": 1,
    "ACL_EVENT_SYNC": 1,
    "ACL_EVENT_RECORDED_STATUS_COMPLETE": 1,
    "ACL_DEV_ATTR_SUPER_POD_SERVER_ID": 404,
    "ACL_DEV_ATTR_SUPER_POD_ID": 405,
    "ACL_MODEL_RI_CAPTURE_STATUS_NONE": 0,
    "ACL_MODEL_RI_CAPTURE_MODE_RELAXED": 2,
}

_SMALLEST_POOL = 1 << 20  # Less pinned memory than this holds flags, which no NIC touches.


class Acl(Runtime):
    """The AscendCL runtime. `AclStreams` makes its streams meet the host and each other."""

    def __init__(self, api: Binding) -> None:
        self._api = api
        self._streams = AclStreams(api, self, self.current_device, CONSTANTS["ACL_CALLBACK_BLOCK"])
        self._mappings: list[mmap.mmap] = []
        api.explain = lambda code: self.recent_error()
        code = api.functions["aclInit"](None)
        if code not in (0, CONSTANTS["ACL_ERROR_REPEAT_INITIALIZE"]):
            raise api.error("aclInit", code)

    def recent_error(self) -> str:
        """Return the text of this thread's last error, in the runtime or in HCCL."""
        return self._api.text("aclGetRecentErrMsg")

    def version(self) -> str:
        """Return CANN's release. The older call gives one number for several releases."""
        text = ctypes.create_string_buffer(CONSTANTS["ACL_PKG_VERSION_MAX_SIZE"])
        of_package = self._api.functions.get("aclsysGetVersionStr")
        if of_package and not of_package(b"runtime", text):
            return text.value.decode()
        parts = [c_int32(), c_int32(), c_int32()]
        self._api("aclrtGetVersion", *map(byref, parts))
        return ".".join(str(part.value) for part in parts)

    def device_count(self) -> int:
        return self._api.fetch("aclrtGetDeviceCount", c_uint32)

    def current_device(self) -> int:
        return self._api.fetch("aclrtGetDevice", c_int32)

    def use_device(self, index: int) -> None:
        self._api("aclrtSetDevice", index)

    def allocate(self, nbytes: int) -> int:
        policy = CONSTANTS["ACL_MEM_MALLOC_HUGE_FIRST"]
        return self._api.fetch("aclrtMalloc", c_void_p, nbytes, policy)

    def allocate_pinned(self, nbytes: int) -> int:
        address = self._map_and_pin(nbytes) if nbytes >= _SMALLEST_POOL else None
        address = address or self._api.fetch("aclrtMallocHost", c_void_p, nbytes)
        self._streams.add_pinned(address, nbytes)
        return address

    def _map_and_pin(self, nbytes: int) -> int | None:
        """A NIC cannot register what `aclrtMallocHost` gives, which lies in the driver's mapping.

        CANN takes other memory only on kernels after 5.10, and not on all chips.
        """
        register = self._api.functions.get("aclrtHostRegisterV2")
        kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        if register is None or kernel <= (5, 10):
            return None
        mapping = mmap.mmap(-1, nbytes + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        if register(address, nbytes, CONSTANTS["ACL_HOST_REG_PINNED"]):
            return None
        self._mappings.append(mapping)
        return address

    def create_stream(self) -> int:
        return self._streams.create()

    def discard(self, stream: int) -> None:
        """Drop the work on one of our streams. Any thread may call this."""
        self._streams.abort(stream)

    def create_event(self) -> int:
        # Only this kind of event can be recorded again without being reset.
        return self._api.fetch("aclrtCreateEventExWithFlag", c_void_p, CONSTANTS["ACL_EVENT_SYNC"])

    def record(self, event: int, stream: int) -> None:
        in_python(self._streams.record, event, stream)

    def query_event(self, event: int) -> bool:
        status = c_int()
        self._api("aclrtQueryEventStatus", event, byref(status))
        return status.value == CONSTANTS["ACL_EVENT_RECORDED_STATUS_COMPLETE"]

    def wait_event(self, event: int, stream: int) -> None:
        in_python(self._streams.wait_event, event, stream)

    def copy(self, dst: int, src: int, nbytes: int, direction: Direction, stream: int) -> None:
        self._api("aclrtMemcpyAsync", dst, nbytes, src, nbytes, direction, stream)

    def wait_flag(self, flag: int, value: int, stream: int) -> None:
        in_python(self._streams.wait_flag, flag, value, stream)

    def write_flag(self, flag: int, value: int, stream: int) -> None:
        in_python(self._streams.write_flag, flag, value, stream)

    def is_capturing(self, stream: int) -> bool:
        status, model = c_int(), c_void_p()
        self._api("aclmdlRICaptureGetInfo", stream, byref(status), byref(model))
        return status.value != CONSTANTS["ACL_MODEL_RI_CAPTURE_STATUS_NONE"]

    def ignore_captures(self) -> None:
        if "aclmdlRICaptureThreadExchangeMode" in self._api.functions:
            mode = c_int(CONSTANTS["ACL_MODEL_RI_CAPTURE_MODE_RELAXED"])
            self._api("aclmdlRICaptureThreadExchangeMode", byref(mode))
