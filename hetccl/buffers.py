"""Allocates the pool of a rank with a device, and shows the NICs their part of it."""

from dataclasses import dataclass

from hetccl.border.ports import DeviceMemory, Unusable
from hetccl.border.rdma import Rdma
from hetccl.engine import pool
from hetccl.engine.errors import VendorError
from hetccl.vendors.base import Runtime, Sharing


@dataclass
class Staging:
    """Where a lane's data meets the wire: in pinned memory or, on the direct path, in its twin."""

    pinned: int
    twin: int = 0


def _stretch(start: int, nbytes: int) -> range:
    return range(start, start + nbytes)


class Buffers:
    def __init__(self, runtime: Runtime, sharing: Sharing | None, rdma: Rdma) -> None:
        self._runtime, self._sharing, self._rdma = runtime, sharing, rdma
        self.can_share = sharing is not None
        self.scratch = runtime.allocate(pool.DEVICE_SCRATCH)
        # The collectives' lane, and then sends and receives by turns.
        starts = [0] + [
            pool.STAGING + lane * pool.TRANSFER_STAGING for lane in range(2 * pool.TRANSFER_LANES)
        ]
        pinned = self._pin(starts[-1] + pool.TRANSFER_STAGING)
        twins = starts[1 + 2 * pool.DIRECT_LANES]
        self.exposed = self._expose(twins + pool.DIRECT_PARCEL_BYTES)
        """The device memory that others can reach. It starts with the collectives' twin."""
        self.lanes = [
            Staging(
                pinned.start + at, self.exposed.start + at if self.exposed and at < twins else 0
            )
            for at in starts
        ]
        self.direct_parcels = self.exposed[twins:]
        self.parcels = self._pin(pool.PARCEL_BYTES - len(self.direct_parcels))
        self._opened: dict[bytes, int] = {}

    def _pin(self, nbytes: int) -> range:
        address = self._runtime.allocate_pinned(nbytes)
        self._rdma.expose_host(address, nbytes)
        return _stretch(address, nbytes)

    def _expose(self, nbytes: int) -> range:
        sharing, rdma = self._sharing, self._rdma
        if sharing is None:
            cause = "this vendor has no way to show a NIC its devices' memory"
            rdma.rule_out_device(Unusable(cause, ""))
        elif rdma.near_ports():
            address = sharing.allocate(nbytes)
            if rdma.expose_device(
                DeviceMemory(address, nbytes, sharing.dma_buf, sharing.peer_memory)
            ):
                return _stretch(address, nbytes)
            sharing.free(address)
        return range(0)

    def export(self) -> bytes:
        """A handle of the collectives' twin, for ranks on this host. Raises `VendorError`."""
        if self._sharing is None:
            raise VendorError("this vendor's devices share no memory")
        if not self.exposed:
            self.exposed = _stretch(self._sharing.allocate(pool.STAGING), pool.STAGING)
            self.lanes[0].twin = self.exposed.start
        return self._sharing.export(self.exposed.start)

    def open(self, handle: bytes) -> int:
        assert self._sharing is not None
        if handle not in self._opened:
            self._opened[handle] = self._sharing.open(handle)
        return self._opened[handle]
