"""Chooses the RDMA ports that this process uses, and registers its buffers with them."""

import errno
import logging
from collections.abc import Iterable, Mapping

from hetccl.border import pci
from hetccl.border.pci import Distance
from hetccl.border.rdma import hcas
from hetccl.border.rdma.config import PER_CONNECTION, VARIABLES, RdmaConfig
from hetccl.border.rdma.hcas import Hca
from hetccl.border.rdma.ports import DeviceMemory, PortPairs, RdmaPort, Unusable, verbs, whole_pages
from hetccl.engine._native import Transport
from hetccl.engine.errors import UsageError

_log = logging.getLogger("hetccl")
_MAX_PORTS = 16  # The engine refuses a link with more rails.
_EAGER_BYTES = 4096  # Control frames may fall back to a slow network, so they carry little.


class Rdma:
    """The RDMA ports of this process, of which there may be none.

    A problem with a port is not raised, but kept for `report`.
    """

    def __init__(self, transport: str, variables: Mapping[str, str]) -> None:
        self.transport = transport
        self._variables = variables
        self.bus_id = ""
        self.ports: dict[str, RdmaPort] = {}
        self.problems: dict[str, Unusable] = {}
        """Why each port was left out, by its name. The key "" stands for all ports."""
        self.staged: dict[str, Unusable] = {}
        """Why a port does not reach device memory, by its name."""
        self.found = hcas.discover()

    def open(self, bus_id: str) -> None:
        """Open the ports. `bus_id` is the PCI address of this rank's device, or empty."""
        self.bus_id = bus_id
        if self.transport == "tcp" or not (self.found or "HETCCL_IB_HCA" in self._variables):
            return
        config = RdmaConfig.parse(self._variables)
        if config.disabled and self.transport == "auto":
            return
        named = hcas.select(self.found, config.ports)
        if not named:
            names = ", ".join(hca.name for hca in self.found) or "none"
            self.problems[""] = Unusable(
                f"no RDMA port matches {config.ports!r}", f"set HETCCL_IB_HCA to some of: {names}"
            )
            return
        for hca in sorted(named, key=lambda hca: self.distance(hca) or 0):
            nearest = next(iter(self.ports.values()), None)
            farther = nearest and self.distance(hca) != self.distance(nearest.hca)
            is_spare = bool(farther and config.nearest_only)
            has_spare = any(port.is_spare for port in self.ports.values())
            if len(self.ports) == _MAX_PORTS or has_spare:
                break
            try:
                self.ports[hca.name] = RdmaPort(hca, config)
                self.ports[hca.name].is_spare = is_spare
            except Unusable as problem:
                if not is_spare:
                    self.problems[hca.name] = problem
        if config.nearest_only:  # Many adapters have a second port that nobody uses.
            adapters = {port.hca.adapter for port in self.ports.values()}
            unused = {hca.name for hca in named if hca.state == "DOWN" and hca.adapter in adapters}
            self.problems = {
                name: problem for name, problem in self.problems.items() if name not in unused
            }

    def conflicts_with(self, variables: Mapping[str, str]) -> list[str]:
        """Return the variables whose new values would need the ports to be opened again."""
        if self.transport == "tcp" or not self.found:
            return []
        changed = [name for name in VARIABLES if variables.get(name) != self._variables.get(name)]
        if "" in self.problems:  # No port was opened, perhaps for the very value that has changed.
            return changed
        return [name for name in changed if name not in PER_CONNECTION]

    def retune(self, variables: Mapping[str, str]) -> None:
        """Use new values that do not conflict, for the links that open from now on."""
        if variables == self._variables or not self.ports:
            return
        config = RdmaConfig.parse(variables)
        self._variables = variables
        for port in self.ports.values():
            port.config = config
        _log.warning(
            "the RDMA settings have changed; links that are already open keep the old ones"
        )

    def distance(self, hca: Hca) -> Distance | None:
        return pci.distance(pci.locate(self.bus_id), hca.on_bus) if self.bus_id else None

    def expose_host(self, address: int, nbytes: int, writable: bool = True) -> None:
        """Register host memory with every port, and drop any port that cannot register it."""
        for name, port in list(self.ports.items()):
            try:
                port.expose_host(address, nbytes, writable)
            except Unusable as problem:
                if getattr(problem.__cause__, "errno", None) == errno.EFAULT:
                    # A driver's own mapping, such as Ascend's. The bounce buffers serve for it.
                    _log.warning("transfers over %s cost a copy: %s", name, problem)
                    continue
                del self.ports[name]
                if not port.is_spare:
                    self.problems[name] = problem

    def try_to_expose_host(self, address: int, nbytes: int) -> None:
        """Register host memory that is added while links are open.

        A port that refuses it stays in use, and copies it through the bounce buffers.
        """
        for port in self.ports.values():
            try:
                port.expose_host(address, nbytes, writable=True)
            except Unusable as problem:
                _log.warning("large transfers over %s will be slow: %s", port.hca.name, problem)

    def add_bounce(self, nbytes: int) -> None:
        """Add a bounce buffer for each direction, through which unregistered memory is copied."""
        if self.ports:
            self._bounce_memory = whole_pages(2 * nbytes).reshape(2, -1)
            inbound, outbound = self._bounce_memory
            self.expose_host(inbound.ctypes.data, nbytes)
            self.expose_host(outbound.ctypes.data, nbytes, writable=False)
            self._bounce = verbs().Bounce(
                (inbound.ctypes.data, nbytes), (outbound.ctypes.data, nbytes)
            )

    def rule_out_device(self, why: Unusable) -> None:
        self.staged = dict.fromkeys(self.ports, why)

    def near_ports(self) -> list[RdmaPort]:
        """Return the ports that may be given device memory, and add the others to `staged`."""
        for name, port in self.ports.items():
            distance = self.distance(port.hca)
            limit = port.config.direct_within
            if port.is_spare and any(other not in self.staged for other in self._non_spare_ports()):
                limit = max(limit, Distance.PHB)  # It is slow, but the only way to go on.
            if limit is Distance.LOC:
                self.staged[name] = Unusable("the GDR level is LOC", "set HETCCL_GDR_LEVEL=PXB")
            elif distance and distance > limit:
                self.staged[name] = Unusable(
                    f"{name} is too far from the device: {distance.name}, {distance.meaning}",
                    f"use a nearer NIC, or try HETCCL_GDR_LEVEL={distance.name}",
                )
        return [port for name, port in self.ports.items() if name not in self.staged]

    def expose_device(self, memory: DeviceMemory) -> bool:
        """Register device memory with the near ports, and return whether any accepted it."""
        for port in self.near_ports():
            try:
                port.expose_device(memory)
                port.verify_device(memory.address)
            except Unusable as problem:
                self.staged[port.hca.name] = problem
        if any(self.ports[name].direct_by for name in self._non_spare_ports()):
            # A link is direct only if all its rails are.
            self.ports = {
                name: port
                for name, port in self.ports.items()
                if port.direct_by or not port.is_spare
            }
        return any(port.direct_by for port in self.ports.values())

    def _non_spare_ports(self) -> list[str]:
        return [name for name, port in self.ports.items() if not port.is_spare]

    def explain_memory(self, ports: Iterable[str]) -> str:
        """Say how data gets to the NICs of a link that has these ports."""
        names = list(ports)
        for name in names:
            if name in self.staged:
                return f"staged through pinned memory, since {self.staged[name]}"
        ways = " and ".join(dict.fromkeys(self.ports[name].direct_by for name in names))
        if ways:
            return f"in device memory, registered as {ways}"
        return "copied through registered buffers"

    @property
    def why_no_ports(self) -> str:
        """Why there is no port, or empty if there is one."""
        if self.ports:
            return ""
        if self.problems:
            return self._causes()
        return "RDMA is turned off" if self.found else "there is no RDMA NIC"

    def _causes(self) -> str:
        """Describe the problems, with one sentence for all that have the same fix."""
        by_fix = {problem.fix: str(problem) for problem in self.problems.values()}
        return ". ".join(by_fix.values())

    def report(self) -> None:
        """Warn of the problems, or raise if RDMA is required and there is no port.

        Call this once all memory is registered.
        """
        if self.transport == "rdma" and not self.ports:
            raise UsageError(
                f"HETCCL_TRANSPORT is rdma, but {self._causes() or 'this host has no RDMA NIC'}. "
                "Set it to auto to use TCP instead"
            )
        if self.problems:
            outcome = "leaving out some RDMA ports" if self.ports else "using TCP, not RDMA"
            _log.warning("%s: %s", outcome, self._causes())
        # Staging that was asked for, or that nothing can fix, needs no warning.
        staged = [self.staged.get(name) for name in self._non_spare_ports()]
        wants_staging = any(
            port.config.direct_within is Distance.LOC for port in self.ports.values()
        )
        if why := next((why for why in staged if why and why.fix and not wants_staging), None):
            _log.warning("RDMA is slower, as it goes through host memory: %s", why)

    def transport_over(self, rails: PortPairs) -> Transport:
        """Make the engine's transport for a link with these rails. Raises `Unusable`."""
        ends = [(self.ports[name], peer) for name, peer in rails]
        routes = [(port.native, port.path_to(peer), port.path_to(port.info)) for port, peer in ends]
        # The engine copies an eager message itself, which it cannot do in device memory.
        direct = any(port.direct_by or peer.direct for port, peer in ends)
        eager_bytes = 0 if direct else _EAGER_BYTES
        queue_pairs = max(end.queue_pairs for both in ends for end in both)
        try:
            transport: Transport = verbs().writer(routes, self._bounce, eager_bytes, queue_pairs)
        except OSError as error:
            first_port, _ = ends[0]
            raise first_port.explain(error) from error
        return transport
