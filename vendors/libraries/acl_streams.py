"""Lets Ascend's streams wait for flags and for each other, without the two ways that they hang.

Streams reach flags through callbacks, since `aclrtValueWait` is documented only for device memory.

- `aclrtLaunchHostFunc` runs all streams' functions on one thread, so one that waits would hold up
  the rest. Each of hetccl's streams has a thread of its own instead.
- Aborting a stream drops its events, and other streams would wait for those for ever. So they wait
  for a counter of that stream instead, which the host raises after an abort.
"""

import threading
from collections.abc import Callable
from ctypes import c_void_p
from dataclasses import dataclass, field
from functools import cache

from hetccl.engine import _native
from hetccl.engine.errors import VendorError
from hetccl.vendors.base import Runtime
from hetccl.vendors.loader import Binding
from hetccl.vendors.replay import address_of

_ABORT_AGAIN_SECONDS = 0.1
_FLAG_BYTES = 8
_FLAG_LIMIT = 2**48  # A callback's one argument holds both the flag and the value.


@dataclass
class _OwnStream:
    device: int
    counter: int
    """The address of a flag, which the stream raises by one with each event that it records."""
    recorded: int = 0
    has_thread: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)


@dataclass
class _Helper:
    """Runs the callbacks of a stream of torch's, which may have a callback thread of its own."""

    stream: int
    event: int
    lock: threading.Lock = field(default_factory=threading.Lock)


class AclStreams:
    """The calls of `Runtime` that order a stream. They are not recorded for a replay."""

    def __init__(
        self,
        api: Binding,
        runtime: Runtime,
        current_device: Callable[[], int],
        blocking_callback: int,
    ) -> None:
        self._current_device = current_device
        self._api, self._runtime, self._blocking = api, runtime, blocking_callback
        self._own: dict[int, _OwnStream] = {}
        self._helpers: dict[int, _Helper] = {}
        self._marks: dict[int, tuple[int, int, int]] = {}
        """For each event that was last recorded on an own stream: that, its counter and a value."""
        self._pinned: list[range] = []
        self._token = cache(self._flag_token)

    def add_pinned(self, address: int, nbytes: int) -> None:
        self._pinned.append(range(address, address + nbytes - _FLAG_BYTES + 1, _FLAG_BYTES))

    def create(self) -> int:
        stream = self._api.fetch("aclrtCreateStream", c_void_p)
        counter = self._runtime.allocate_pinned(_FLAG_BYTES)
        _native.Flag.at(counter).value = 0
        self._own[stream] = _OwnStream(self._current_device(), counter)
        return stream

    def abort(self, stream: int) -> None:
        own = self._own[stream]
        self._runtime.use_device(own.device)
        self._api("aclrtStreamAbort", stream)
        # A caller may have filled the stream again, and be blocked on it with the lock.
        while not own.lock.acquire(timeout=_ABORT_AGAIN_SECONDS):
            self._api("aclrtStreamAbort", stream)
        # What was recorded during the abort may have been dropped too.
        _native.Flag.at(own.counter).value = own.recorded
        own.lock.release()

    def record(self, event: int, stream: int) -> None:
        self._api("aclrtRecordEvent", event, stream)
        if own := self._own.get(stream):
            with own.lock:
                own.recorded += 1
                self.write_flag(own.counter, own.recorded, stream)
                self._marks[event] = stream, own.counter, own.recorded
        else:
            self._marks.pop(event, None)

    def wait_event(self, event: int, stream: int) -> None:
        if event not in self._marks:
            self._api("aclrtStreamWaitEvent", stream, event)
            return
        source, counter, value = self._marks[event]
        if source != stream:
            self.wait_flag(counter, value, stream)

    def wait_flag(self, flag: int, value: int, stream: int) -> None:
        self._call_back(_native.WAIT_FOR_FLAG, flag, value, stream)

    def write_flag(self, flag: int, value: int, stream: int) -> None:
        self._call_back(_native.WRITE_FLAG, flag, value, stream)

    def _call_back(self, function: int, flag: int, value: int, stream: int) -> None:
        if not 0 <= value < _FLAG_LIMIT:
            raise VendorError(f"{self._api.name}: a flag's value must be below 2^48, not {value}")
        argument = self._token(flag) + value
        if stream in self._own:
            self._launch(function, argument, stream)
            return
        if stream not in self._helpers:
            self._helpers.setdefault(stream, _Helper(self.create(), self._runtime.create_event()))
        helper = self._helpers[stream]
        with helper.lock:
            self._order(helper.event, stream, helper.stream)
            self._launch(function, argument, helper.stream)
            self._order(helper.event, helper.stream, stream)

    def _order(self, event: int, earlier: int, later: int) -> None:
        """Neither a helper nor torch's stream is ever aborted, so a plain event serves."""
        self._api("aclrtRecordEvent", event, earlier)
        self._api("aclrtStreamWaitEvent", later, event)

    def _launch(self, function: int, argument: int, stream: int) -> None:
        own, functions = self._own[stream], self._api.functions
        with own.lock:
            if not own.has_thread:
                set_device = address_of(functions["aclrtSetDevice"])
                run_next = address_of(functions["aclrtProcessReport"])
                thread = _native.start_callback_thread(set_device, own.device, run_next)
                self._api("aclrtSubscribeReport", thread, stream)
                own.has_thread = True
        self._api("aclrtLaunchCallback", function, argument, self._blocking, stream)

    def _flag_token(self, flag: int) -> int:
        if not any(flag in words for words in self._pinned):
            raise VendorError(f"{self._api.name}: a flag must be an aligned word of pinned memory")
        return _native.flag_token(flag)
