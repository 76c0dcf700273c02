"""Every setting that hetccl reads from the environment, but for the paths of vendors' libraries."""

import logging
import math
import os
import re
import socket
from collections.abc import Collection
from dataclasses import dataclass, field

from hetccl.border import nccl_conf
from hetccl.border.rdma import config
from hetccl.engine.compression import Compression, parse_compression
from hetccl.engine.errors import UsageError
from hetccl.vendors import CAPABILITIES, VENDORS

DEFAULT_TIMEOUT = 600.0
_LEVELS = ("error", "warn", "warning", "info", "debug")


@dataclass(frozen=True)
class Settings:
    """The environment, as it was when a group was created."""

    vendor: str
    """HETCCL_VENDOR. By default the first vendor that has a device here, or else `cpu`."""
    emulate: bool
    """HETCCL_EMULATE. Use the vendor's emulated libraries."""
    host: str
    """HETCCL_HOSTID. By default the host's name."""
    island: str
    """HETCCL_ISLAND. Ranks of one vendor that differ in this are in different islands."""
    cluster: tuple[str, ...]
    """HETCCL_CLUSTER. Files that describe the cluster, with colons between."""
    costs: str
    """HETCCL_COSTS. A file from `hetccl bench --save-costs`."""
    interfaces: str
    """HETCCL_SOCKET_IFNAME, or else NCCL_SOCKET_IFNAME."""
    nic_gbps: float | None
    """HETCCL_NIC_GBPS. Each NIC's speed, where its driver reports none or the wrong one."""
    transport: str
    """HETCCL_TRANSPORT: `auto`, `tcp` or `rdma`."""
    rdma_variables: tuple[tuple[str, str], ...]
    """The RDMA variables that are set. They are parsed only on a host that has RDMA NICs."""
    fixed_shares: bool
    """HETCCL_FIXED_SHARES, on rank 0. Border ranks keep the shares that they began with."""
    outage: float
    """HETCCL_OUTAGE_SECONDS. For how long a peer that no path reaches is tried again."""
    token: str = field(repr=False)
    """HETCCL_TOKEN. A secret that peers must prove, besides having read the store."""
    records: str = ""
    """HETCCL_RECORDS. The folder in which the process keeps its record."""
    metrics: tuple[str, int] | None = None
    """HETCCL_METRICS. Where it serves its counters; the port counts up with the local rank."""
    ports: range | None = None
    """HETCCL_PORTS. The TCP ports that it may listen on."""
    checksums: bool = True
    """HETCCL_CHECKSUMS. Whether each frame over TCP is checked."""
    compress: Compression | None = None
    """HETCCL_COMPRESS. For the large floating-point sums and averages that name none themselves."""

    @classmethod
    def from_env(cls) -> "Settings":
        if level := _choice("HETCCL_DEBUG", _LEVELS):
            _log_to_stderr(level)
        emulate, vendor = flag("HETCCL_EMULATE"), named_vendor()
        if emulate and not vendor:
            raise UsageError(f"HETCCL_EMULATE needs HETCCL_VENDOR, one of {', '.join(VENDORS)}")
        nccl = nccl_conf.variables()
        return cls(
            vendor=vendor or next((n for n, v in VENDORS.items() if v.device_count()), "cpu"),
            emulate=emulate and vendor != "cpu",
            host=host_name(),
            island=_text("HETCCL_ISLAND"),
            cluster=cluster_files(),
            costs=_text("HETCCL_COSTS"),
            interfaces=interface_names(),
            nic_gbps=_positive("HETCCL_NIC_GBPS"),
            transport=_choice("HETCCL_TRANSPORT", ("auto", "tcp", "rdma")) or "auto",
            rdma_variables=tuple(
                (name, text) for name in config.VARIABLES if (text := nccl.get(name) or _text(name))
            ),
            fixed_shares=flag("HETCCL_FIXED_SHARES"),
            outage=_positive("HETCCL_OUTAGE_SECONDS") or 8.0,
            token=job_token(),
            records=_text("HETCCL_RECORDS"),
            metrics=_listen_address("HETCCL_METRICS"),
            ports=port_range("HETCCL_PORTS"),
            checksums=flag("HETCCL_CHECKSUMS", default=True),
            compress=parse_compression(
                _choice("HETCCL_COMPRESS", (*Compression, "none")) or "none"
            ),
        )


def host_name() -> str:
    return _text("HETCCL_HOSTID") or socket.gethostname()


def interface_names() -> str:
    return _text("HETCCL_SOCKET_IFNAME") or nccl_conf.variables().get("NCCL_SOCKET_IFNAME", "")


def local_rank() -> int | None:
    """The rank's place on its host. Slurm is last, since the other launchers can run under it."""
    return integer(
        "LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "SLURM_LOCALID",
    )


def waits_in_backward() -> bool:
    """HETCCL_WAIT_IN_BACKWARD. Whether `backward()` ends by waiting for its collectives."""
    return flag("HETCCL_WAIT_IN_BACKWARD", default=True)


def job_token() -> str:
    return _text("HETCCL_TOKEN")


def cluster_files() -> tuple[str, ...]:
    return tuple(filter(None, _text("HETCCL_CLUSTER").split(os.pathsep)))


def named_vendor() -> str:
    return _choice("HETCCL_VENDOR", CAPABILITIES)


def flag(name: str, default: bool = False) -> bool:
    value = _choice(name, ("0", "1", "false", "true"))
    return value in ("1", "true") if value else default


def port_range(name: str) -> range | None:
    if not (text := _text(name)):
        return None
    match = re.fullmatch(r"([0-9]{1,5})\s*[-:]\s*([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
        raise UsageError(f"{name} is {text!r}; set it to FIRST-LAST, such as 30000-30099")
    return range(int(match[1]), int(match[2]) + 1)


def integer(*names: str) -> int | None:
    """The first of these variables that is set."""
    for name in names:
        if text := _text(name):
            if not text.isdecimal():
                raise UsageError(f"{name} is {text!r}; set it to a whole number")
            return int(text)
    return None


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _choice(name: str, choices: Collection[str]) -> str:
    value = _text(name).lower()
    if value and value not in choices:
        raise UsageError(f"{name} is {_text(name)!r}; set it to one of {', '.join(choices)}")
    return value


def _positive(name: str) -> float | None:
    if not (text := _text(name)):
        return None
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"{name} is {text!r}; set it to a number above 0")


def _listen_address(name: str) -> tuple[str, int] | None:
    if not (text := _text(name)):
        return None
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise UsageError(f"{name} is {text!r}; set it to PORT, HOST:PORT or [IPV6]:PORT")
    return host.strip("[]") or "127.0.0.1", int(port) + (local_rank() or 0)


def _log_to_stderr(level: str) -> None:
    log = logging.getLogger("hetccl")
    log.setLevel(level.upper())
    if not log.handlers:
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("hetccl[%(process)d] %(levelname)s %(message)s"))
