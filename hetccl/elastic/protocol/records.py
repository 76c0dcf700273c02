"""What a job keeps in its store: the current view, and one heartbeat for each process.

The records are stored as JSON arrays, so the order of their fields is a stored format.
"""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

FORMAT = 4
"""The version of these records, and of the state that a newcomer is sent.

Before version 4, a `MemberInfo` ends with `needs_state`. Before version 3, records were not
compressed, and a heartbeat was stored whole. In version 1 it has no `mismatch`.
"""
MAX_RANKS = 256


class Rules(NamedTuple):
    """The job's policies. Its founders set them, and later members take them from the view."""

    min_ranks: int
    max_ranks: int
    raises: bool = False
    """Whether a lost member ends the job, as with `on_loss="raise"`."""
    straggler: float | None = None
    """The `straggler_timeout`, in seconds."""
    shards: int = 1
    """Only in records before version 4, whose replicas all had this many members."""


class Timeouts(NamedTuple):
    """The protocol's times, in seconds. All follow from the user's one timeout."""

    timeout: float

    @property
    def heartbeat_timeout(self) -> float:
        """A process whose heartbeat stands still for this long is lost."""
        return min(self.timeout / 10, 10.0)

    @property
    def heartbeat_interval(self) -> float:
        return self.heartbeat_timeout / 8

    def poll(self, ranks: int) -> float:
        """The longest pause between two reads of the store, in a job of that many members."""
        return min(0.1 * max(1, ranks / 8), self.heartbeat_interval)


class MemberInfo(NamedTuple):
    """A process, as a view lists it."""

    name: str
    """Its heartbeat's key, which no other process ever has."""
    replica: str
    """Equal for the shards of one model, which come and go together."""
    shard: int = 0
    island: str = ""
    """Equal for ranks that share a vendor's communicator. Empty on a `cpu` rank."""
    peer_info: str = ""
    """How to reach it. Each peer info is used in one view at most."""
    id: int = -1
    """Negative until the process is first admitted."""
    needs_state: bool = True
    """Whether it has yet to get the job's state."""
    shards: int = 1
    """The number of members in its replica."""
    step: int = 0
    """The step of the state with which it started, such as a checkpoint's."""
    network: str = ""
    """Equal for the processes that share a host's NICs."""


def replicas_of(members: Iterable[MemberInfo]) -> list[list[MemberInfo]]:
    """Groups members by replica, in the order of their first mention. Each is sorted by shard."""
    replicas: dict[str, list[MemberInfo]] = defaultdict(list)
    for info in members:
        replicas[info.replica].append(info)
    return [sorted(replica, key=lambda info: info.shard) for replica in replicas.values()]


class Reason(StrEnum):
    """Why a member came or went. The values are stored, and shown to users."""

    JOINED = "joined"
    LEFT = "left"
    FAILED = "failed"
    DIED = "died"
    SILENT = "fell silent"
    CUT_OFF = "was cut off"
    HUNG = "made no call"
    LATE = "was late"
    ISLAND = "sat out with its island"
    REPLICA = "went with its replica"
    STATELESS = "had nobody left to get the state from"

    @property
    def is_loss(self) -> bool:
        return self in (Reason.FAILED, Reason.DIED, Reason.SILENT, Reason.CUT_OFF, Reason.HUNG)


class Change(NamedTuple):
    """The step from one view to the next."""

    epoch: int
    done: int
    """How many collectives stand from the earlier epochs. Any later one is void."""
    events: tuple[tuple[int, Reason], ...]

    def describe(self) -> str:
        sentences = [f"member {member} {why}" for member, why in self.events]
        return ", ".join(sentences) or "the same members linked up again"


class View(NamedTuple):
    """The job's membership in one epoch. Only a compare-and-swap in the store replaces it."""

    job: str
    fingerprint: str
    """What a newcomer's state must look like."""
    rules: Rules
    members: tuple[MemberInfo, ...]
    next_id: int
    history: tuple[Change, ...]
    """The latest changes. The last one made this view."""

    @property
    def epoch(self) -> int:
        return self.history[-1].epoch

    @property
    def done(self) -> int:
        return self.history[-1].done

    @property
    def key(self) -> tuple[str, int]:
        return self.job, self.epoch

    @property
    def is_short(self) -> bool:
        return len(self.members) < self.rules.min_ranks

    def newcomers(self, done: int) -> set[int]:
        """The members that joined a running job when it had done this many collectives."""
        if not done:  # Those are its founders.
            return set()
        events = (
            event for change in self.history if change.done == done for event in change.events
        )
        joined = {member for member, why in events if why is Reason.JOINED}
        return joined & {info.id for info in self.members}

    def find(self, name: str) -> MemberInfo | None:
        return next((info for info in self.members if info.name == name), None)


class Status(StrEnum):
    """A process's standing in the job."""

    IN = "in"
    OUT = "out"
    APPLYING = "applying"
    LEFT = "left"
    FAILED = "failed"


class Heartbeat(NamedTuple):
    """What a process says of itself."""

    info: MemberInfo
    fingerprint: str
    status: Status
    view: tuple[str, int] | None = None
    """The key of the latest view that it has seen."""
    results: int = 0
    """How many collectives it has the result of, counting one that awaits its outcome."""
    ready: str | None = None
    """Set once its engine knows the view, to what it tells the others of its communicators."""
    stopped: bool = False
    """A promise to vote no more in the view. From then on `results` and `info.needs_state` are
    final."""
    calling: bool = False
    boundary: bool = False
    """Whether it is in the call of collective number `results`, and that begins a step."""
    overdue: bool = False
    """Whether it has waited too long: a member for a straggler, an applicant for its island."""
    suspects: tuple[str, ...] = ()
    """The members to which a link broke during its last task."""
    unreachable: tuple[str, ...] = ()
    """The members that it has dialled in vain."""
    surveyed: bool = False
    """Whether it has dialled every member, so `unreachable` is complete."""
    timestamp: float = 0.0
    mismatch: str = ""
    """Set if it left because the members' calls differed, to the error that all must raise."""

    @property
    def news(self) -> object:
        """The part that others wait to hear of, when it changes. No collective changes it."""
        if self.stopped or self.status is not Status.IN:
            return self._replace(timestamp=0.0)
        return self.view, self.ready
