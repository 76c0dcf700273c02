"""Finds where this host and its devices are: from sysfs, the vendors' fabrics, Slurm and files."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hetccl.border import pci
from hetccl.border.pci import Distance
from hetccl.border.rdma import hcas
from hetccl.border.tcp import nics
from hetccl.settings import Settings, cluster_files, host_name, named_vendor
from hetccl.topology import hostlists
from hetccl.topology.fleet import (
    BLOCK,
    Domain,
    Fleet,
    Host,
    Level,
    LinkSpeed,
    Nic,
    Place,
    switch_level,
)
from hetccl.vendors import VENDORS
from hetccl.vendors.base import DeviceId

_log = logging.getLogger("hetccl")
_FAST = Level("gpu-domain", fast=True)


class DeviceLocation(NamedTuple):
    bus_id: str
    domain: str
    """Its fast domain, if it is in one."""
    distances: dict[str, Distance]
    """Its PCI distance to each NIC, by name."""


def place(settings: Settings, index: int | None, bus_id: str) -> Place:
    """Where a rank is. `index` is that of its device, if it has a real one."""
    fleet = _described(settings.host, settings.cluster)
    device = (
        DeviceLocation("", "", {}) if index is None else _device(settings.vendor, index, bus_id)
    )
    fleet = _within(fleet, device.domain)
    (host,) = fleet.hosts
    return Place(host.path, fleet.levels, host.fabric, tuple(device.distances.items()))


def this_host(files: Sequence[str] = ()) -> tuple[Fleet, list[DeviceLocation]]:
    """This host and its devices. What the files say of its hardware wins over what is found."""
    fleet = _described(host_name(), files or cluster_files())
    (host,) = fleet.hosts
    on_bus = {
        name: pci.devices(each.pci_vendor, each.pci_classes) for name, each in VENDORS.items()
    }
    commonest = max(["cpu", *on_bus], key=lambda name: len(on_bus.get(name, ())))
    vendor = named_vendor() or host.vendor or commonest
    devices = [_device(vendor, *numbered) for numbered in enumerate(on_bus.get(vendor, ()))]
    host = host._replace(
        vendor=vendor,
        devices=(len(devices) or None) if host.devices is None else host.devices,
        nics=host.nics or _nics(),
    )
    domains = {device.domain for device in devices}
    common_domain = domains.pop() if len(domains) == 1 else ""
    return _within(Fleet(fleet.levels, (host,)), common_domain), devices


def _described(name: str, files: Sequence[str]) -> Fleet:
    """This host, with just the levels that it is in. Slurm places it unless the files do."""
    host, levels = Host(name), {}
    if files:
        from hetccl.topology.readers import load

        fleet = load(*files)
        hosts = {each.name: each for each in fleet.hosts}
        levels = {each.name: each for each in fleet.levels}
        aliases = (name, name.partition(".")[0], os.environ.get("SLURMD_NODENAME", ""))
        if found := next((hosts[alias] for alias in aliases if alias in hosts), None):
            host = found
        elif hosts:
            _log.warning("the cluster's files have no host %s; add it, or set HETCCL_HOSTID", name)
    path = host.path
    with _optional("this host's switches, from Slurm"):
        path = path or tuple(_slurm_path())
    own = tuple(levels.get(domain.level, Level(domain.level)) for domain in path)
    return Fleet(own, (host._replace(path=path),))


def _slurm_path() -> Iterator[Domain]:
    """The host's domains, from an address like `spine.leaf.n1` and `switch.switch.node`.

    A height that the host skips is empty.
    """
    kinds = os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").split(".")[:-1]
    names = os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:-1]
    for depth, (kind, name) in enumerate(zip(kinds, names, strict=False)):
        if name and kind in ("switch", BLOCK):
            level = BLOCK if kind == BLOCK else switch_level(len(kinds) - depth)
            # Of several switches, as in `spine[1-4]`, the first stands for all.
            yield Domain(level, hostlists.expand(name)[0])


def _within(fleet: Fleet, domain: str) -> Fleet:
    """Put the fleet's one host in that fast domain, unless the files have already named one."""
    (host,) = fleet.hosts
    if not domain or any(level.name == _FAST.name for level in fleet.levels):
        return fleet
    path = (*host.path, Domain(_FAST.name, domain))
    return Fleet((*fleet.levels, _FAST), (host._replace(path=path),))


def _device(vendor: str, index: int, bus_id: str) -> DeviceLocation:
    distances, domain = {}, ""
    with _optional("how far the NICs are from the device"):
        adapters = {hca.name: hca.on_bus for hca in hcas.discover()}
        links = sorted(pci.SYSFS.glob("class/net/*/device"))
        adapters |= {link.parent.name: link for link in links}
        on_bus = pci.locate(bus_id)
        distances = {
            name: pci.distance(on_bus, adapter)
            for name, adapter in adapters.items()
            if bus_id and on_bus.exists() and adapter.exists()
        }
    with _optional("the device's fast domain"):
        domain = VENDORS[vendor].find_domain(DeviceId(index, bus_id, pci.SYSFS))
    return DeviceLocation(bus_id, domain, distances)


@contextlib.contextmanager
def _optional(fact: str) -> Iterator[None]:
    """What is discovered only tunes the plans, so no driver's or binding's fault may stop a job."""
    try:
        yield
    except Exception as error:
        _log.warning("cannot find %s, and going on without: %r", fact, error)


def _nics() -> tuple[Nic, ...]:
    """The NICs that data would leave by: the active RDMA ports, or else the interfaces."""
    ports: Sequence[hcas.Hca | nics.Interface] = [
        hca for hca in hcas.discover() if hca.state == "ACTIVE" and hca.layer in hcas.LAYERS
    ]
    return tuple(
        Nic(nic.name, LinkSpeed(nic.gbps)) for nic in ports or nics.select(nics.discover(), "")
    )
