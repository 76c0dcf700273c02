"""Makes the record of one group, and takes the process's stacks."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType

from hetccl.diagnosis.records import CallRecord, Fault, GroupRecord, Peer, Stack
from hetccl.engine import _native
from hetccl.engine.failures import RankNames, explain
from hetccl.islands.peer_info import PeerInfo

_MAX_THREADS = 8
_MAX_FRAMES = 32
_MAX_PEERS = 64


class GroupRecorder:
    """Turns the engine's snapshots of one group into `GroupRecord`s, even after it has closed."""

    def __init__(
        self,
        native: _native.Group,
        peer_infos: Sequence[PeerInfo],
        epoch: int,
        rank: int,
        island: int,
        names: RankNames,
    ) -> None:
        self.names = names
        self.native = native
        self.peer_infos = peer_infos
        self.rank = rank
        self.name = f"{peer_infos[0].nonce:016x}.{epoch}"
        self.opened = time.monotonic()
        self.closed = False
        self._island = island
        self._stacks: Sequence[Stack] | None = None

    def record(
        self,
        snapshot: _native.Snapshot,
        with_history: bool,
        peer_of: Callable[[PeerInfo, int], Peer],
    ) -> GroupRecord:
        calls = [CallRecord(*call) for call in snapshot.open]
        fault = self._fault(snapshot)
        if fault and self._stacks is None:
            self._stacks = () if self.closed else stacks()
        named = list(fault.suspects) if fault else []
        for call in calls:
            named += call.endpoints or call.awaited
        size = len(self.peer_infos)
        others = [rank for rank in dict.fromkeys(named) if rank != self.rank and rank < size]
        return GroupRecord(
            name=self.name,
            rank=self.rank,
            size=size,
            called=snapshot.called,
            finished=[CallRecord(*call) for call in snapshot.finished] if with_history else (),
            open=calls,
            peers=[(rank, peer_of(self.peer_infos[rank], rank)) for rank in others[:_MAX_PEERS]],
            island=self._island,
            opened=self.opened,
            closed=self.closed,
            fault=fault,
            stacks=self._stacks or (),
        )

    def _fault(self, snapshot: _native.Snapshot) -> Fault | None:
        if snapshot.failed_at is None:
            return None
        failure = self.native.failure()
        if failure is None:
            return None
        return Fault(
            at=snapshot.failed_at,
            cause=failure.cause.name,
            suspects=failure.suspects,
            detail=failure.detail.decode(errors="replace"),
            message=str(explain(failure, self.names)),
        )


def stacks() -> list[Stack]:
    """Return the stacks of the program's own threads, the main one first.

    No source line or variable is read.
    """
    frames = sys._current_frames()
    if not threading.main_thread().is_alive():  # The interpreter is exiting.
        error = getattr(sys, "last_value", None)
        lines = _format_frames(traceback.walk_tb(error.__traceback__)) if error else []
        return [Stack(f"raised {type(error).__name__}", lines)] if lines else []
    found = []
    for thread in threading.enumerate():
        if thread.ident in frames and not thread.name.startswith("hetccl-"):
            innermost_first = list(traceback.walk_stack(frames[thread.ident]))
            found.append(Stack(thread.name, _format_frames(reversed(innermost_first))))
    return found[:_MAX_THREADS]


def _format_frames(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    lines = [
        f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in frames
    ]
    return lines[-_MAX_FRAMES:]
