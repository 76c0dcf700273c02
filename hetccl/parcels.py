"""Room in pinned memory for whole messages, between a device and the engine.

A send or receive that has such a parcel needs no stream to wait for its peer: a send is copied out
at once, and a receive is copied in when the caller waits for it. So any number can be outstanding,
in any order, even on a device that runs its streams one after another.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from hetccl.engine import pool
from hetccl.lanes import PORT_BYTES, Lease, Port
from hetccl.vendors.base import Runtime

_ALIGNMENT = 256


@dataclass
class Parcel:
    port: Port
    start: int
    stop: int
    is_over: Callable[[], bool] = lambda: False

    def lease(self, span: int) -> Lease:
        self.port.reached.value = self.port.base  # No stream has to finish with it first.
        lease = self.port.lease(self.start, span)
        self.port.base += span
        return lease


class Parcels:
    def __init__(self, runtime: Runtime) -> None:
        self._start = runtime.allocate_pinned(pool.PARCEL_BYTES)
        flags = runtime.allocate_pinned(pool.PARCELS * PORT_BYTES)
        self._ports = [Port(flags + index * PORT_BYTES) for index in range(pool.PARCELS)]
        self._taken: list[Parcel] = []  # By address.
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Parcel | None:
        """None if there is no room now. The parcel comes back once its `is_over` says so."""
        with self._lock:
            taken, self._taken = self._taken, []
            for parcel in taken:
                self._ports.append(parcel.port) if parcel.is_over() else self._taken.append(parcel)
            start, place = self._start, 0
            while place < len(self._taken) and start + nbytes > self._taken[place].start:
                start, place = self._taken[place].stop, place + 1
            if not self._ports or start + nbytes > self._start + pool.PARCEL_BYTES:
                return None
            parcel = Parcel(self._ports.pop(), start, start + -(-nbytes // _ALIGNMENT) * _ALIGNMENT)
            self._taken.insert(place, parcel)
            return parcel
