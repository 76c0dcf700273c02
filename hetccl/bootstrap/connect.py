"""Connects ranks that have each other's peer infos. Fixed and elastic groups both start here."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from hetccl.border.connection_manager import explain_failure, has_answered
from hetccl.border.tcp.delay import LONG_ROUND_TRIP
from hetccl.core.group import Group, GroupOptions, SharedMemory
from hetccl.core.process import ProcessContext
from hetccl.device.vendor_comms import Ranks
from hetccl.engine._native import shm_bytes
from hetccl.engine.errors import PeerLostError
from hetccl.engine.exhaustion import explain_exhaustion
from hetccl.engine.failures import RankNames
from hetccl.islands.peer_info import PeerInfo, form_topology
from hetccl.topology import tree

_Result = TypeVar("_Result")
_CACHE_LINE = 64
_SECOND_DIAL_SECONDS = 1.0


@contextlib.contextmanager
def offering_memory(process: ProcessContext, own_info: PeerInfo) -> Iterator[None]:
    """Offer shared memory, in case this rank turns out to be the first of a `cpu` island.

    It has no name in /dev/shm, so it is not limited by that, and goes with its last user.
    """
    offers = process.connections.offers
    offers[own_info.nonce] = os.memfd_create("hetccl-shm")
    try:
        yield
    finally:
        os.close(offers.pop(own_info.nonce))


def await_peer(names: RankNames, rank: int, attempt: Future[_Result]) -> _Result:
    """The result of a connection to that rank. If it failed, the rank counts as lost."""
    try:
        return attempt.result()
    except OSError as error:
        if explain_exhaustion(error):
            raise
        state = "is out of reach" if has_answered(error) else "died or is out of reach"
        raise PeerLostError(
            f"{names.name([rank])} {state}: {explain_failure(error)}{names.locate([rank])}"
        ) from error


def open_group(
    process: ProcessContext,
    peer_infos: Sequence[PeerInfo],
    rank: int,
    options: GroupOptions,
    wait: Callable[[int, Future[Any]], Any],
    timeout: float,
) -> Group:
    """Open the first links, and share memory. The vendor's communicators are still to come.

    `wait` gets the result of a connection to a rank, which has `timeout` seconds to answer.
    """
    topology = form_topology(peer_infos)
    connections, dials = process.connections, {}
    for peer in tree.neighbours(topology, rank):
        if peer > rank:
            dials[peer] = connections.dial(peer_infos[peer].address, timeout)
        elif peer_infos[peer].address.network != connections.address.network:
            # Its own dial may be stopped by a firewall. If both fail, it reports that.
            connections.dial(peer_infos[peer].address, timeout, _SECOND_DIAL_SECONDS)
    for peer, dial in dials.items():
        wait(peer, dial)

    island = topology.island_of[rank].ranks
    if peer_infos[rank].vendor != "cpu" or len(island) == 1:
        return Group(process, peer_infos, topology, rank, SharedMemory(), options)
    first = peer_infos[island[0]]
    fd = wait(island[0], connections.fetch(first.address, first.nonce, timeout))
    try:
        smallest_slot = min(peer_infos[member].slot_bytes for member in island)
        # A slot has a lane of at least a cache line for each member.
        slot_bytes = max(smallest_slot, _CACHE_LINE * len(island))
        os.ftruncate(fd, shm_bytes(len(island), slot_bytes))
        return Group(process, peer_infos, topology, rank, SharedMemory(fd, slot_bytes), options)
    finally:
        os.close(fd)


def measured_delay(group: Group) -> float:
    """The longest one-way delay of this rank's first links to other islands, or 0 if it is short.

    It is rounded to a power of two, so that two runs of a job rarely plan differently.
    """
    others = tree.neighbours(group.topology, group.rank).difference(group.island.ranks)
    round_trip = max(map(group.links.round_trip, others), default=0)
    return 2.0 ** round(math.log2(round_trip / 2)) if round_trip >= LONG_ROUND_TRIP else 0


def missing_vendor_comms(group: Group) -> list[Ranks]:
    """The communicators that this rank needs and lacks, in the order in which all start them."""
    if group.vendor_comms is None:
        return []
    needed = [group.island.ranks]
    if len(group.topology.islands) > 1:
        needed.append(group.island.pair_of(group.rank))
    distinct = dict.fromkeys(needed)
    return [ranks for ranks in distinct if len(ranks) > 1 and ranks not in group.vendor_comms]


def new_unique_id(group: Group) -> str:
    """A communicator's first rank makes this, and passes it to the other members."""
    assert group.device is not None
    with group.device.current():
        return group.device.library.unique_id().hex()


def connect_vendor_comms(group: Group, exchange: Callable[[Ranks], str]) -> None:
    """Start the missing communicators. `exchange` returns the unique id of the one it is given."""
    for ranks in missing_vendor_comms(group):
        assert group.vendor_comms is not None
        group.vendor_comms.connect(ranks, group.rank, bytes.fromhex(exchange(ranks)))
