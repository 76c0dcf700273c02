"""Lets the ranks of an island that are on one host send from device to device."""

import logging
import os
from collections.abc import Sequence
from typing import Self

from hetccl.bootstrap.connect import await_peer
from hetccl.border.connection_manager import ConnectionManager
from hetccl.core.group import Group
from hetccl.device.mailbox import Mailbox
from hetccl.engine.errors import VendorError

_log = logging.getLogger("hetccl")


class IslandIpc:
    """Gives a new group its `Mailbox`. The ranks meet after `offer`, and again after `connect`.

    Two ranks use IPC only if each could map the other's memory. Otherwise they use their link.
    """

    def __init__(self, group: Group, connections: ConnectionManager) -> None:
        self._group, self._connections = group, connections
        self._members = _members(group)
        self._mailbox: Mailbox | None = None
        # The nonce itself names the memory that is offered to a `cpu` island.
        self._name = group.peer_infos[self._members[0]].nonce ^ 1 if self._members else 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connections.offers.pop(self._name, None)

    def offer(self) -> str:
        """Returns a handle for the other members to try, or nothing."""
        group, device = self._group, self._group.device
        if device is None or not self._members:
            return ""
        if group.rank == self._members[0]:
            self._connections.offers[self._name] = self._open(os.memfd_create("hetccl-mailbox")).fd
        if group.plans.is_rewritten:  # Which plan a transfer gets would depend on who posts first.
            return ""
        try:
            with device.current():
                return device.transfer_buffers.mapped_handle().hex()
        except VendorError as error:
            _log.info("sends and receives inside the island go through the host: %s", error)
            return ""

    def connect(self, handles: Sequence[str]) -> None:
        """Try the members' handles, which are given by rank."""
        group, device = self._group, self._group.device
        if device is None or not self._members:
            return
        mailbox = self._mailbox or self._open(self._fetch())
        for peer in (peer for peer in self._members if peer != group.rank and handles[peer]):
            try:
                with device.current():
                    device.buffers.open(bytes.fromhex(handles[peer]))
            except VendorError as error:
                _log.info("sends and receives with rank %d go through the host: %s", peer, error)
            else:
                mailbox.confirm(peer)

    def finish(self) -> None:
        if self._mailbox:
            self._mailbox.open_channels()
            self._group.links.mailbox = self._mailbox

    def _fetch(self) -> int:
        first, group = self._members[0], self._group
        address = group.peer_infos[first].address
        attempt = self._connections.fetch(address, self._name, group.status.timeout)
        return await_peer(group.status.names, first, attempt)

    def _open(self, fd: int) -> Mailbox:
        self._mailbox = Mailbox(fd, self._members, self._group.rank, self._group.status)
        return self._mailbox


def _members(group: Group) -> list[int]:
    """The island's ranks that may share device memory with this one, if there are any others."""
    own = group.peer_infos[group.rank].address
    if group.device is None or not group.device.buffers.can_share or own.transport != "auto":
        return []
    addresses = {rank: group.peer_infos[rank].address for rank in group.island.ranks}
    members = [
        rank
        for rank, address in addresses.items()
        if address.transport == "auto" and address.shares_memory_with(own)
    ]
    return members if len(members) > 1 else []
