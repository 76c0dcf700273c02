"""The settings for RDMA. Most are NCCL's own, since a cluster has those tuned already."""

import ipaddress
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from hetccl.border import pci
from hetccl.border.pci import Distance

_log = logging.getLogger("hetccl")
_C_NUMBER = re.compile(r"[+-]?(?:(0x[0-9a-f]{1,16})|(0[0-7]{0,22})|[0-9]{1,19})", re.IGNORECASE)
_INDICES = ("gid_index", "pkey_index")  # The nearest valid value would mean something else.
# For each numeric variable: its field of `RdmaConfig`, and its largest value.
_NUMBERS = {
    "NCCL_IB_GID_INDEX": ("gid_index", 255),
    "NCCL_IB_TC": ("traffic_class", 255),
    "NCCL_IB_SL": ("service_level", 15),
    "NCCL_IB_TIMEOUT": ("timeout", 31),
    "NCCL_IB_RETRY_CNT": ("retries", 7),
    "NCCL_IB_PKEY": ("pkey_index", 65535),
    "NCCL_IB_ADAPTIVE_ROUTING": ("adaptive", 1),
    "NCCL_IB_PCI_RELAXED_ORDERING": ("relaxed", 2),
    "NCCL_IB_QPS_PER_CONNECTION": ("queue_pairs", 128),
    "NCCL_ECE_ENABLE": ("ece", 1),
    "NCCL_IB_DISABLE": ("disabled", 1),
    "HETCCL_IB_WINDOWS": ("windows", 1),
}
PER_CONNECTION = (
    "NCCL_IB_TC",
    "NCCL_IB_SL",
    "NCCL_IB_TIMEOUT",
    "NCCL_IB_RETRY_CNT",
    "NCCL_IB_PKEY",
    "NCCL_IB_ADAPTIVE_ROUTING",
)
"""These are read for each new queue pair. The rest are read when the ports are opened."""
VARIABLES = (
    *_NUMBERS,
    "HETCCL_IB_HCA",
    "NCCL_IB_HCA",
    "NCCL_IB_ADDR_FAMILY",
    "NCCL_IB_ADDR_RANGE",
    "HETCCL_GDR_LEVEL",
    "NCCL_NET_GDR_LEVEL",
)


@dataclass(frozen=True)
class RdmaConfig:
    """The values of `VARIABLES`, parsed."""

    ports: str = ""
    """The ports to use, in the syntax of NCCL_IB_HCA."""
    nearest_only: bool = True
    """Whether to use only the nearest of those ports.

    NCCL_IB_HCA lists the whole host's ports, but HETCCL_IB_HCA lists this rank's.
    """
    gid_index: int | None = None
    prefers_ipv6: bool = False
    addresses: ipaddress.IPv4Network | ipaddress.IPv6Network | None = None
    traffic_class: int = 0
    service_level: int = 0
    # 7 tries of 1.07 s, which outlast congestion. With 7 retries, some drivers never give up.
    timeout: int = 18
    retries: int = 6
    pkey_index: int = 0
    adaptive: int | None = None
    """Whether to use adaptive routing. By default InfiniBand does, and RoCE does not."""
    relaxed: int = 1
    queue_pairs: int = 0
    """The queue pairs for data on each rail, each way. 0 means one for each port of a bond."""
    ece: int = 1
    """Whether to turn on the enhanced connection options that both NICs offer."""
    disabled: int = 0
    windows: int = 1
    direct_within: Distance = Distance.PXB
    """The GDR level: the greatest distance at which a NIC is given device memory."""

    @classmethod
    def parse(cls, variables: Mapping[str, str]) -> "RdmaConfig":
        """Parse the `VARIABLES` that are set. A bad value costs a warning, and never RDMA."""
        numbers = {}
        for name, (field, maximum) in _NUMBERS.items():
            number = _parse_number(name, variables[name]) if name in variables else -1
            if number > maximum:
                number = -1 if field in _INDICES else maximum
                outcome = "ignoring it" if number < 0 else f"using {number}"
                _log.warning("%s is %s, which is too large; %s", name, variables[name], outcome)
            if number >= 0:  # As in NCCL, a negative number means the default.
                numbers[field] = number
        return cls(
            ports=variables.get("HETCCL_IB_HCA") or variables.get("NCCL_IB_HCA", ""),
            nearest_only="HETCCL_IB_HCA" not in variables,
            prefers_ipv6=variables.get("NCCL_IB_ADDR_FAMILY") == "AF_INET6",
            addresses=_parse_network(variables.get("NCCL_IB_ADDR_RANGE")),
            direct_within=_parse_gdr_level(variables),
            **numbers,
        )


def _parse_number(name: str, text: str) -> int:
    """NCCL reads a number as C does, and ignores what follows it."""
    match = _C_NUMBER.match(text)
    if match is None:
        _log.warning("ignoring %s, which is %r; set it to a number", name, text)
        return -1
    hexadecimal, octal = match.groups()
    return int(match[0], 16 if hexadecimal else 8 if octal else 10)


def _parse_network(text: str | None) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(text, strict=False) if text else None
    except ValueError:
        _log.warning("ignoring NCCL_IB_ADDR_RANGE, which is %r; write it like 10.0.0.0/16", text)
        return None


def _parse_gdr_level(variables: Mapping[str, str]) -> Distance:
    default = Distance.PHB if pci.is_grace() else Distance.PXB
    # NCCL also has paths over NVLink, on which no NIC lies, and two between PXB and PHB.
    levels = dict.fromkeys(("NVL", "NVB", "C2C"), Distance.LOC)
    levels |= dict.fromkeys(("P2C", "PXN"), default) | dict(Distance.__members__)
    name = "HETCCL_GDR_LEVEL" if "HETCCL_GDR_LEVEL" in variables else "NCCL_NET_GDR_LEVEL"
    text = variables.get(name, default.name).upper()
    if text[:1].isdecimal():
        return Distance(min(max(_parse_number(name, text), 0), Distance.SYS))
    if text not in levels:
        _log.warning("ignoring %s, which is %r; set it to one of %s", name, text, ", ".join(levels))
    return levels.get(text, default)
