"""One rank of `hetccl doctor`: sets up as a job would, and reports what it finds."""

import dataclasses
import importlib.metadata
import logging
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from hetccl.bootstrap.rendezvous import Gather
from hetccl.border import pci
from hetccl.border.address import PeerAddress
from hetccl.border.rdma import counters
from hetccl.border.rdma.hcas import Hca
from hetccl.border.rdma.ports import RdmaPort
from hetccl.border.rdma.selection import Rdma
from hetccl.cli.doctor.findings import (
    Finding,
    RankReport,
    Severity,
    finding_from_problem,
    rank_report,
)
from hetccl.cli.doctor.limits import check_limits
from hetccl.cli.doctor.rail_check import RailTester
from hetccl.core.process import ProcessContext
from hetccl.engine.errors import HetcclError
from hetccl.islands.peer_info import publish, read
from hetccl.settings import Settings
from hetccl.vendors import VENDORS, builds

_RDMA_DRIVERS = ("mlx5_core", "mlx4_core", "bnxt_en", "ionic")


class _Turn(NamedTuple):
    """When a rank tests its rails, and against whom."""

    number: int
    total: int
    """The number of turns, which is the most ranks that any host has."""
    partner: PeerAddress
    """The rank at the same position on the next host."""


def examine(rank: int, gather: Gather) -> RankReport:
    """Runs every check on this rank. All ranks of the job must call it together."""
    if not os.environ.get("HETCCL_DEBUG"):
        logging.getLogger("hetccl").setLevel(logging.ERROR)  # The findings repeat every warning.
    settings = Settings.from_env()
    findings = [_check_software(), *_check_unused_drivers(settings)]
    process = _start_process(settings, findings)
    findings += _check_device(process)
    findings += check_limits(has_rdma=bool(process.connections.rdma.found))
    findings += _check_interfaces(process)
    findings += _check_rdma_ports(process, settings.transport)
    tester = RailTester(process.connections, requires_rdma=settings.transport == "rdma")
    published = read(gather("contacts", publish(process.connections.address)))
    peer_addresses = [msgspec.convert(fields, PeerAddress) for fields in published]
    before = {hca: counters.counts(hca) for hca in process.connections.rdma.found}
    turn = _turn_of(rank, peer_addresses)
    buffers = process.device.buffers if process.device else None
    tested: list[Finding] = []
    for number in range(turn.total):  # The ranks of a host take turns, since they may share NICs.
        if number == turn.number:
            tested = tester.run(turn.partner, buffers)
        gather(f"turn {number}", None)
    findings += _allow_for_firewall(tested, tester, turn.partner, rank, peer_addresses, gather)
    findings += [_check_counters(hca, counts) for hca, counts in before.items() if counts]
    return rank_report(rank, settings.host, settings.vendor, settings.emulate, findings)


def _allow_for_firewall(
    tested: list[Finding],
    tester: RailTester,
    partner: PeerAddress,
    rank: int,
    peer_addresses: Sequence[PeerAddress],
    gather: Gather,
) -> list[Finding]:
    """A partner that this rank cannot dial tries the other way, since that is enough for a job."""
    wanted = gather("not dialled", partner.process_id if tester.cannot_dial else None)
    own = peer_addresses[rank].process_id
    callers = [other for other, process_id in enumerate(wanted) if process_id == own]
    reached = gather("dialled", [each for each in callers if tester.reaches(peer_addresses[each])])
    if not any(rank in ranks for ranks in reached):
        return tested
    subject = f"TCP to {partner.host}"
    text = f"only {partner.host} can open connections, which is enough for a job"
    fix = "for `hetccl diagnose`, open the ports of HETCCL_PORTS on that host too"
    one_way = Finding(Severity.WARN, subject, text, fix)
    return [one_way if finding.subject == subject else finding for finding in tested]


def _start_process(settings: Settings, findings: list[Finding]) -> ProcessContext:
    """Sets up this process. If its device fails, adds a finding and goes on as a `cpu` rank."""
    if settings.transport == "rdma":
        settings = dataclasses.replace(settings, transport="auto")
    try:
        return ProcessContext(settings)
    except HetcclError as error:
        if settings.vendor == "cpu" or isinstance(error, ValueError):
            raise
        cause, _, fix = str(error).replace("). ", "); ").rpartition("; ")
        advice = fix if cause else "check the driver, and that the device is free"
        findings.append(Finding(Severity.FAIL, settings.vendor, cause or fix, advice))
        return ProcessContext(dataclasses.replace(settings, vendor="cpu", emulate=False))


def _turn_of(rank: int, peer_addresses: Sequence[PeerAddress]) -> _Turn:
    hosts: dict[tuple[str, str], list[PeerAddress]] = {}
    for peer_address in peer_addresses:
        hosts.setdefault((peer_address.host, peer_address.network), []).append(peer_address)
    ring = list(hosts.values())
    own = peer_addresses[rank]
    host_index = next(index for index, host in enumerate(ring) if own in host)
    number = ring[host_index].index(own)
    next_host = ring[(host_index + 1) % len(ring)]
    return _Turn(number, total=max(map(len, ring)), partner=next_host[number % len(next_host)])


