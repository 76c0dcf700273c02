"""Hands the job's state to the replicas of a view that lack it, over the data plane."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from hetccl.elastic.protocol.records import View, replicas_of
from hetccl.elastic.shards import Box, Shard
from hetccl.elastic.state import Bytes, JobState, Layout, bytes_of
from hetccl.elastic.view_communicator import ViewCommunicator
from hetccl.engine.errors import MismatchError, UsageError

_log = logging.getLogger("hetccl")
_PIECE_BYTES = 16 << 20  # A device stages each piece, and has no more to spare.

_Ranks = list[int]
"""The ranks of one replica's shards, in order."""


def transfer_state(comm: ViewCommunicator, view: View, state: JobState) -> None:
    """`comm` holds all of the view's members."""
    for donor, newcomer in _pairs(view):
        if comm.rank in donor:
            _send_state(comm, newcomer, state)
        elif comm.rank in newcomer:
            _receive_state(comm, donor, state)


def log_first_state(view: View) -> None:
    """Says whose state a job starts from, if any founder has brought some progress."""
    source = next(info for info in view.members if not info.needs_state)
    if not source.step:
        return
    older = [info for info in view.members if info.step < source.step and not info.shard]
    others = "".join(f"; member {info.id} had only step {info.step}" for info in older)
    _log.warning("the job resumes at step %d, from member %d%s", source.step, source.id, others)


def _pairs(view: View) -> Iterator[tuple[_Ranks, _Ranks]]:
    """Donors and newcomers. A newcomer passes the state on, so the donors double each round."""
    rank_of = {info.name: rank for rank, info in enumerate(view.members)}
    donors, waiting = list[_Ranks](), list[_Ranks]()
    for replica in replicas_of(view.members):
        side = waiting if replica[0].needs_state else donors
        side.append([rank_of[info.name] for info in replica])
    while waiting:
        served, waiting = waiting[: len(donors)], waiting[len(donors) :]
        yield from zip(donors, served, strict=False)
        donors = donors + served


def _send_state(comm: ViewCommunicator, newcomer: _Ranks, state: JobState) -> None:
    """Tells the newcomer the layout, hears how it splits each array, and sends what overlaps."""
    own = state.shard
    listeners = newcomer[own.number :: own.total]
    try:
        layout, arrays = state.pack()
    except UsageError as error:  # That is the end of the newcomer, and not of the job.
        for rank in listeners:
            comm.send_json({"error": str(error)}, rank)
        return
    for rank in listeners:
        comm.send_json({"layout": layout}, rank)
    dims = comm.recv_json(newcomer[own.number % len(newcomer)])
    for number, rank in enumerate(newcomer):
        reader, checksum, has_sent = Shard(number, len(newcomer)), 0, False
        for spec, array, dim in zip(layout.specs, arrays, dims, strict=True):
            part = spec.sources(reader.box(spec.shape, dim), reader, own.total).get(own.number)
            if part is not None:
                raw = bytes_of(array[part.index_in(own.box(spec.shape, spec.dim))])
                checksum, has_sent = zlib.crc32(raw.data, checksum), True
                for piece in _pieces(raw):
                    comm.send(piece, rank)
        if has_sent:
            comm.send_json(checksum, rank)


def _receive_state(comm: ViewCommunicator, donor: _Ranks, state: JobState) -> None:
    """Nothing is loaded until all has arrived."""
    own = state.shard
    header = comm.recv_json(donor[own.number % len(donor)])
    if "error" in header:
        raise MismatchError(f"the job's state cannot be sent: {header['error']}")
    layout = msgspec.convert(header["layout"], Layout)
    dims = state.split_dims(layout.specs)
    for rank in donor[own.number :: own.total]:
        comm.send_json(dims, rank)
    arrays, targets = list[Bytes](), defaultdict[int, list[Bytes]](list)
    for spec, dim in zip(layout.specs, dims, strict=True):
        wanted: Box = own.box(spec.shape, dim)
        arrays.append(spec.allocate(wanted))
        for number, part in spec.sources(wanted, own, len(donor)).items():
            targets[number].append(arrays[-1][part.index_in(wanted)])
    for number in sorted(targets):
        _receive_parts(comm, donor[number], targets[number])
    state.unpack(layout, arrays)


def _receive_parts(comm: ViewCommunicator, donor: int, targets: Sequence[Bytes]) -> None:
    checksum = 0
    for target in targets:
        dense = target if target.flags.c_contiguous else target.copy()
        raw = dense.reshape(-1)
        for piece in _pieces(raw):
            comm.recv(piece, donor)
        checksum = zlib.crc32(raw.data, checksum)
        if dense is not target:
            target[...] = dense
    if comm.recv_json(donor) != checksum:
        raise MismatchError("the job's state arrived with a wrong checksum; check this host's NIC")


def _pieces(raw: Bytes) -> Iterator[Bytes]:
    return (raw[start : start + _PIECE_BYTES] for start in range(0, raw.size, _PIECE_BYTES))
