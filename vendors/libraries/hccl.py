"""HCCL. Making and freeing a communicator block, so they run on threads that can be left behind."""

import ctypes
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import wait
from ctypes import POINTER, byref, c_char_p, c_int, c_ubyte, c_uint32, c_uint64, c_void_p
from functools import partial

from hetccl.engine import datatypes as dt
from hetccl.engine.datatypes import Op, reductions
from hetccl.engine.errors import VendorError
from hetccl.vendors.base import Check, Library, Transfer, VendorComm
from hetccl.vendors.libraries.acl import Acl
from hetccl.vendors.libraries.communicator import (
    LibraryAbi,
    LibraryComm,
    await_communicator,
    in_background,
)
from hetccl.vendors.loader import Binding, Prototype

CONSTANTS = {
    "HCCL_ROOT_INFO_BYTES": 4108,
    "HCCL_SEND": 0,
    "HCCL_RECV": 1,
    "HCCL_E_NOT_SUPPORT": 5,
    "HCCL_E_AGAIN": 20,
}
TYPES = {
    dt.INT8: 0,
    dt.INT16: 1,
    dt.INT32: 2,
    dt.FLOAT16: 3,
    dt.FLOAT32: 4,
    dt.INT64: 5,
    dt.UINT64: 6,
    dt.UINT8: 7,
    dt.UINT16: 8,
    dt.UINT32: 9,
    dt.FLOAT64: 10,
    dt.BFLOAT16: 11,
}
OPS = {Op.SUM: 0, Op.PROD: 1, Op.MAX: 2, Op.MIN: 3}
REDUCTIONS = reductions(
    (*dt.SIGNED, dt.FLOAT16, dt.BFLOAT16, dt.FLOAT32), dt.ARITHMETIC
) - reductions((dt.INT16, dt.BFLOAT16), (Op.PROD,))
"""The reductions that the Atlas A2 and A3 support."""


class RootInfo(ctypes.Structure):
    _fields_ = (("internal", c_ubyte * CONSTANTS["HCCL_ROOT_INFO_BYTES"]),)


class SendRecvItem(ctypes.Structure):
    _fields_ = (
        ("sendRecvType", c_int),
        ("buf", c_void_p),
        ("count", c_uint64),
        ("dataType", c_int),
        ("remoteRank", c_uint32),
    )


_DATA = (c_void_p, c_uint64, c_int)
_WHERE = (c_void_p, c_void_p)
PROTOTYPES = {
    "HcclGetErrorString": Prototype((c_int,), c_char_p),
    "HcclGetRootInfo": Prototype((POINTER(RootInfo),)),
    "HcclCommInitRootInfo": Prototype((c_uint32, POINTER(RootInfo), c_uint32, POINTER(c_void_p))),
    "HcclGetCommAsyncError": Prototype((c_void_p, POINTER(c_int))),
    "HcclCommDestroy": Prototype((c_void_p,)),
    "HcclAllReduce": Prototype((c_void_p, *_DATA, c_int, *_WHERE)),
    "HcclReduce": Prototype((c_void_p, *_DATA, c_int, c_uint32, *_WHERE)),
    "HcclReduceScatter": Prototype((c_void_p, *_DATA, c_int, *_WHERE)),
    "HcclAllGather": Prototype((c_void_p, *_DATA, *_WHERE)),
    "HcclBroadcast": Prototype((*_DATA, c_uint32, *_WHERE)),
    "HcclBatchSendRecv": Prototype((POINTER(SendRecvItem), c_uint32, *_WHERE)),
}

_ABI = LibraryAbi("Hccl", "HcclGetCommAsyncError", TYPES, OPS)
_MAX_DESTROY_SECONDS = 2.0  # The caller waits this long, and the thread goes on trying.
_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.02, 120.0
_initialising = threading.Lock()  # An NPU takes one at a time, and one may have been left behind.


