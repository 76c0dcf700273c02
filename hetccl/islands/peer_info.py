"""What each rank publishes of itself, and the topology that all derive from that."""

import importlib.metadata
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from hetccl.border.address import PeerAddress
from hetccl.border.border_ranks import NicAccess
from hetccl.border.handshake import PROTOCOL
from hetccl.border.pci import Distance
from hetccl.engine.errors import MismatchError, PeerLostError, UsageError
from hetccl.engine.exhaustion import CANNOT_START
from hetccl.engine.failures import RankNames
from hetccl.engine.garbage import without_gc
from hetccl.islands import formation
from hetccl.settings import host_name
from hetccl.topology.fleet import Place
from hetccl.topology.group_topology import Cost, GroupTopology

VERSION = importlib.metadata.version("hetccl")
_PLAIN = RankNames()


class PeerInfo(NamedTuple):
    """What a rank tells the others when a group is created. It is sent and stored by position."""

    nonce: int
    """New for each group. Rank 0's names the group, and an island's first rank's names the
    island's shared-memory segment."""
    vendor: str
    emulated: bool
    island: str
    """Equal for the ranks of this vendor that its library can join."""
    host: str
    slot_bytes: int
    """The largest slots on a shared-memory segment that this rank's pool has room for."""
    address: PeerAddress
    place: Place = Place()
    costs: Sequence[tuple[str, Cost]] = ()
    """The costs that were measured, by level."""


def publish(value: object) -> dict[str, Any]:
    """Wrap a value with this release's version. An exception tells the others not to wait."""
    entry = {"value": value}
    if isinstance(value, BaseException):
        entry = {"error": str(value) or type(value).__name__, "host": host_name()}
    return {"protocol": PROTOCOL, "version": VERSION, **entry}


def read(published: Sequence[dict[str, Any]], names: RankNames = _PLAIN) -> list[Any]:
    """The ranks' values. It raises if a rank has another protocol, or could not start."""
    for rank, entry in enumerate(published):
        if entry["protocol"] != PROTOCOL:
            version = entry.get("version", "0.1.0")  # The one release that does not say.
            raise MismatchError(
                f"{names.name([rank])} has hetccl {version} (protocol {entry['protocol']}), and "
                f"this rank {VERSION} (protocol {PROTOCOL}); install the same hetccl on every host"
            )
        if "error" in entry:
            raise start_failure(names.name([rank]), entry)
    return [entry["value"] for entry in published]


def start_failure(rank: str, entry: dict[str, Any]) -> PeerLostError:
    """The error for the others, from what a rank has published of its own."""
    reason = entry["error"].removeprefix(CANNOT_START)
    return PeerLostError(f"{rank} could not start: {reason} ({rank} is on {entry['host']})")


def parse_peer_info(fields: object) -> PeerInfo:
    """Decode one from the lists that JSON makes of it. Those that 0.2 stored have no place."""
    return msgspec.convert(fields, PeerInfo)


@without_gc()
def read_peer_infos(
    published: Sequence[dict[str, Any]], names: RankNames = _PLAIN
) -> list[PeerInfo]:
    peer_infos = [parse_peer_info(fields) for fields in read(published, names)]
    if len({info.address.process_id for info in peer_infos}) < len(peer_infos):
        raise UsageError("two ranks of the group are in one process; give each its own")
    return peer_infos


@without_gc()
def form_topology(peer_infos: Sequence[PeerInfo]) -> GroupTopology:
    return formation.form([_hardware_of(info) for info in peer_infos])


def _hardware_of(info: PeerInfo) -> formation.RankHardware:
    distances, ports = dict(info.place.distances), info.address.ports
    nics = [
        NicAccess(end.nic, end.gbps, end.ranks_to_saturate, distances.get(end.nic, Distance.SYS))
        for end in info.address.nics
    ]
    return formation.RankHardware(
        vendor=info.vendor,
        emulated=info.emulated,
        island=info.island,
        host=info.host,
        nics=nics,
        rdma=bool(ports),
        direct=any(port.direct for port in ports),
        place=info.place,
        figures=dict(info.costs),
    )
