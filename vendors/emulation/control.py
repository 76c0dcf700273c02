"""The functions that an emulated library has beside its vendor's."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint8, c_uint64, c_void_p

from hetccl.vendors.loader import Binding, Prototype, load_emulated

KINDS = (
    "reduce",
    "spread",
    "exchange",
    "to_host",
    "to_device",
    "on_device",
    "elementwise",
    "other",
)
"""The kinds of work that are counted, in the order of the native `Kind`."""


class RawCounters(ctypes.Structure):
    """The counters as the emulated library returns them."""

    _fields_ = (
        ("calls", c_uint64),
        ("threads", c_uint64),
        ("bytes", c_uint64 * len(KINDS)),
        ("first", c_uint64 * len(KINDS)),
        ("last", c_uint64 * len(KINDS)),
    )


_PROTOTYPES = {
    "emuLastError": Prototype((), c_char_p),
    "emuCombine": Prototype((c_void_p, c_void_p, c_void_p, c_size_t, c_uint8, c_uint8, c_void_p)),
    "emuDivide": Prototype((c_void_p, c_void_p, c_size_t, c_uint8, c_double, c_void_p)),
    "emuConvert": Prototype(
        (
            c_int,
            c_void_p,
            c_void_p,
            c_size_t,
            c_uint8,
            c_uint8,
            c_void_p,
            c_size_t,
            c_uint64,
            c_void_p,
        )
    ),
    "emuFill": Prototype((c_void_p, c_size_t, c_char_p, c_size_t, c_void_p)),
    "emuReadCounters": Prototype((POINTER(RawCounters),)),
    "emuResetCounters": Prototype(()),
    "emuSkipCalls": Prototype(()),
    "emuSetTimeout": Prototype((c_double,)),
    "emuWaitUntilIdle": Prototype((POINTER(c_int), c_void_p, c_double)),
    "emuSetCapturing": Prototype((c_void_p, c_int)),
    "emuFault": Prototype((c_void_p,)),
    "emuUpload": Prototype((c_void_p, c_char_p, c_size_t)),
    "emuDownload": Prototype((c_void_p, c_void_p, c_size_t)),
    "emuFindPages": Prototype((POINTER(c_void_p), c_void_p, c_size_t)),
    "emuFree": Prototype((c_void_p,)),
}


def bind(vendor: str) -> Binding:
    api = load_emulated(vendor, f"{vendor} device", _PROTOTYPES)
    api.explain = lambda code: api.text("emuLastError")
    return api
