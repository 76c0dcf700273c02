"""Makes this process's record from the engine's flight recorders."""

import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from hetccl.border.address import PeerAddress
from hetccl.border.connection_manager import ConnectionManager
from hetccl.diagnosis import counters
from hetccl.diagnosis.dump_writer import DumpWriter
from hetccl.diagnosis.group_recorder import GroupRecorder, stacks
from hetccl.diagnosis.records import CollectiveTotals, Creation, Liveness, Peer, Record
from hetccl.engine._native import Snapshot
from hetccl.islands.peer_info import PeerInfo
from hetccl.settings import Settings

_MAX_CLOSED_GROUPS = 8  # This many closed groups that failed are kept, and as many that did not.
_MAX_HISTORIES = 16  # A record has the finished calls of this many groups.


class FlightRecorder:
    """Keeps this process's open and recently closed groups, and makes its record and counters.

    The job is the process's largest group. A record names every process by its rank in the job.
    """

    def __init__(self, connections: ConnectionManager, settings: Settings) -> None:
        self._connections = connections
        self._vendor = f"{settings.vendor} (emulated)" if settings.emulate else settings.vendor
        self._open: dict[str, GroupRecorder] = {}
        self._closed: deque[GroupRecorder] = deque(maxlen=_MAX_CLOSED_GROUPS)
        self._closed_after_failure: deque[GroupRecorder] = deque(maxlen=_MAX_CLOSED_GROUPS)
        self._closed_totals: list[CollectiveTotals] = []
        self._lock = threading.Lock()
        self._job = ""
        self.me = Peer(connections.address.process_id, rank=0, host=connections.address.host)
        self._directory: dict[int, tuple[Peer, PeerAddress]] = {}
        """The job's processes, by process id."""
        self.creation: Creation | None = None
        self.dump_writer: DumpWriter | None = None
        self._dump_writers: dict[str, DumpWriter] = {}
        self.start_outputs(settings)

    def start_outputs(self, settings: Settings) -> None:
        """Write the record to a folder and serve metrics, if asked. Earlier outputs go on."""
        if settings.metrics:
            from hetccl.diagnosis import metrics

            host, port = settings.metrics
            metrics.serve(lambda: (self.me.rank, self.counters()), host, port)
        folder = settings.records
        if folder:
            if folder not in self._dump_writers:
                self._dump_writers[folder] = DumpWriter(self.record, folder)
            self.dump_writer = self._dump_writers[folder]
            if self._job:
                self.dump_writer.save()

    def add(self, group: GroupRecorder) -> None:
        """Record a new group. If it is larger than every other open group, it becomes the job."""
        with self._lock:
            size = len(group.peer_infos)
            is_job = all(size > len(other.peer_infos) for other in self._open.values())
            if is_job:
                self._job = group.name
                self.me = self.me._replace(rank=group.rank)
                directory = {}
                for rank, info in enumerate(group.peer_infos):
                    peer = Peer(info.address.process_id, rank, info.host)
                    directory[peer.process_id] = peer, info.address
                self._directory = directory
            self._open[group.name] = group
        if is_job and self.dump_writer:
            self.dump_writer.save()

    def note_creation(self, creation: Creation, rank: int) -> None:
        """Record that this process waits to create a group, in which it will have `rank`."""
        is_first = self.creation is None
        self.creation = creation
        if not self._job:
            self.me = self.me._replace(rank=rank)
        if is_first and self.dump_writer:
            self.dump_writer.save(seconds=0)

    def retire(self, group: GroupRecorder) -> None:
        """Record that a group has closed. Its counters stay in the process's totals."""
        snapshot = group.native.snapshot()
        with self._lock:
            group.closed = True
            if self._open.pop(group.name, None):
                self._closed_totals = counters.add_up([snapshot], self._closed_totals)
                if snapshot.failed_at is None:
                    self._closed.append(group)
                else:
                    self._closed_after_failure.append(group)

    def group_recorders(self) -> list[GroupRecorder]:
        with self._lock:
            return [*self._closed, *self._closed_after_failure, *self._open.values()]

    def peer_of(self, info: PeerInfo, rank: int) -> Peer:
        """Name a process by its rank in the job, or by `rank` if it is not in the job."""
        if known := self.find(info.address.process_id):
            peer, _ = known
            return peer
        return Peer(info.address.process_id, rank, info.host)

    def job_ranks(self, peer_infos: Sequence[PeerInfo]) -> list[int]:
        """Return these processes' ranks in the job, or nothing unless all are in an open one."""
        found = [self.find(info.address.process_id) for info in peer_infos]
        ranks = [known[0].rank for known in found if known]
        return ranks if self._job in self._open and len(ranks) == len(found) else []

    def find(self, process_id: int) -> tuple[Peer, PeerAddress] | None:
        return self._directory.get(process_id)

    def totals(self) -> list[CollectiveTotals]:
        """Return the counters by collective, summed over all groups that the process has had."""
        with self._lock:
            snapshots = (group.native.snapshot() for group in self._open.values())
            return counters.add_up(snapshots, self._closed_totals)

    def counters(self, group: GroupRecorder | None = None) -> dict[str, Any]:
        """Return the counters of one group, or by default of the whole process."""
        if group:
            totals = counters.add_up([group.native.snapshot()])
            ranks = {info.address.process_id: rank for rank, info in enumerate(group.peer_infos)}
        else:
            totals = self.totals()
            ranks = {process_id: peer.rank for process_id, (peer, _) in self._directory.items()}
        rails = (rail for rail in self._connections.reports() if rail.process_id in ranks)
        return counters.as_dict(totals, ((ranks[rail.process_id], rail) for rail in rails))

    def record(self, life: Liveness = Liveness.ANSWERED) -> Record:
        snapshots = [(group, group.native.snapshot()) for group in self.group_recorders()]
        snapshots.sort(key=_failed_then_latest_first)
        return Record(
            peer=self.me,
            taken=time.monotonic(),
            groups=[
                group.record(snapshot, with_history=index < _MAX_HISTORIES, peer_of=self.peer_of)
                for index, (group, snapshot) in enumerate(snapshots)
            ],
            life=life,
            rails=self._connections.reports(),
            stacks=stacks(),
            totals=self.totals(),
            creation=self.creation,
            job=self._job,
            vendor=self._vendor,
            pid=os.getpid(),
            date=time.time(),
        )


def _failed_then_latest_first(pair: tuple[GroupRecorder, Snapshot]) -> tuple[bool, float]:
    _, snapshot = pair
    return snapshot.failed_at is None, -snapshot.latest
