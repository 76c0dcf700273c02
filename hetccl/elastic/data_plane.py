"""The data plane of one view: a fixed group to run collectives on, and the votes round them."""

import concurrent.futures
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hetccl.bootstrap.connect import open_group
from hetccl.core.group import Group, GroupOptions
from hetccl.core.process import ProcessContext
from hetccl.elastic.communicator_cache import CommunicatorCache
from hetccl.elastic.protocol.records import MemberInfo, Timeouts, View
from hetccl.elastic.view_communicator import ViewCommunicator
from hetccl.engine._native import Cause, Failure
from hetccl.engine.errors import PeerLostError, UsageError
from hetccl.engine.exhaustion import explain_exhaustion
from hetccl.islands import peer_info
from hetccl.islands.peer_info import PeerInfo

_CHECK_SECONDS = 0.02


def peer_infos_of(members: Iterable[MemberInfo]) -> list[PeerInfo]:
    return peer_info.read_peer_infos([json.loads(info.peer_info) for info in members])


class DataPlane:
    """Holds the fixed groups of one view.

    The caller's thread uses it. Any thread may `interrupt` it.
    """

    comm: ViewCommunicator
    """The collectives of the replica group, once `open` has returned."""

    def __init__(
        self,
        process: ProcessContext,
        view: View,
        me: MemberInfo,
        timeouts: Timeouts,
        communicator_cache: CommunicatorCache,
    ) -> None:
        self.view, self.me = view, me
        self.replica_group = [info for info in view.members if info.shard == me.shard]
        """The members that hold the same shard: all, unless the model is sharded."""
        self._process, self._timeouts = process, timeouts
        self._communicator_cache = communicator_cache
        self._groups: list[tuple[Group, Sequence[MemberInfo]]] = []
        self._unreached: list[str] = []
        self._interrupted = False

    def open(self) -> str:
        """Link up with the view. Returns what the others must know of this rank's communicators."""
        group = self._open(self.replica_group, peer_infos_of(self.replica_group))
        self.comm = ViewCommunicator(group)
        if self.view.rules.shards > 1:  # One vote of all shards gives a step one outcome.
            peer_infos = [
                peer_info._replace(nonce=peer_info.nonce ^ 1, island=str(peer_info.nonce))
                for peer_info in peer_infos_of(self.view.members)
            ]
            self._open(self.view.members, peer_infos)
        return self._communicator_cache.offer(group, [info.name for info in self.replica_group])

    def connect(self, offers: Mapping[str, str]) -> None:
        self._communicator_cache.connect(self.comm, offers)

    def vote(self, signature: str) -> None:
        """Block until all members have voted alike. A failure here spoils no communicator."""
        group_of_all, _ = self._groups[-1]
        group_of_all.check_consistency(signature)

    def interrupt(self) -> None:
        self._interrupted = True
        for group, _ in self._groups:
            group.status.fail(Cause.aborted, "the view is changing")

    def failure(self) -> Failure | None:
        return next(filter(None, (group.status.failure() for group, _ in self._groups)), None)

    def suspects(self) -> list[str]:
        """The members to which a link broke, or could not be made."""
        suspects = list(self._unreached)
        for group, members in self._groups:
            failure = group.status.failure()
            if failure and failure.cause is Cause.died:
                suspects += [members[rank].name for rank in failure.suspects if rank != group.rank]
        return suspects

    def close(self) -> None:
        for group, _ in self._groups:
            group.close()

    def _open(self, members: Sequence[MemberInfo], peer_infos: Sequence[PeerInfo]) -> Group:
        def wait(rank: int, attempt: concurrent.futures.Future[Any]) -> Any:
            while not concurrent.futures.wait([attempt], _CHECK_SECONDS).done:
                if self._interrupted and attempt.cancel():
                    break
            error = None if attempt.cancelled() else attempt.exception()
            if error and (exhaustion := explain_exhaustion(error)):
                raise UsageError(f"this member cannot open a link: {exhaustion}")
            if attempt.cancelled() or error:
                if not self._interrupted:
                    self._unreached.append(members[rank].name)
                raise PeerLostError(f"member {members[rank].id} is out of reach")
            return attempt.result()

        # The member gives up on a late peer first. This is for a collective that is stuck.
        timeout = self._timeouts.timeout + self._timeouts.heartbeat_timeout
        options = GroupOptions(timeout, self.view.epoch, reuses_vendor_comms=True)
        rank, dial_timeout = members.index(self.me), self._timeouts.heartbeat_timeout
        group = open_group(self._process, peer_infos, rank, options, wait, dial_timeout)
        self._groups.append((group, members))
        if self._interrupted:
            self.interrupt()
        return group
