"""Finds the ports of this host's RDMA NICs in sysfs, which needs no library."""

from collections import Counter
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import NamedTuple

from hetccl.border import pci
from hetccl.border.pci import read
from hetccl.border.rdma.config import RdmaConfig
from hetccl.border.tcp import nics

INFINIBAND = "InfiniBand"
ROCE = "RoCE"
LAYERS = (INFINIBAND, ROCE)
"""The link layers that hetccl can use. EFA's, for one, is neither."""


class Gid(NamedTuple):
    """One of a port's global identifiers, which are its addresses."""

    slot: int
    """The GID's index in the port's table."""
    value: IPv6Address

    @property
    def address(self) -> IPv4Address | IPv6Address:
        return self.value.ipv4_mapped or self.value


class Hca(NamedTuple):
    """One port of an RDMA NIC (a host channel adapter), as sysfs describes it."""

    device: str
    number: int
    layer: str
    state: str
    gbps: float
    folder: Path

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def on_bus(self) -> Path:
        return self.folder.parents[1] / "device"

    @property
    def adapter(self) -> str:
        """A name that the ports of one NIC share, even if they are separate PCI functions."""
        if not self.on_bus.exists():
            return self.device
        slot, _, _ = self.on_bus.resolve().name.partition(".")
        return slot

    def choose_gid(self, config: RdmaConfig) -> Gid | None:
        """Choose the GID to use. On RoCE it is of version 2, routable if any is, and then of the
        preferred address family if any is.
        """
        if self.layer == INFINIBAND:  # As in NCCL, so that a site can set the index everywhere.
            routable = self._gid(1)
            return routable if routable and floating_lid(routable.value.packed) else self._gid(0)
        if config.gid_index is not None:
            return self._gid(config.gid_index)
        gids = []
        for slot in self._slots():
            if self.gid_type(slot) == "RoCE v2":
                gid = self._gid(slot)
                if gid and (config.addresses is None or gid.address in config.addresses):
                    gids.append(gid)

        def drawbacks(gid: Gid) -> tuple[bool, bool]:
            is_ipv6 = gid.address.version == 6
            return gid.address.is_link_local, is_ipv6 != config.prefers_ipv6

        return min(gids, key=drawbacks, default=None)

    def find_slot(self, gid: Gid, gid_type: str) -> int:
        """Return where a GID is now. After a flap, the kernel may put it in another slot."""
        for slot in (gid.slot, *self._slots()):
            if self._gid(slot) == (slot, gid.value) and self.gid_type(slot) == gid_type:
                return slot
        return gid.slot

    def gid_type(self, slot: int) -> str:
        return read(self.folder / f"gid_attrs/types/{slot}")

    def _slots(self) -> list[int]:
        return sorted(int(file.name) for file in self.folder.glob("gids/[0-9]*"))

    def bonded_ports(self, gid: Gid) -> int:
        """Count the physical ports behind this one. That is 1, unless the GID is on a bond."""
        interface = read(self.folder / f"gid_attrs/ndevs/{gid.slot}")
        if not interface:
            return 1
        folder = pci.SYSFS / "class/net" / interface
        candidates = [folder, *folder.glob("lower_*")]  # A VLAN is above its bond.
        members = max(len(read(each / "bonding/slaves").split()) for each in candidates)
        return max(members, 1)

    def _gid(self, slot: int) -> Gid | None:
        value = IPv6Address(read(self.folder / f"gids/{slot}") or "::")
        return Gid(slot, value) if any(value.packed[8:]) else None


def floating_lid(gid: bytes) -> int:
    """Return the LID by which other InfiniBand subnets reach a GID through a router, or 0."""
    return int.from_bytes(gid[4:6], "big")


def in_one_subnet(gid: bytes, other: bytes) -> bool:
    return (gid[:4], gid[6:8]) == (other[:4], other[6:8])


def read_state(port: Path) -> str:
    _, _, state = read(port / "state").rpartition(" ")  # Such as "4: ACTIVE".
    return state


def discover() -> list[Hca]:
    found = []
    for folder in sorted(pci.SYSFS.glob("class/infiniband/*/ports/[0-9]*")):
        layer = read(folder / "link_layer")
        gbps, _, _ = read(folder / "rate").partition(" ")
        found.append(
            Hca(
                device=folder.parents[1].name,
                number=int(folder.name),
                layer=ROCE if layer == "Ethernet" else layer,
                state=read_state(folder),
                gbps=(float(gbps) if gbps[:1].isdecimal() else 0) or nics.UNKNOWN_GBPS,
                folder=folder,
            )
        )
    # The virtual functions of one port each report its whole rate.
    ports = [((hca.on_bus / "physfn").resolve(), hca.number) for hca in found]
    sharing = Counter(port for port in ports if port[0].exists())
    return [
        hca._replace(gbps=hca.gbps / max(1, sharing[port]))
        for hca, port in zip(found, ports, strict=True)
    ]


def select(hcas: list[Hca], pattern: str) -> list[Hca]:
    """Select ports by NCCL's syntax, in which a port may follow a name, as in `mlx5_0:1`."""
    return [hca for hca in hcas if not pattern or nics.matches(pattern, hca.device, hca.number)]
