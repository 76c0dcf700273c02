"""A group's links to its other ranks, which open on first use."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

from hetccl.border.connection_manager import ConnectionManager, explain_failure
from hetccl.device.mailbox import Mailbox
from hetccl.engine import _native
from hetccl.engine.exhaustion import explain_exhaustion
from hetccl.islands.peer_info import PeerInfo

_SECOND_DIAL_SECONDS = 2.0
_POLL_SECONDS = 0.05


class LinkDescription(NamedTuple):
    """The fields of a `TransportChoice`, and the bytes that each rail has sent."""

    transport: str
    reason: str
    memory: str
    sent: dict[str, int]


class PeerLinks:
    """Opens a group's links by rank. The links belong to the process, and its groups share them."""

    def __init__(
        self,
        group: _native.Group,
        connections: ConnectionManager,
        peer_infos: Sequence[PeerInfo],
        linked: set[int],
        timeout: float,
    ) -> None:
        self._group, self._connections, self._peer_infos = group, connections, peer_infos
        self._linked, self._timeout = linked, timeout
        self.has_direct_port = any(port.direct for port in connections.address.ports)
        self._direct: dict[int, bool] = {}
        self._rdma_changes = 0
        self.ipc_stagings: dict[int, int] = {}
        """By rank, where this device reads the others' staging, in a group that shares by IPC."""
        self.mailbox: Mailbox | None = None
        """Set if the island has other ranks on this host, whose devices may share memory."""

    @property
    def rdma_changes(self) -> int:
        """How often a link has lost its last RDMA rail, or regained its first."""
        return self._connections.links.rdma_changes

    def open(self, peer: int, dials_first: bool) -> None:
        """Start to open the link. The engine holds back what is for the peer until it is up.

        One end dials. If it does not, perhaps because it has died, the other end does.
        """
        if peer not in self._linked:
            self._dial(peer, 2 * self._timeout, 0 if dials_first else _SECOND_DIAL_SECONDS)

    def are_direct(self, peers: Collection[int]) -> bool:
        """Whether all their links reach this rank's device memory.

        A stream is told where to put its data at the call. So where the answer could be yes, this
        waits for the links to choose, which needs nothing of the peers' callers.
        """
        ours = self._connections.address
        if not self.has_direct_port:
            return False
        if self._rdma_changes != self.rdma_changes:
            self._direct, self._rdma_changes = {}, self.rdma_changes
        direct = self._direct
        unknown = [peer for peer in peers if peer not in direct]
        if unknown:
            over_rdma = (
                peer for peer in unknown if ours.tries_rdma_with(self._peer_infos[peer].address)
            )
            dials = [self._dial(peer, self._timeout, 0) for peer in over_rdma]
            while wait(dials, _POLL_SECONDS).not_done and not self._group.failed:
                pass
            direct |= {peer: self._group.direct(peer) for peer in unknown}
        return all(direct[peer] for peer in peers)

    def round_trip(self, peer: int) -> float:
        """The seconds that the link took when it opened, or 0 if it is not open."""
        monitor = self._connections.links.monitors.get(self._peer_infos[peer].address.process_id)
        return monitor.round_trip if monitor else 0

    def describe(self) -> dict[int, LinkDescription]:
        """What the links that have been opened chose, by rank."""
        described = {}
        for rank, info in enumerate(self._peer_infos):
            choice = self._connections.choices.get(info.address.process_id)
            if choice is None:
                continue
            memory = choice.memory
            if rank in self.ipc_stagings:
                memory = "read from device to device, by IPC"
            sent = self._bytes_by_rail(info.address.process_id, choice.transport)
            described[rank] = LinkDescription(choice.transport, choice.reason, memory, sent)
        return described

    def _bytes_by_rail(self, process_id: int, transport: str) -> dict[str, int]:
        """A rail of another transport is listed only if it has carried something."""
        monitor = self._connections.links.monitors.get(process_id)
        sent = {}
        for rail in monitor.reports() if monitor else ():
            nbytes = rail.sent + rail.resent
            if nbytes or rail.transport == transport:
                name = f"{rail.local_nic} to {rail.remote_nic}" if rail.local_nic else "pipe"
                sent[name] = nbytes
        return sent

    def _dial(self, peer: int, seconds: float, delay: float) -> Future[None]:
        def report(dial: Future[None]) -> None:
            error = dial.exception()
            if error and (exhaustion := explain_exhaustion(error)):
                self._group.fail(_native.Cause.aborted, exhaustion)
            elif error:
                self._group.report_unreachable(peer, explain_failure(error))

        self._linked.add(peer)
        dial = self._connections.dial(self._peer_infos[peer].address, seconds, delay)
        dial.add_done_callback(report)
        return dial