def _check_software() -> Finding:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("hetccl", "torch")]
    versions += [f"Python {platform.python_version()}", f"Linux {platform.release()}"]
    return Finding(Severity.OK, "software", ", ".join(versions))


def _check_unused_drivers(settings: Settings) -> Iterator[Finding]:
    """Finds drivers whose devices torch does not see. A job would quietly run on the CPU."""
    if settings.vendor == "cpu" and not os.environ.get("HETCCL_VENDOR"):
        for vendor in VENDORS.values():
            if vendor.has_driver():
                text = "its driver is loaded, but torch sees no device"
                fix = "install the vendor's build of torch, and check the visible devices"
                yield Finding(Severity.FAIL, vendor.name, text, f"{fix}; or set HETCCL_VENDOR=cpu")


def _check_device(process: ProcessContext) -> Iterator[Finding]:
    device = process.device
    if device is None:
        yield Finding(Severity.OK, "vendor", "cpu")
        return
    name = device.vendor.name
    if device.emulated or builds.runs_on_emulated_gpu():
        name += " (emulated)"
    yield Finding(Severity.OK, "vendor", f"{name}, with {device.library.version()}")
    text = f"{device.index} of {device.runtime.device_count()}"
    if bus_id := process.connections.rdma.bus_id:
        text += f", at {bus_id}"
    yield Finding(Severity.OK, "device", text)


def _check_interfaces(process: ProcessContext) -> Iterator[Finding]:
    address = process.connections.address
    rdma = process.connections.rdma
    lacks_rdma = not rdma.found and address.transport != "tcp"
    for endpoint in address.endpoints:
        on_bus = pci.SYSFS / "class/net" / endpoint.nic / "device"
        distance = _distance_note(rdma.bus_id, on_bus)
        text = f"TCP at {endpoint.ip}, {endpoint.gbps:g} Gb/s{distance}"
        yield Finding(Severity.OK, endpoint.nic, text)
        if lacks_rdma and (on_bus / "driver").resolve().name in _RDMA_DRIVERS:
            text = "it may be capable of RDMA, but the kernel lists no RDMA device"
            fix = (
                "load its RDMA driver (mlx5_ib, bnxt_re) and ib_uverbs; or set HETCCL_TRANSPORT=tcp"
            )
            yield Finding(Severity.WARN, endpoint.nic, text, fix)


def _distance_note(bus_id: str, nic: Path) -> str:
    """Describes the PCI distance from the device to a NIC, or returns "" with no device."""
    if not bus_id:
        return ""
    distance = pci.distance(pci.locate(bus_id), nic)
    return f", {distance.name} from the device ({distance.meaning})"


def _check_rdma_ports(process: ProcessContext, transport: str) -> Iterator[Finding]:
    rdma = process.connections.rdma
    if "" in rdma.problems:
        yield finding_from_problem(Severity.FAIL, "RDMA", rdma.problems[""])
    elif not rdma.ports and not rdma.problems:
        text = rdma.why_no_ports
        if transport == "rdma":
            yield Finding(Severity.FAIL, "RDMA", text, "set HETCCL_TRANSPORT to auto")
        else:
            yield Finding(Severity.OK, "RDMA", text)
    for hca in rdma.found:
        distance = _distance_note(rdma.bus_id, hca.on_bus)
        text = f"{hca.layer}, {hca.state.lower()}, {hca.gbps:g} Gb/s{distance}"
        port = rdma.ports.get(hca.name)
        if hca.name in rdma.problems:
            yield finding_from_problem(Severity.FAIL, hca.name, rdma.problems[hca.name])
        elif port is None:
            yield Finding(Severity.OK, hca.name, f"{text}; not used by this rank")
        else:
            gid = f"GID {port.gid.slot} ({port.gid.address})"
            yield Finding(Severity.OK, hca.name, f"{text}, {gid}, MTU {port.native.mtu}")
            if process.device:
                yield _check_direct_path(rdma, port, process.device.buffers.can_share)


def _check_counters(hca: Hca, before: dict[str, int]) -> Finding:
    """Old errors may date from a repair, so only those that came during the tests are a warning."""
    now = counters.counts(hca)
    subject = f"counters of {hca.name}"
    text = ", ".join(f"{name} {count}" for name, count in now.items() if count) or "no errors"
    risen = [name for name in counters.FAULT_COUNTERS if now.get(name, 0) > before.get(name, 0)]
    if not risen:
        return Finding(Severity.OK, subject, text)
    fix = "reseat or replace its cable, and check the switch's port"
    return Finding(
        Severity.WARN, subject, f"{text}; {' and '.join(risen)} rose during the tests", fix
    )


def _check_direct_path(rdma: Rdma, port: RdmaPort, is_possible: bool) -> Finding:
    subject = f"direct path on {port.hca.name}"
    if port.direct_by:
        return Finding(Severity.OK, subject, f"device memory is registered as {port.direct_by}")
    why = rdma.staged[port.hca.name]
    text = f"data is staged through pinned memory, since {why.cause}"
    if is_possible:
        return Finding(Severity.WARN, subject, text, why.fix)
    return Finding(Severity.OK, subject, text)
