"""The ranks of torch's default group, as a job whose first view lasts for ever."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import torch.distributed as dist

from hetccl.core.group import GroupOptions, checked_timeout
from hetccl.core.process import this_process
from hetccl.core.work import Work
from hetccl.elastic.communicator_cache import CommunicatorCache
from hetccl.elastic.data_plane import DataPlane, Replica, new_member_info, new_name, offer_memory
from hetccl.elastic.protocol import fingerprints, view_change
from hetccl.elastic.protocol.records import MemberInfo, Rules, View
from hetccl.elastic.session import Call
from hetccl.elastic.sigterm import SigtermHandler
from hetccl.elastic.state import JobState
from hetccl.elastic.state_transfer import log_first_state, transfer_state
from hetccl.engine.errors import MismatchError
from hetccl.engine.exhaustion import explaining_system_errors
from hetccl.islands.peer_info import publish
from hetccl.settings import DEFAULT_TIMEOUT
from hetccl.torch_backend import ProcessGroupHetccl
from hetccl.training.exchange import all_gather_json


class FixedMembers:
    """Runs each call once, with no votes, and does not wait for the device. A member is a rank."""

    is_out_of_step = False

    def __init__(
        self, replica: Replica, state: Mapping[str, Any], timeout: float | None, drains: bool
    ) -> None:
        """`drains` says whether SIGTERM should end the job in good order."""
        self.id = dist.get_rank()
        self.is_draining = False
        job_state = JobState(state, replica.shard)
        fingerprint = fingerprints.join([*job_state.facts(), *replica.facts])
        timeout = checked_timeout(_default_timeout() if timeout is None else timeout)
        with explaining_system_errors():
            process = this_process()
        peer_info = process.new_peer_info()
        own = new_member_info(new_name(self.id), peer_info, replica)
        own = own._replace(peer_info=json.dumps(publish(peer_info)))
        with offer_memory(process, peer_info):
            self.view = _gather_view(own, fingerprint)
            options = GroupOptions(timeout, job_ranks=range(len(self.view.members)))
            me, cache = self.view.members[self.id], CommunicatorCache(process.device)
            self._plane = DataPlane(process, self.view, me, replica, options, timeout, cache)
            try:
                self._connect(job_state)
            except BaseException:
                self._plane.interrupt()
                self._plane.close()
                raise
        self._sigterm = SigtermHandler(self.drain, lambda: True) if drains else None

    def _connect(self, state: JobState) -> None:
        offers = all_gather_json(self._plane.open(), None)
        names = [info.name for info in self.view.members]
        self._plane.connect(dict(zip(names, offers, strict=True)))
        transfer_state(self._plane.control, self.view, state)
        self._plane.vote("replicate()")
        if self.id == 0:
            log_first_state(self.view)

    def rejoin(self) -> None:
        raise AssertionError("no rank of a fixed group is ever left out")

    def begin_early_work(self) -> DataPlane:
        return self._plane

    def run(self, call: Call) -> tuple[Any, View]:
        return call.body(self._plane), self.view

    def finish(self, works: Iterable[Work]) -> None:
        for work in works:
            work.wait()

    def flush(self) -> None:
        for comm in self._plane.replica_groups.values():
            comm.group.flush()
            comm.group.status.check()

    def drain(self) -> None:
        self.is_draining = True

    def leave(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            for comm in (self._plane.control, *self._plane.replica_groups.values()):
                comm.group.abort(f"it raised {type(error).__name__}")
        self._plane.close()

    def close(self) -> None:
        if self._sigterm:
            self._sigterm.close()


def _default_timeout() -> float:
    world = dist.group.WORLD
    is_ours = isinstance(world, ProcessGroupHetccl)
    return world.core_group.status.timeout if is_ours else DEFAULT_TIMEOUT  # type: ignore[union-attr]


def _gather_view(own: MemberInfo, fingerprint: str) -> View:
    """Every rank gets the same view, or the same error."""
    members = []
    rows = all_gather_json([own, fingerprint], None)
    for rank, (info, theirs) in enumerate(rows):
        if theirs != rows[0][1]:
            difference = fingerprints.difference(rows[0][1], theirs)
            raise MismatchError(
                f"rank {rank} differs from rank 0, which has {difference}; build the same model "
                "and optimizer on every rank"
            )
        members.append(msgspec.convert(info, MemberInfo))
    return view_change.founded(members[0].name, "", Rules(len(rows), len(rows)), members)
