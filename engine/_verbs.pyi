# Built only where libibverbs' headers are. Calls raise `OSError`.
from collections.abc import Sequence
from enum import Enum

from hetccl.engine._native import Transport

MAX_WRITES: int

class RemoteAccess(Enum):
    """Who may write into registered memory remotely."""

    nobody = ...
    windows = ...
    key = ...

class Port:
    """One port of an RDMA NIC, and the memory that is registered with it."""

    lid: int
    mtu: int
    needs_gid: bool
    has_windows: bool
    gid_index: int
    def __init__(self, device: str, number: int, /) -> None: ...
    def forget_memory(self, address: int, /) -> None: ...
    def register_memory(
        self,
        address: int,
        nbytes: int,
        mapped: int,
        dma_buf: int,
        remote_access: RemoteAccess,
        on_device: bool,
        relaxed: bool,
        /,
    ) -> None: ...

class Path:
    """The addressing and retry settings for reaching a port."""

    def __init__(
        self,
        *,
        mtu: int,
        lid: int,
        pkey_index: int,
        gid: Sequence[int],
        by_gid: bool,
        adaptive: bool,
        ece: bool,
        service_level: int,
        traffic_class: int,
        timeout: int,
        retries: int,
    ) -> None: ...

class Probe:
    """A connection that tests whether two ports reach each other, and how fast."""

    name: tuple[int, int]
    def __init__(self, port: Port, /) -> None: ...
    def connect(self, path: Path, peer: Sequence[int], /) -> None: ...
    def admit(self, address: int, nbytes: int, /) -> int: ...
    def write(
        self, address: int, nbytes: int, to: int, key: int, times: int, seconds: float, /
    ) -> None: ...

class Bounce:
    """Registered blocks that all links share, through which unregistered memory is copied."""

    def __init__(self, inbound: tuple[int, int], outbound: tuple[int, int], /) -> None: ...

def writer(
    routes: Sequence[tuple[Port, Path, Path]],
    bounce: Bounce,
    eager_bytes: int,
    pairs_per_rail: int,
    /,
) -> Transport: ...
