"""A port of an RDMA NIC that this process has opened, and the memory that it can reach."""

import errno
import importlib
import mmap
import os
import resource
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hetccl.border.rdma.config import RdmaConfig
from hetccl.border.rdma.hcas import INFINIBAND, LAYERS, Hca, floating_lid, in_one_subnet
from hetccl.engine.errors import HetcclError, VendorError

if TYPE_CHECKING:
    from hetccl.engine._verbs import Path

TEST_BYTES = 8192
"""The size of a probe's write, which fills packets of any MTU."""
_TEST_SECONDS = 10.0
SHORT_TIMEOUT = {"timeout": 15, "retries": 5}
"""The attributes of a probe's queue pair, with which a write fails after 0.8 s."""


class Unusable(HetcclError):
    """RDMA, or its direct access to device memory, cannot be used. It has a cause and a fix."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause = cause
        self.fix = fix


class PortInfo(NamedTuple):
    """What a process publishes of a port. It is sent as an array, so its order is fixed."""

    nic: str
    gbps: float
    layer: str
    lid: int
    gid: str
    mtu: int
    direct: bool
    is_spare: bool = False
    """Whether the port is only a fallback for the rank's others, which are nearer its device."""
    queue_pairs: int = 1
    """The queue pairs that it wants for data. A link takes the most that any of its ports wants."""

    @property
    def ranks_to_saturate(self) -> int:
        """The number of ranks needed to saturate the port."""
        return 1


PortPairs = list[tuple[str, PortInfo]]
"""A link's RDMA rails. Each is the name of a local port, and the peer's port that it reaches."""


class DeviceMemory(NamedTuple):
    """A range of device memory, and the two ways to register it with a NIC.

    Either function may raise `VendorError`.
    """

    address: int
    nbytes: int
    dma_buf: Callable[[int, int], int]
    peer_memory: Callable[[int, int], int]


