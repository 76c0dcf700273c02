"""The data plane of one view: the fixed groups that its collectives and its votes run on."""

import concurrent.futures
import contextlib
import json
import secrets
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hetccl.bootstrap import launchers
from hetccl.bootstrap.connect import offering_memory, open_group
from hetccl.core.group import Group, GroupOptions
from hetccl.core.process import ProcessContext
from hetccl.elastic.communicator_cache import CommunicatorCache
from hetccl.elastic.protocol.records import MemberInfo, View, replicas_of
from hetccl.elastic.shards import Owners, Shard, all_owners
from hetccl.elastic.view_communicator import ViewCommunicator
from hetccl.engine import pool
from hetccl.engine._native import Cause, Failure
from hetccl.engine.errors import PeerLostError, UsageError
from hetccl.engine.exhaustion import explain_exhaustion
from hetccl.islands import peer_info
from hetccl.islands.peer_info import PeerInfo

_CHECK_SECONDS = 0.02
_, _CONTROL_SLOT_BYTES = pool.SHM_SLOTS[-1]


class Replica(NamedTuple):
    """The copy of a model that a member holds, or holds a shard of."""

    name: str
    shard: Shard
    lengths: frozenset[int]
    """The sizes of the dimensions along which its parameters are, or could be, sharded."""
    step: int
    facts: Sequence[str]
    """What must be the same in every replica, besides the shapes of the state."""
    on_host: bool = False
    """Whether even its replica groups leave the device alone."""


def new_name(rank: int | None = None) -> str:
    """A name for this process. Founders get their ids in the order of their names."""
    return f"{launchers.own_rank() if rank is None else rank:06}-{secrets.token_hex(8)}"


def new_member_info(name: str, own: PeerInfo, replica: Replica | None) -> MemberInfo:
    """This process as a view will list it, but for its id and its peer info."""
    island = "" if own.vendor == "cpu" else f"{own.vendor} {own.island}"
    network = f"{zlib.crc32(_host_key(own).encode()):x}"
    info = MemberInfo(name, name, island=island, network=network)
    if replica is None:
        return info
    number, total = replica.shard
    if replica.on_host:
        info = info._replace(island="")
    return info._replace(replica=replica.name, shard=number, shards=total, step=replica.step)


def peer_infos_of(members: Iterable[MemberInfo]) -> list[PeerInfo]:
    return peer_info.read_peer_infos([json.loads(info.peer_info) for info in members])


def offer_memory(process: ProcessContext, own: PeerInfo) -> contextlib.ExitStack:
    """Offers shared memory for the groups of the view in which this peer info will be used."""
    offers = contextlib.ExitStack()
    for info in (own, _on_host(own)):
        offers.enter_context(offering_memory(process, info))
    return offers


class DataPlane:
    """Holds the fixed groups of one view.

    A *replica group* has one member of each replica, and moves the data that those hold in common.
    The *control group* has all members, and carries the votes and the state. Members that train no
    model need only one group for both. In the others the control group leaves the device alone, so
    that a vote does not queue behind gradients.

    The caller's thread uses it. Any thread may `interrupt` it.
    """

    control: ViewCommunicator
    """Set once `open` has returned."""

    def __init__(
        self,
        process: ProcessContext,
        view: View,
        me: MemberInfo,
        replica: Replica | None,
        options: GroupOptions,
        dial_timeout: float,
        communicator_cache: CommunicatorCache,
    ) -> None:
        self.view, self.me = view, me
        self.replicas = replicas_of(view.members)
        self.shard_counts = [len(members) for members in self.replicas]
        self.replica_groups: dict[Owners, ViewCommunicator] = {}
        """Those that this member is in, in an order on which all members agree."""
        self._process, self._replica = process, replica
        self._options, self._dial_timeout = options, dial_timeout
        self._communicator_cache = communicator_cache
        self._groups: list[tuple[Group, Sequence[MemberInfo]]] = []
        self._unreached: list[str] = []
        self._interrupted = False

    @property
    def comm(self) -> ViewCommunicator:
        """The replica group of the members that hold the same shard."""
        if not self.has_equal_replicas:
            raise UsageError("these collectives need replicas that have equally many shards")
        return next(iter(self.replica_groups.values()))

    @property
    def has_equal_replicas(self) -> bool:
        return len(set(self.shard_counts)) == 1

    @property
    def same_shard(self) -> list[MemberInfo]:
        """The members of `comm`, by rank."""
        return [members[self.me.shard] for members in self.replicas]

    def open(self) -> str:
        """Link up with the view. Returns what the others must know of this rank's communicators."""
        everyone = self.view.members
        peer_infos = dict(zip(everyone, peer_infos_of(everyone), strict=True))
        lengths = self._replica.lengths if self._replica else ()
        on_host = bool(self._replica and self._replica.on_host)
        for number, owners in enumerate(all_owners(lengths, self.shard_counts)):
            members = [each[shard] for each, shard in zip(self.replicas, owners, strict=True)]
            if self.me in members:
                infos = [peer_infos[info] for info in members]
                if on_host:
                    infos = [_on_host(info) for info in infos]
                if on_host or not self.has_equal_replicas:
                    infos = [_for_another_group(info, number) for info in infos]
                self.replica_groups[owners] = self._open(members, infos, on_host)
        named = [(group, [info.name for info in members]) for group, members in self._groups]
        if self._replica:
            infos = [_on_host(info) for info in peer_infos.values()]
            self.control = self._open(everyone, infos, on_host=True)
        else:
            self.control = self.comm
        return self._communicator_cache.offer(named)

    def connect(self, offers: Mapping[str, str]) -> None:
        self._communicator_cache.connect(list(self.replica_groups.values()), offers)

    def vote(self, signature: str) -> None:
        """Block until all members have voted alike. A failure here spoils no communicator."""
        self.control.group.check_consistency(signature)

    def interrupt(self) -> None:
        self._interrupted = True
        for group, _ in self._groups:
            group.status.fail(Cause.aborted, "the view is changing")

    def failure(self) -> Failure | None:
        return next(filter(None, (group.status.failure() for group, _ in self._groups)), None)

    def has_own_vendor_failure(self) -> bool:
        failures = ((group, group.status.failure()) for group, _ in self._groups)
        return any(
            failure and failure.cause is Cause.vendor and failure.reporter == group.rank
            for group, failure in failures
        )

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

    def _open(
        self, members: Sequence[MemberInfo], peer_infos: Sequence[PeerInfo], on_host: bool
    ) -> ViewCommunicator:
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

        options = self._options._replace(on_host=on_host)
        if options.job_ranks:
            options = options._replace(job_ranks=[info.id for info in members])
        rank = members.index(self.me)
        group = open_group(self._process, peer_infos, rank, options, wait, self._dial_timeout)
        self._groups.append((group, members))
        if self._interrupted:
            self.interrupt()
        return ViewCommunicator(group)


def _host_key(info: PeerInfo) -> str:
    return json.dumps([info.host, info.address.network])


def _on_host(info: PeerInfo) -> PeerInfo:
    """The member in the control group: a `cpu` rank, in one island with the rest of its host."""
    return info._replace(
        nonce=info.nonce ^ 1,
        vendor="cpu",
        emulated=False,
        island=_host_key(info),
        slot_bytes=_CONTROL_SLOT_BYTES,
        costs=(),
    )


def _for_another_group(info: PeerInfo, number: int) -> PeerInfo:
    """The member in one of its several replica groups, for which it has offered no memory."""
    island = str(info.nonce) if info.vendor == "cpu" else info.island
    return info._replace(nonce=info.nonce ^ 2 * (number + 1), island=island)
