"""What an adapter provides. Addresses, streams and events are plain integers.

Calls that take a stream only enqueue work on it. Any call raises `VendorError` if it fails.
`use_device`, a runtime's enqueues and the collectives but `exchange` may be recorded, by
`replay.py`. So they reach the vendor only by calling a `Binding`, and only add to their integers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from hetccl.engine.compression import Codec
from hetccl.engine.datatypes import Capabilities, DType, Reduction

Check = Callable[[], None]
"""A function that an adapter calls repeatedly while it waits. It ends the wait by raising."""


class Direction(IntEnum):
    TO_DEVICE = 1
    TO_HOST = 2
    ON_DEVICE = 3


class Runtime(ABC):
    """A device runtime, such as CUDA."""

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def use_device(self, index: int) -> None:
        """Make a device current on this thread."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> int:
        """Allocate host memory that copies and flags can use, and return its host address."""

    @abstractmethod
    def create_stream(self) -> int:
        """Create a stream, of high priority if possible, that is not ordered with the default."""

    @abstractmethod
    def create_event(self) -> int: ...

    @abstractmethod
    def record(self, event: int, stream: int) -> None: ...

    @abstractmethod
    def query_event(self, event: int) -> bool:
        """Return whether the stream has reached the event. Raises if the device has faulted."""

    @abstractmethod
    def wait_event(self, event: int, stream: int) -> None: ...

    @abstractmethod
    def copy(self, dst: int, src: int, nbytes: int, direction: Direction, stream: int) -> None: ...

    @abstractmethod
    def wait_flag(self, flag: int, value: int, stream: int) -> None:
        """Hold the stream until the 64-bit counter at a pinned address is at least `value`."""

    @abstractmethod
    def write_flag(self, flag: int, value: int, stream: int) -> None:
        """Set the counter once the stream's earlier work is done and visible to the host."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...

    @abstractmethod
    def ignore_captures(self) -> None:
        """Keep this thread's queries from spoiling a graph that another thread is capturing."""


class Elementwise(ABC):
    """The array library's elementwise operations, on device memory. They allocate nothing."""

    @abstractmethod
    def combine(self, dst: int, a: int, b: int, nbytes: int, how: Reduction, stream: int) -> None:
        """dst = a op b. `dst` may equal either operand."""

    @abstractmethod
    def divide(
        self, dst: int, src: int, nbytes: int, dtype: DType, divisor: float, stream: int
    ) -> None:
        """dst = src / divisor, towards zero for integers. The divisor need not fit the type."""

    @abstractmethod
    def encode(
        self, dst: int, src: int, nbytes: int, codec: Codec, work: int, seed: int, stream: int
    ) -> None:
        """Compress `nbytes` of `src`. Each call rounds anew, by the sequence that `seed` names."""

    @abstractmethod
    def decode(self, dst: int, src: int, nbytes: int, codec: Codec, work: int, stream: int) -> None:
        """Restore `nbytes` of `dst`. As for `encode`, `work` has `codec.work_bytes` to spoil."""


class Sharing(ABC):
    """Device memory that an RDMA NIC, or another process on the host, can reach."""

    @abstractmethod
    def bus_id(self, index: int) -> str:
        """Return a device's PCI address. An emulated device has none."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def dma_buf(self, address: int, nbytes: int) -> int:
        """Return a dma-buf descriptor for the memory. The caller closes it."""

    @abstractmethod
    def peer_memory(self, address: int, nbytes: int) -> int:
        """Return the address by which a NIC's driver finds the memory's pages."""

    @abstractmethod
    def export(self, address: int) -> bytes: ...

    @abstractmethod
    def open(self, handle: bytes) -> int:
        """Map what another process has exported, for as long as this one lives."""


class Transfer(NamedTuple):
    peer: int
    address: int
    nbytes: int


class VendorComm(ABC):
    """One communicator of a collective library.

    Sizes are in bytes: one rank's block for all-gather and reduce-scatter. When a call returns,
    its work is on the stream.
    """

    @abstractmethod
    def all_reduce(self, dst: int, src: int, nbytes: int, how: Reduction, stream: int) -> None: ...

    @abstractmethod
    def reduce(
        self, dst: int, src: int, nbytes: int, how: Reduction, root: int, stream: int
    ) -> None:
        """Reduce to the root. On other ranks, `dst` is a valid address that is left alone."""

    @abstractmethod
    def reduce_scatter(
        self, dst: int, src: int, nbytes: int, how: Reduction, stream: int
    ) -> None: ...

    @abstractmethod
    def all_gather(self, dst: int, src: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def broadcast(self, buffer: int, nbytes: int, root: int, stream: int) -> None: ...

    @abstractmethod
    def exchange(self, sends: Sequence[Transfer], recvs: Sequence[Transfer], stream: int) -> None:
        """Run sends and receives together. None may be empty, or have this rank as its peer."""

    @abstractmethod
    def check(self) -> None:
        """Raise if work that was enqueued earlier has failed. Any thread may call this."""

    @abstractmethod
    def close(self) -> None:
        """Free the communicator without waiting for other ranks, ending its work where possible.

        Any thread may call this, more than once. Later calls of other methods raise.
        """

    def finish(self) -> None:
        """Close after all work has run, still delivering what peers have yet to receive."""
        self.close()


class Library(ABC):
    """A collective library, such as NCCL."""

    @abstractmethod
    def version(self) -> str:
        """Return the name and version. Ranks can share a communicator only if these are equal."""

    @abstractmethod
    def unique_id(self) -> bytes: ...

    @abstractmethod
    def connect(
        self, unique_id: bytes, size: int, rank: int, check: Check, blocking: bool = False
    ) -> VendorComm:
        """Join a communicator. It keeps `check` for its later waits.

        A `blocking` one costs the host less for each call. But if its start is abandoned, a thread
        stays in the library, and `close` may have to abort it while a thread is inside.
        """


class Adapter(NamedTuple):
    """One vendor's loaded libraries."""

    runtime: Runtime
    library: Library
    elementwise: Elementwise
    discard: Callable[[int], None] | None = None
    """Drops all the work on a stream. It is set where `VendorComm.close` cannot end running work.
    """
    sharing: Sharing | None = None


class PciClass(IntEnum):
    VGA = 0x0300
    THREE_D = 0x0302
    DISPLAY = 0x0380
    ACCELERATOR = 0x1200


class DeviceId(NamedTuple):
    """The identifiers of one device. Each vendor uses a different one to find its fabric."""

    ordinal: int
    bus_id: str
    sysfs: Path


@dataclass(frozen=True)
class Vendor:
    """A maker of devices, with every fact that hetccl needs about it."""

    name: str
    capabilities: Capabilities
    device_type: str
    """What torch calls these devices."""
    device_count: Callable[[], int]
    """Counts the real devices that this process can use. If the vendor is absent, it returns 0."""
    load: Callable[[bool], Adapter]
    """Binds the real libraries or, given True, the emulated ones."""
    has_driver: Callable[[], bool]
    has_sharing: bool
    """Whether its adapter has a `Sharing`, so that a NIC can reach its devices' memory."""
    pci_vendor: int
    pci_classes: tuple[PciClass, ...]
    find_domain: Callable[[DeviceId], str]
    """Gives a name that is equal for the devices that one fabric, such as NVLink, joins. It is
    empty, and never an error, if that is not known."""
    ray_resource: str
    """What Ray calls these devices."""
