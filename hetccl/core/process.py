"""What all the groups of a process share: the engine, its links, and the device."""

import json
import logging
import multiprocessing.util
import os
import secrets
import sys
import threading
from collections.abc import Sequence
from typing import Protocol

from hetccl.border.connection_manager import ConnectionManager
from hetccl.border.listener import Listener
from hetccl.border.rdma.selection import Rdma
from hetccl.border.tcp import nics
from hetccl.border.tcp.nics import Interface
from hetccl.device import Device
from hetccl.device.selection import DeviceRequest
from hetccl.diagnosis.flight_recorder import FlightRecorder
from hetccl.diagnosis.hang_diagnosis import HangDiagnosis
from hetccl.engine import exhaustion, exits, pool
from hetccl.engine._native import Engine
from hetccl.engine.errors import UsageError
from hetccl.islands import discovery
from hetccl.islands.peer_info import PeerInfo
from hetccl.settings import Settings
from hetccl.topology.fleet import Place
from hetccl.topology.group_topology import Cost
from hetccl.topology.measured import Measured
from hetccl.vendors import VENDORS, builds

_log = logging.getLogger("hetccl")
_emulation_log = logging.getLogger("hetccl.emulation")
_ANY_DEVICE = DeviceRequest()


# What the engine, the listening sockets and the device are started with. Any other setting is
# applied to a running context.
_FIXED_SETTINGS = {
    "vendor": "HETCCL_VENDOR",
    "emulate": "HETCCL_EMULATE",
    "host": "HETCCL_HOSTID",
    "interfaces": "HETCCL_SOCKET_IFNAME",
    "nic_gbps": "HETCCL_NIC_GBPS",
    "transport": "HETCCL_TRANSPORT",
    "token": "HETCCL_TOKEN",
    "ports": "HETCCL_PORTS",
}


class OpenGroup(Protocol):
    """What the process needs of each of its groups."""

    slot_bytes: int
    peer_infos: Sequence[PeerInfo]

    def close_at_exit(self) -> None: ...
    def after_fork(self) -> None: ...


class ProcessContext:
    """Starts the engine, the listener and the device, and keeps the list of open groups."""

    def __init__(self, settings: Settings, request: DeviceRequest = _ANY_DEVICE) -> None:
        exhaustion.raise_descriptor_limit()
        self.settings = settings
        self._costs = _load_costs(settings)
        interfaces, loopback = _choose_interfaces(settings)
        vendor = VENDORS.get(settings.vendor)
        rdma = Rdma(settings.transport, dict(settings.rdma_variables))
        self.device = Device(vendor, settings.emulate, rdma, request) if vendor else None
        if self.device is None:
            rdma.open(bus_id="")
        rdma.add_bounce(pool.DEVICE_BOUNCE if vendor else pool.HOST_BOUNCE)
        rdma.report()
        if settings.emulate:
            _emulation_log.warning(
                "%s is emulated on the host, since HETCCL_EMULATE is set", settings.vendor
            )
        elif vendor and builds.runs_on_emulated_gpu():
            _emulation_log.warning("torch's %s devices are emulated on the host", settings.vendor)
        process_id = secrets.randbits(63)
        self.engine = Engine.start(process_id, pool.HOST_ARENA, pool.HOST_SCRATCH)
        listener = Listener(process_id, interfaces, loopback, settings.token, settings.ports)
        self.connections = ConnectionManager(
            self.engine, listener, rdma, settings.host, settings.outage, settings.checksums
        )
        self._place = self._find_place(settings)
        self.recorder = FlightRecorder(self.connections, settings)
        self.hang_diagnosis = HangDiagnosis(self.recorder, listener, settings.token)
        self.groups: list[OpenGroup] = []

    def conflicts_with(self, settings: Settings) -> list[str]:
        """The variables in which the settings differ, and which cannot change once started."""
        changed = [
            variable
            for name, variable in _FIXED_SETTINGS.items()
            if getattr(settings, name) != getattr(self.settings, name)
        ]
        return changed + self.connections.rdma.conflicts_with(dict(settings.rdma_variables))

    def apply(self, settings: Settings) -> None:
        """Take on settings that do not conflict, for the groups and links that are still to
        come."""
        if settings == self.settings:
            return
        costs, place = _load_costs(settings), self._find_place(settings)
        self.recorder.start_outputs(settings)
        self.connections.rdma.retune(dict(settings.rdma_variables))
        self.connections.dialler.outage_seconds = settings.outage
        self.connections.checksums = settings.checksums
        self.settings, self._costs, self._place = settings, costs, place

    def add_group(self, group: OpenGroup) -> None:
        self.groups.append(group)

    def remove_group(self, group: OpenGroup) -> None:
        self.groups.remove(group)
        infos = (info for other in self.groups.copy() for info in other.peer_infos)
        self.connections.forget_closed_links(keep=(info.address.process_id for info in infos))

    def new_peer_info(self) -> PeerInfo:
        """What this process tells the other ranks of a new group."""
        settings, address = self.settings, self.connections.address
        if self.device is None:  # Shared memory joins the ranks of one host and namespace.
            joinable = [settings.host, address.network]
        else:  # A library joins ranks that have the same version; an emulated one, on one machine.
            machine = nics.machine_id() if settings.emulate else ""
            joinable = [self.device.library.version(), machine]
        return PeerInfo(
            nonce=secrets.randbits(63),
            vendor=settings.vendor,
            emulated=settings.emulate,
            island=json.dumps([settings.island, *joinable]),
            host=settings.host,
            slot_bytes=0 if self.device else self._free_slot_bytes(),
            address=address,
            place=self._place,
            costs=self._costs,
        )

    def _find_place(self, settings: Settings) -> Place:
        real_index = self.device.index if self.device and not settings.emulate else None
        return discovery.place(settings, real_index, self.connections.rdma.bus_id)

    def _free_slot_bytes(self) -> int:
        for max_groups, nbytes in pool.SHM_SLOTS:
            if sum(group.slot_bytes == nbytes for group in self.groups) < max_groups:
                return nbytes
        limit = sum(max_groups for max_groups, _ in pool.SHM_SLOTS)
        raise UsageError(f"a cpu rank can be in {limit} groups at once; close some first")