def _batches(sends: Sequence[Transfer], recvs: Sequence[Transfer]) -> list[list[SendRecvItem]]:
    """Split transfers into batches. HCCL takes one send and one receive per peer in each."""
    batches: defaultdict[int, list[SendRecvItem]] = defaultdict(list)
    for kind, transfers in ((CONSTANTS["HCCL_SEND"], sends), (CONSTANTS["HCCL_RECV"], recvs)):
        earlier: Counter[int] = Counter()
        for peer, address, nbytes in transfers:
            batches[earlier[peer]].append(SendRecvItem(kind, address, nbytes, TYPES[dt.INT8], peer))
            earlier[peer] += 1
    return list(batches.values())


class HcclComm(LibraryComm):
    """An HCCL communicator. Closing it does not end a running collective. `Acl.discard` does."""

    def __init__(self, api: Binding, handle: int, runtime: Acl) -> None:
        super().__init__(api, _ABI, handle)
        self._runtime = runtime
        self._device = runtime.current_device()

    def _launch(self, function: str, *arguments: object) -> None:
        self._api(function, *arguments)

    def broadcast(self, buffer: int, nbytes: int, root: int, stream: int) -> None:
        self._collective("Broadcast", stream, buffer, nbytes, self._bytes, root)

    def exchange(self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int) -> None:
        for batch in _batches(sends, recvs):
            items = (SendRecvItem * len(batch))(*batch)
            self._collective("BatchSendRecv", stream, items, len(batch))

    def _state(self) -> int:
        """Some chips cannot report errors. Their failures show at the deadline instead."""
        state, query = c_int(), self._abi.async_error
        with self._in_library:
            self._require_open()
            code = self._api.functions[query](self._handle, byref(state))
            if code not in (0, CONSTANTS["HCCL_E_NOT_SUPPORT"]):
                raise self._api.error(query, code)
        return 0 if code else state.value

    def _destroy(self) -> None:
        """HCCL refuses while the communicator is in use, and would keep its 400 MB."""
        deadline = time.monotonic() + _MAX_RETRY_SECONDS
        while code := self._api.functions["HcclCommDestroy"](self._handle):
            if code != CONSTANTS["HCCL_E_AGAIN"] or time.monotonic() > deadline:
                raise self._api.error("HcclCommDestroy", code)
            time.sleep(_RETRY_SECONDS)

    def _free(self) -> None:
        use_device = partial(self._runtime.use_device, self._device)
        freed = in_background(use_device, self._destroy)
        if wait([freed], _MAX_DESTROY_SECONDS).done:
            freed.result()


class Hccl(Library):
    """The HCCL library, which makes communicators."""

    def __init__(self, api: Binding, runtime: Acl) -> None:
        self._api = api
        self._runtime = runtime
        api.explain = self._explain

    def _explain(self, code: int) -> str:
        details = self._runtime.recent_error()
        return ": ".join(filter(None, (self._api.text("HcclGetErrorString", code), details)))

    def version(self) -> str:
        # HCCL reports no version, and is released together with the runtime.
        return f"{self._api.name} of CANN {self._runtime.version()}"

    def unique_id(self) -> bytes:
        info = RootInfo()
        self._api("HcclGetRootInfo", byref(info))
        return bytes(info)

    def connect(
        self, unique_id: bytes, size: int, rank: int, check: Check, blocking: bool = False
    ) -> VendorComm:
        """HCCL's communicators always block."""
        if len(unique_id) != ctypes.sizeof(RootInfo):
            raise VendorError(f"{self._api.name}: the id was not made by this vendor's library")

        def join() -> HcclComm:
            info = RootInfo.from_buffer_copy(unique_id)
            handle = c_void_p()
            with _initialising:
                self._api("HcclCommInitRootInfo", size, byref(info), rank, byref(handle))
            return HcclComm(self._api, handle.value or 0, self._runtime)

        use_device = partial(self._runtime.use_device, self._runtime.current_device())
        return await_communicator(in_background(use_device, join), check)
