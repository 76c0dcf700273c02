"""The ranks of torch's default group, as a job whose first view lasts for ever."""

import json
from collections.abc import Iterable, Mapping, Sequence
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

    is_elastic = is_out_of_step = False

    def __init__(
        self,
        replica: Replica,
        state: Mapping[str, Any],
        timeout: float | None,
        drains: bool,
        ranks: Sequence[int] | None = None,
    ) -> None:
        """`drains` says whether SIGTERM should end the job in good order.

        With `ranks`, it holds only those. All ranks of the default group must still call this.
        """
        self.id = dist.get_rank() if dist.is_initialized() else 0
        self._ranks = sorted(ranks or range(dist.get_world_size()))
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
            self.view = self._gather_view(own, fingerprint)
            options = GroupOptions(timeout, job_ranks=self._ranks)
            me, cache = (
                self.view.members[self._ranks.index(self.id)],
                CommunicatorCache(process.device),
            )
            self.plane = DataPlane(process, self.view, me, replica, options, timeout, cache)
            try:
                self._connect(job_state)
            except BaseException:
                self.plane.interrupt()
                self.plane.close()
                raise
        self._sigterm = SigtermHandler(self.drain, lambda: True) if drains else None

    def _gather(self, value: object) -> list[Any]:
        rows = (
            all_gather_json(value, None)
            if dist.is_initialized()
            else [json.loads(json.dumps(value))]
        )
        return [rows[rank] for rank in self._ranks]

    def _gather_view(self, own: MemberInfo, fingerprint: str) -> View:
        """Every rank gets the same view, or the same error."""
        members, rows = [], self._gather([own, fingerprint])
        for rank, (info, theirs) in zip(self._ranks, rows, strict=True):
            if theirs != rows[0][1]:
                difference = fingerprints.difference(rows[0][1], theirs)
                raise MismatchError(
                    f"rank {rank} differs from rank {self._ranks[0]}, which has {difference}; "
                    "build the same model and optimizer on every rank"
                )
            members.append(msgspec.convert(info, MemberInfo))
        view = view_change.founded(members[0].name, "", Rules(len(rows), len(rows)), members)
        pairs = zip(view.members, self._ranks, strict=True)
        return view._replace(members=tuple(info._replace(id=rank) for info, rank in pairs))

    def _connect(self, state: JobState) -> None:
        offers = self._gather(self.plane.open())
        names = [info.name for info in self.view.members]
        self.plane.connect(dict(zip(names, offers, strict=True)))
        transfer_state(self.plane.control, self.view, state)
        self.plane.vote("replicate()")
        if self.id == 0:
            log_first_state(self.view)

    def rejoin(self) -> None:
        raise AssertionError("no rank of a fixed group is ever left out")

    def begin_early_work(self) -> DataPlane:
        return self.plane

    def run(self, call: Call) -> tuple[Any, View]:
        return call.body(self.plane), self.view

    def finish(self, works: Iterable[Work]) -> None:
        for work in works:
            work.wait()

    def flush(self) -> None:
        for comm in self.plane.replica_groups.values():
            comm.group.flush()
            comm.group.status.check()

    def drain(self) -> None:
        self.is_draining = True

    def interrupt(self, cause: BaseException) -> None:
        for comm in (self.plane.control, *self.plane.replica_groups.values()):
            comm.group.abort(f"it raised {type(cause).__name__}")

    def leave(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self.interrupt(error)
        self.plane.close()

    def close(self) -> None:
        if self._sigterm:
            self._sigterm.close()


def _default_timeout() -> float:
    world = dist.group.WORLD
    is_ours = isinstance(world, ProcessGroupHetccl)
    return world.core_group.status.timeout if is_ours else DEFAULT_TIMEOUT  # type: ignore[union-attr]