def _load_costs(settings: Settings) -> tuple[tuple[str, Cost], ...]:
    return tuple(Measured.load(settings.costs).of(settings.vendor, settings.host).items())


def _choose_interfaces(settings: Settings) -> tuple[list[Interface], Interface]:
    """The interfaces to listen on, and the loopback one."""
    found = nics.discover()
    if settings.nic_gbps:
        found = [nic._replace(gbps=settings.nic_gbps) for nic in found]
    loopback = next((nic for nic in found if nic.is_loopback), None)
    if loopback is None:
        raise UsageError("the loopback interface is down; run `ip link set lo up`")
    return nics.select(found, settings.interfaces), loopback


_contexts: list[ProcessContext] = []
_lock = threading.Lock()


def this_process(request: DeviceRequest = _ANY_DEVICE) -> ProcessContext:
    """The context for a new group, with the settings that the environment has now."""
    settings = Settings.from_env()
    with _lock:
        process = _context_for(settings, request)
    device = process.device
    if device and not device.emulated and request.device_id not in (None, device.index):
        raise UsageError(
            f"device_id is {request.device_id}, but this process already works on device "
            f"{device.index}; a process has one device for all its groups"
        )
    return process


def _context_for(settings: Settings, request: DeviceRequest) -> ProcessContext:
    """A process has one context, unless a setting has changed that one cannot take on."""
    for process in _contexts:
        if not process.conflicts_with(settings):
            process.apply(settings)
            return process
    if _contexts:
        _log.warning(
            "%s changed after this process's first group, so the new group needs an engine and "
            "buffers of its own; to share them, set it before the first group",
            " and ".join(_contexts[0].conflicts_with(settings)),
        )
    _contexts.append(ProcessContext(settings, request))
    multiprocessing.util.Finalize(None, _await_readers_in_child, exitpriority=0)
    return _contexts[-1]


def _shut_down() -> None:
    for process in _contexts:
        for group in reversed(process.groups.copy()):
            group.close_at_exit()
        if process.device:
            if not hasattr(sys, "last_value"):  # An exception that ends the script must not wait.
                process.device.transfer_buffers.await_readers()
            process.device.watchdog.stop()
        process.engine.stop(process.settings.outage)
        process.connections.listener.park()


def _await_readers_in_child() -> None:
    """A child of `multiprocessing` may end without running `atexit` handlers."""
    if multiprocessing.parent_process() and sys.exception() is None:
        for device in filter(None, (process.device for process in _contexts)):
            device.transfer_buffers.await_readers()


def _after_fork() -> None:
    global _lock
    for process in _contexts:
        process.connections.listener.after_fork()
        for group in process.groups:
            group.after_fork()
    _inherited.extend(_contexts)
    _contexts.clear()
    _lock = threading.Lock()


# A child never frees these: closing the event loop would take sockets out of its parent's epoll.
_inherited: list[ProcessContext] = []
os.register_at_fork(after_in_child=_after_fork)
exits.register(_shut_down)
