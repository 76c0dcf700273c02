"""Creates a fixed group: its ranks meet in a store, link up, and start the vendor's library."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from hetccl.bootstrap import device_ipc
from hetccl.bootstrap.connect import (
    await_peer,
    connect_vendor_comms,
    measured_delay,
    missing_vendor_comms,
    new_unique_id,
    offering_memory,
    open_group,
)
from hetccl.bootstrap.island_ipc import IslandIpc
from hetccl.bootstrap.rendezvous import Rendezvous, Store
from hetccl.bootstrap.start_failures import StartFailures
from hetccl.border.tcp import nics
from hetccl.core import arguments
from hetccl.core.group import Group, GroupOptions, checked_timeout
from hetccl.core.process import ProcessContext, this_process
from hetccl.device.selection import DeviceRequest, refuse_shared_devices
from hetccl.diagnosis.records import Creation, Peer
from hetccl.engine.errors import DeadlineError, HetcclError, UsageError
from hetccl.engine.exhaustion import explaining_system_errors
from hetccl.engine.failures import RankNames
from hetccl.islands import peer_info
from hetccl.islands.peer_info import PeerInfo

_OnLateRanks = Callable[[list[int]], None]

# Every release meets under this key, so that one can refuse another by name.
_PEER_INFO_TOPIC = "cards"
_MAX_WATCHED = 8
_STORE_LINGER_SECONDS = 0.75  # Longer than the time between two looks for a failed rank.


def create_group(
    store: Store,
    prefix: str,
    rank: int,
    size: int,
    options: GroupOptions,
    *,
    device_index: int | None = None,
    known: Sequence[PeerInfo] = (),
) -> Group:
    """Returns once every rank has joined. The store is not used afterwards.

    `known` has the members' peer infos in an earlier group, by which a death is noticed.
    """
    if not 0 <= rank < size:
        raise UsageError(f"rank {rank} is not in a group of {size}; ranks count from 0")
    options = options._replace(timeout=checked_timeout(options.timeout))
    rendezvous = Rendezvous(store, prefix, rank, size, options.timeout)
    rendezvous.names = RankNames(options.job_ranks, [info.host for info in known])
    failures = StartFailures(rendezvous)
    rendezvous.on_late_ranks = lambda late: failures.check()
    try:
        with explaining_system_errors(), contextlib.ExitStack() as offers:
            request = _device_request(rendezvous, device_index, is_first_group=not known)
            with failures.reporting(_PEER_INFO_TOPIC):
                process = this_process(request)
                own_info = process.new_peer_info()
                offers.enter_context(offering_memory(process, own_info))
            peer_infos = _exchange_peer_infos(rendezvous, failures, process, own_info, known)
            job_ranks = options.job_ranks or process.recorder.job_ranks(peer_infos)
            rendezvous.names = RankNames(job_ranks, [info.host for info in peer_infos])
            options = options._replace(job_ranks=job_ranks)
            return _connect(rendezvous, failures, process, peer_infos, options)
    except HetcclError as error:
        # Rank 0 may be serving the store, where the others are about to read the cause.
        if rank == 0 and not isinstance(error, DeadlineError):
            time.sleep(_STORE_LINGER_SECONDS)
        raise
    finally:  # A cycle would keep the store, and its port, until the next garbage collection.
        del rendezvous.on_late_ranks


def create_subgroup(
    parent: Group, store: Store, prefix: str, members: Sequence[int], options: GroupOptions
) -> Group:
    """A group of these ranks of `parent`, numbered in this order. Only its members call this."""
    known = [parent.peer_infos[member] for member in members]
    rank = members.index(parent.rank)
    options = options._replace(job_ranks=members)
    return create_group(store, prefix, rank, len(members), options, known=known)


def _device_request(
    rendezvous: Rendezvous, device_index: int | None, is_first_group: bool
) -> DeviceRequest:
    machine = nics.machine_id()
    if is_first_group:
        rendezvous.announce("machine", machine)
    return DeviceRequest(device_index, lambda: rendezvous.earlier("machine").count(machine))


def _exchange_peer_infos(
    rendezvous: Rendezvous,
    failures: StartFailures,
    process: ProcessContext,
    own_info: PeerInfo,
    known: Sequence[PeerInfo],
) -> list[PeerInfo]:
    with _recording_late_ranks(process, rendezvous.rank, known) as record:
        probe = _death_probe(rendezvous, failures, process, known)

        def on_late_ranks(late: list[int]) -> None:
            record(late)
            probe(late)

        rendezvous.on_late_ranks = on_late_ranks
        published = rendezvous.gather(_PEER_INFO_TOPIC, peer_info.publish(own_info))
        return peer_info.read_peer_infos(published, rendezvous.names)


def _connect(
    rendezvous: Rendezvous,
    failures: StartFailures,
    process: ProcessContext,
    peer_infos: Sequence[PeerInfo],
    options: GroupOptions,
) -> Group:
    rendezvous.on_late_ranks = _death_probe(rendezvous, failures, process, peer_infos)
    names = rendezvous.names
    with contextlib.ExitStack() as on_error, contextlib.ExitStack() as offers:
        with failures.reporting("ready", patiently=True):
            wait = functools.partial(await_peer, names)
            group = open_group(process, peer_infos, rendezvous.rank, options, wait, options.timeout)
            on_error.callback(group.close)
            own = {
                str(ranks): new_unique_id(group)
                for ranks in missing_vendor_comms(group)
                if ranks[0] == group.rank
            }
            own["device"] = group.device.identity if group.device else ""
            island_ipc = offers.enter_context(IslandIpc(group, process.connections))
            own["handle"] = island_ipc.offer()
            if not process.settings.fixed_shares and (delay := measured_delay(group)):
                own["delay"] = str(delay)
        # After this every rank's engine knows the group, and keeps the frames that come for it.
        ready = peer_info.read(rendezvous.gather("ready", peer_info.publish(own)), names)
        devices = [entry.get("device", "") for entry in ready]
        refuse_shared_devices(devices, [island.ranks for island in group.topology.islands], names)
        if longest_delay := max(float(entry.get("delay", 0)) for entry in ready):
            group.set_delay(longest_delay)
        try:
            device_ipc.open_stagings(group, rendezvous)
            island_ipc.connect([entry.get("handle", "") for entry in ready])
            connect_vendor_comms(group, lambda ranks: ready[ranks[0]][str(ranks)])
            group.call(None, None, async_op=False, request=(arguments.barrier,))
            island_ipc.finish()
        except BaseException as error:
            group.status.fail_with(error)
            raise
        rendezvous.clear_keys()
        on_error.pop_all()
    return group


@contextlib.contextmanager
def _recording_late_ranks(
    process: ProcessContext, rank: int, known: Sequence[PeerInfo]
) -> Iterator[_OnLateRanks]:
    """Put the late ranks in the process's flight record, and add a verdict to a timeout."""
    recorder, began = process.recorder, time.monotonic()

    def record(late: list[int]) -> None:
        peers = [
            recorder.peer_of(known[other], other) if known else Peer(0, other, "")
            for other in late[:_MAX_WATCHED]
        ]
        if peers:
            recorder.note_creation(Creation(began, time.monotonic(), peers), rank)

    recorder.creation = None
    try:
        yield record
    except DeadlineError as error:
        raise process.hang_diagnosis.creation_error(error) from None
    finally:
        if recorder.creation and not recorder.creation.timed_out:
            recorder.creation = None


def _death_probe(
    rendezvous: Rendezvous,
    failures: StartFailures,
    process: ProcessContext,
    peer_infos: Sequence[PeerInfo],
) -> _OnLateRanks:
    """A late rank is dialled, which does nothing while there is a link, and fails if it is gone."""
    dials: dict[int, Future[None]] = {}

    def probe(late: list[int]) -> None:
        failures.check()
        if not peer_infos:
            return
        for rank in late[:_MAX_WATCHED]:
            if rank in dials and dials[rank].done():
                await_peer(rendezvous.names, rank, dials.pop(rank))
            if rank not in dials:
                address = peer_infos[rank].address
                dials[rank] = process.connections.dial(address, 2 * rendezvous.timeout)

    return probe
