"""Finds this host's network interfaces. Addresses come from them, never from the host's name."""

import ipaddress
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from hetccl.engine.errors import UsageError

_BRIDGES = ("docker", "virbr", "br-", "cni", "podman")  # Each host has its own, at one address.
UNKNOWN_GBPS = 10.0
GBPS_A_RANK = 25.0
"""One process moves about this much over TCP, so it is also taken as the speed of loopback."""

Address = ipaddress.IPv4Interface | ipaddress.IPv6Interface


class Interface(NamedTuple):
    """A network interface of this host."""

    name: str
    addresses: tuple[Address, ...]
    """There is at most one address of each family, and IPv4 comes first."""
    gbps: float

    @property
    def is_loopback(self) -> bool:
        return self.addresses[0].ip.is_loopback


def discover() -> list[Interface]:
    """Return the interfaces that are up and have an address, sorted by name.

    Some may have no carrier, which probing finds out later.
    """
    try:
        states = {name: (each.flags, each.speed) for name, each in psutil.net_if_stats().items()}
    except OSError:  # A sandbox may not answer for a NIC. Probing finds those that work.
        states = dict.fromkeys(psutil.net_if_addrs(), ("up", 0))
    nics = []
    for name, entries in sorted(psutil.net_if_addrs().items()):
        addresses: dict[int, Address] = {}
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask:
                prefix = int(ipaddress.ip_address(entry.netmask)).bit_count()
                ip, _, _ = entry.address.partition("%")  # An IPv6 address may end in its scope.
                address = ipaddress.ip_interface((ip, prefix))
                if address.version == 4 or not address.ip.is_link_local:
                    addresses.setdefault(address.version, address)
        flags, mbps = states.get(name, ("", 0))
        if addresses and "up" in flags.split(","):
            ordered = tuple(addresses[version] for version in sorted(addresses))
            default = GBPS_A_RANK if ordered[0].ip.is_loopback else UNKNOWN_GBPS
            nics.append(Interface(name, ordered, mbps / 1000 or default))
    return nics


def matches(pattern: str, name: str, port: int | None = None) -> bool:
    """Return whether a pattern in NCCL's syntax selects a name, and with it an RDMA port.

    The pattern lists prefixes, with commas between. A leading `^` excludes those that it lists,
    and a leading `=` makes them whole names.
    """
    excludes = pattern.startswith("^")
    entries = pattern.removeprefix("^")
    is_exact = entries.startswith("=")

    def entry_matches(entry: str) -> bool:
        if port is not None:
            entry, *numbers = entry.split(":")
            if numbers and numbers[0] not in ("", str(port)):
                return False
        if is_exact:
            return name == entry
        return bool(entry) and name.startswith(entry)

    is_listed = any(entry_matches(entry.strip()) for entry in entries.removeprefix("=").split(","))
    return not is_listed if excludes else is_listed


def select(nics: list[Interface], pattern: str) -> list[Interface]:
    """Choose the interfaces to listen on. Loopback is chosen only if nothing else is."""
    loopback = [nic for nic in nics if nic.is_loopback]
    if not pattern:
        usable = [nic for nic in nics if not nic.is_loopback]
        return [nic for nic in usable if not nic.name.startswith(_BRIDGES)] or usable or loopback
    chosen = [nic for nic in nics if matches(pattern, nic.name)]
    if not chosen:
        raise UsageError(
            f"no network interface that is up matches {pattern!r}; set HETCCL_SOCKET_IFNAME to "
            f"some of {', '.join(nic.name for nic in nics)}"
        )
    return [nic for nic in chosen if not nic.is_loopback] or chosen


def machine_id() -> str:
    """Return an id that is equal for processes that share a kernel, even across containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def network_id() -> str:
    """Return an id that is equal for processes that share loopback, and so can share memory."""
    namespace = Path("/proc/thread-self/ns/net").stat().st_ino
    return f"{socket.gethostname()}/{machine_id()}/{namespace}"