def whole_pages(nbytes: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Allocate zeroed memory that can be registered.

    A forked child loses registered pages, so they must not be part of the heap.
    """
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)


def verbs() -> Any:
    """Import the native verbs module. Raises `Unusable` if it was not built."""
    try:
        return importlib.import_module("hetccl.engine._verbs")
    except ModuleNotFoundError:
        raise Unusable(
            "this host has RDMA NICs, but hetccl was built without libibverbs' headers",
            "install libibverbs-dev or rdma-core-devel, and then hetccl again",
        ) from None


class RdmaPort:
    """An open RDMA port, with which memory is registered.

    The constructor and the methods raise `Unusable`.
    """

    def __init__(self, hca: Hca, config: RdmaConfig) -> None:
        self.hca = hca
        self.config = config
        if hca.layer not in LAYERS:
            raise Unusable(f"{hca.name} is neither InfiniBand nor RoCE", "set HETCCL_TRANSPORT=tcp")
        if hca.state != "ACTIVE":
            fix = "check its cable and switch"
            if hca.layer == INFINIBAND:
                fix += ", and the subnet manager"
            fix += ", or leave it out with NCCL_IB_HCA"
            raise Unusable(f"{hca.name} is {hca.state.lower()}, not active", fix)
        gid = hca.choose_gid(config)
        if gid is None:
            raise Unusable(
                f"{hca.name} has no such GID as RoCE v2 and the settings need",
                "give its interface an address; check NCCL_IB_GID_INDEX and NCCL_IB_ADDR_RANGE",
            )
        self.gid, self._gid_type = gid, hca.gid_type(gid.slot)
        self.queue_pairs = config.queue_pairs or hca.bonded_ports(gid)
        try:
            self.native = verbs().Port(hca.device, hca.number)
            self.native.gid_index = gid.slot
        except OSError as error:
            raise self.explain(error) from error
        self.has_windows = bool(config.windows and self.native.has_windows)
        self.direct_by = ""
        """How the port reaches device memory (dma-buf or peer memory), or empty if it does not."""
        self.is_spare = False
        self._test_memory = whole_pages(2 * TEST_BYTES)
        self.test_address = self._test_memory.ctypes.data
        """Registered memory for probes: one half is written from, and any peer may write the
        other."""
        self.expose_host(self.test_address, TEST_BYTES, writable=False)
        self.expose_host(self.test_address + TEST_BYTES, TEST_BYTES, writable=True)

    @property
    def info(self) -> PortInfo:
        return PortInfo(
            nic=self.hca.name,
            gbps=self.hca.gbps,
            layer=self.hca.layer,
            lid=self.native.lid,
            gid=self.gid.value.packed.hex(),
            mtu=self.native.mtu,
            direct=bool(self.direct_by),
            is_spare=self.is_spare,
            queue_pairs=self.queue_pairs,
        )

    def path_to(self, peer: PortInfo, **overrides: int) -> "Path":
        """Return the attributes of a queue pair. `timeout` and `retries` may be overridden."""
        config = self.config
        gid = bytes.fromhex(peer.gid)
        on_infiniband = peer.layer == INFINIBAND
        in_subnet = on_infiniband and in_one_subnet(gid, self.gid.value.packed)
        across_router = on_infiniband and not in_subnet
        # Queue pairs that the engine makes later use this too. A probe comes before a rail returns.
        self.gid = self.gid._replace(slot=self.hca.find_slot(self.gid, self._gid_type))
        self.native.gid_index = self.gid.slot
        path: Path = verbs().Path(
            mtu=min(self.native.mtu, peer.mtu),
            lid=(floating_lid(gid) if across_router else 0) or peer.lid,
            pkey_index=config.pkey_index,
            gid=list(gid),
            by_gid=self.native.needs_gid or not in_subnet,
            adaptive=on_infiniband if config.adaptive is None else bool(config.adaptive),
            ece=bool(config.ece),
            service_level=config.service_level,
            traffic_class=config.traffic_class,
            timeout=overrides.get("timeout", config.timeout),
            retries=overrides.get("retries", config.retries),
        )
        return path

    def expose_host(self, address: int, nbytes: int, writable: bool) -> None:
        try:
            self._expose(address, nbytes, pages=address, writable=writable, on_device=False)
        except OSError as error:
            raise self.explain(error) from error

    def expose_device(self, memory: DeviceMemory) -> None:
        address = memory.address
        nbytes = memory.nbytes
        try:
            with os.fdopen(memory.dma_buf(address, nbytes), "rb", 0) as file:
                self._expose(address, nbytes, dma_buf=file.fileno(), writable=True, on_device=True)
            self.direct_by = "dma-buf"
        except (OSError, VendorError) as dma_buf_error:
            try:
                pages = memory.peer_memory(address, nbytes)
                self._expose(address, nbytes, pages=pages, writable=True, on_device=True)
            except (OSError, VendorError) as peer_memory_error:
                raise Unusable(
                    f"{self.hca.name} could not register device memory by dma-buf "
                    f"({_error_text(dma_buf_error)}) or as peer memory "
                    f"({_error_text(peer_memory_error)})",
                    "use Linux 5.12 or later with a driver that exports dma-bufs, or load the "
                    "vendor's peer memory module",
                ) from peer_memory_error
            self.direct_by = "peer memory"

    def verify_device(self, address: int) -> None:
        """Write to device memory that nothing uses yet, and back. If that fails, give it up.

        A registration succeeds even where PCI ACS or an IOMMU then blocks the transfers.
        """
        sent, returned = self._test_memory.reshape(2, -1)
        sent[:] = np.frombuffer(os.urandom(TEST_BYTES), np.uint8)
        try:
            for dst, src in ((address, sent.ctypes.data), (returned.ctypes.data, address)):
                self.loopback_write(dst, src, TEST_BYTES, **SHORT_TIMEOUT)(1, _TEST_SECONDS)
            problem = "" if (sent == returned).all() else "the data came back wrong"
        except OSError as error:
            problem = _error_text(error)
        if problem:
            self.native.forget_memory(address)
            self.direct_by = ""
            raise Unusable(
                f"{self.hca.name} registered device memory, but cannot write to it ({problem})",
                "turn off PCI ACS, and set the IOMMU to passthrough",
            )

    def loopback_write(
        self, dst: int, src: int, nbytes: int, **overrides: int
    ) -> Callable[[int, float], None]:
        """Return a function that writes through this port, so many times within some seconds."""
        writer, target = verbs().Probe(self.native), verbs().Probe(self.native)
        path = self.path_to(self.info, **overrides)
        writer.connect(path, target.name)
        target.connect(path, writer.name)
        key = target.admit(dst, nbytes)

        def write(times: int, seconds: float, _alive: object = target) -> None:
            writer.write(src, nbytes, dst, key, times, seconds)

        return write

    def _expose(
        self,
        address: int,
        nbytes: int,
        *,
        pages: int = 0,
        dma_buf: int = -1,
        writable: bool,
        on_device: bool,
    ) -> None:
        if not writable:
            remote_access = "nobody"
        elif self.has_windows and dma_buf < 0:  # The kernel binds no memory window to a dma-buf.
            remote_access = "windows"
        else:
            remote_access = "key"
        relaxed = self.config.relaxed > 0
        self.native.register_memory(
            address, nbytes, pages, dma_buf, verbs().RemoteAccess[remote_access], on_device, relaxed
        )

    def explain(self, error: OSError) -> Unusable:
        """Turn an error of libibverbs into its likely cause, and a fix."""
        name = self.hca.name
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if error.errno == errno.ELIBACC:
            return Unusable(
                f"libibverbs cannot be loaded ({_error_text(error)})", "install rdma-core"
            )
        if error.errno in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
            return Unusable(
                f"the memlock limit of {limit >> 10} KiB is too low to register memory with {name}",
                "run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1",
            )
        if error.errno in (errno.ENODEV, errno.ENOSYS, errno.ENOENT, errno.EACCES):
            return Unusable(
                f"libibverbs has no provider for {name}, or no access to it ({_error_text(error)})",
                "install ibverbs-providers, load ib_uverbs, and give a container /dev/infiniband",
            )
        if error.errno == errno.EFAULT:
            return Unusable(
                f"{name} cannot register memory that the device's driver has pinned",
                "on Ascend, use a kernel after 5.10, and a CANN that has aclrtHostRegisterV2",
            )
        return Unusable(f"{name} failed ({_error_text(error)})", "see the kernel's log")


def _error_text(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
