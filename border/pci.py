"""How far apart two PCI devices are, from NCCL's topology file or their places in sysfs."""

from collections.abc import Collection
from enum import IntEnum
from pathlib import Path

from hetccl.border import topo_file

SYSFS = Path("/sys")


class Distance(IntEnum):
    """A distance on the PCI bus, by NCCL's names. `LOC` is only a limit that no pair meets."""

    LOC = 0
    PIX = 1
    PXB = 2
    PHB = 3
    SYS = 4

    @property
    def meaning(self) -> str:
        return {
            Distance.PIX: "under one PCI switch",
            Distance.PXB: "across PCI switches",
            Distance.PHB: "through the CPU",
        }.get(self, "across CPUs, or unknown")


def read(path: Path) -> str:
    """Read a sysfs attribute. The result is empty if it is missing, or has no value now."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def locate(bus_id: str) -> Path:
    return SYSFS / "bus/pci/devices" / bus_id.lower()


def devices(vendor: int, classes: Collection[int]) -> list[str]:
    """Return the addresses of a vendor's physical functions that have one of these classes."""
    return [
        folder.name
        for folder in sorted(SYSFS.glob("bus/pci/devices/*"))
        if int(read(folder / "vendor") or "0", 16) == vendor
        and int(read(folder / "class") or "0", 16) >> 8 in classes
        and not (folder / "physfn").exists()
    ]


def distance(one: Path, other: Path) -> Distance:
    described = topo_file.routes()
    routes = [described.get(device.resolve().name) for device in (one, other)]
    if routes[0] and routes[1]:
        return _described_distance(routes[0], routes[1])
    # A route is the root complex, a root port, two ports for each switch, and the device.
    route = _route(one)
    other_route = _route(other)
    shared = 0
    for hop, other_hop in zip(route, other_route, strict=False):
        if hop != other_hop:
            break
        shared += 1
    if shared >= 3:
        unshared = max(len(route), len(other_route)) - shared
        return Distance.PIX if unshared <= 2 else Distance.PXB
    numa_nodes = {read(device / "numa_node") for device in (one, other)}
    return Distance.PHB if route and other_route and len(numa_nodes) == 1 else Distance.SYS


def _described_distance(route: topo_file.Route, other: topo_file.Route) -> Distance:
    if route[0] != other[0]:
        return Distance.SYS
    if len(route) == 1 or route[:2] != other[:2]:
        return Distance.PHB
    return Distance.PIX if route == other else Distance.PXB


def is_grace() -> bool:
    """Whether the CPU is NVIDIA's, through which a NIC reaches a GPU at full speed."""
    return read(SYSFS / "devices/soc0/soc_id") == "jep106:036b:0241"


def _route(device: Path) -> list[str]:
    parts = device.resolve().parts
    roots = [index for index, part in enumerate(parts) if part.startswith("pci") and ":" in part]
    return list(parts[roots[0] :]) if roots else []
