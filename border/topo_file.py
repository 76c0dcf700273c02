"""Reads NCCL's topology file, which gives the PCI layout that a virtual machine hides."""

import functools
import logging
import os
from xml.etree import ElementTree

from hetccl.border import nccl_conf

_log = logging.getLogger("hetccl")
_DEFAULT = "/var/run/nvidia-topologyd/virtualTopology.xml"
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 32

Route = tuple[int, ...]
"""Numbers for a device's CPU, and for each PCI switch on the way down to the device."""


def routes() -> dict[str, Route]:
    """Return the route to each device in the file, by bus id. It is empty if there is no file."""
    file = nccl_conf.variables().get("NCCL_TOPO_FILE")
    return _load(file or _DEFAULT) if file or os.path.exists(_DEFAULT) else {}


@functools.cache
def _load(file: str) -> dict[str, Route]:
    try:
        with open(file, "rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        system = ElementTree.fromstring(data.strip())
    except (OSError, LookupError, ValueError, ElementTree.ParseError) as error:
        _log.warning("ignoring NCCL_TOPO_FILE, since %s cannot be read: %s", file, error)
        return {}
    found: dict[str, Route] = {}

    def walk(parent: ElementTree.Element, route: Route) -> None:
        for number, device in enumerate(parent.findall("pci")):
            found[device.get("busid", "").lower()] = route
            if len(route) < _MAX_DEPTH:
                walk(device, (*route, number))

    for number, cpu in enumerate(system.findall("cpu")):
        walk(cpu, (number,))
    return found
