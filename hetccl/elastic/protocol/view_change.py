"""The rules that make the next view. Pure functions; None means that it is too early to say.

Any member may propose, and the store's compare-and-swap picks one proposal for each epoch.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from hetccl.elastic.protocol.failure_detector import FailureDetector
from hetccl.elastic.protocol.records import (
    Change,
    Heartbeat,
    MemberInfo,
    Reason,
    Rules,
    Status,
    View,
    replicas_of,
)

_HISTORY = 32


def committed_count(reports: Collection[Heartbeat]) -> int:
    """How many collectives stand.

    A member returns a result only after all have voted that they hold it, and a report is a promise
    to vote no more. So what anyone has returned, every reporter holds: it stands. What some
    reporter lacks, nobody has returned or ever will: it can be run again.
    """
    return min(report.results for report in reports)


def first_view(
    job: str,
    fingerprint: str,
    rules: Rules,
    initial: int,
    old: View | None,
    detector: FailureDetector,
) -> View | None:
    """Founds a job, if none is running."""
    running = [
        name for name, heartbeat in detector.heartbeats.items() if heartbeat.status is Status.IN
    ]
    if old:
        running += [info.name for info in old.members]
    if not all(map(detector.is_gone, running)):
        return None
    founders = [
        heartbeat
        for heartbeat in _applications(old, fingerprint, detector)
        if heartbeat.info.id < 0
    ]
    members = _whole_replicas(founders, rules.max_ranks)
    if len(members) < initial:
        return None
    return founded(job, fingerprint, rules, members)


def founded(job: str, fingerprint: str, rules: Rules, members: list[MemberInfo]) -> View:
    """A job's first view. Ids follow the ranks, which begin the names, if no two are the same."""
    ranks = {info.name.partition("-")[0] for info in members}
    if len(ranks) == len(members):
        members = sorted(members, key=lambda info: info.name)
    return _with_members(View(job, fingerprint, rules, (), 0, ()), 0, 0, [], members, {})


def next_view(view: View, detector: FailureDetector, waited: float, grace: float) -> View | None:
    """The view to propose. `waited` is how long the proposer's report has been in the store."""
    reports = detector.reports(view)
    gone = _absent(view, detector, reports, waited, grace)
    if gone is None:
        return None
    cut = _cut_off(view, reports, gone)
    if cut is None:
        return None
    gone = _with_replicas(view, gone | cut)
    if any(report.overdue for report in reports.values()):
        late = _late(view, reports, gone)
        if late is None:
            return None
        gone = late
    done = committed_count(reports.values())
    kept = [reports[info.name].info for info in view.members if info.name not in gone]
    if done and not _have_state(kept):  # The job ends, but with an outcome.
        gone |= {info.name: Reason.STATELESS for info in kept}
        kept = []
    at_boundary = any(report.boundary and report.results == done for report in reports.values())
    new = admissible(view, detector, len(kept), done) if at_boundary and kept else []
    return _with_members(view, view.epoch + 1, done, kept, new, gone)


def admissible(view: View, detector: FailureDetector, staying: int, done: int) -> list[MemberInfo]:
    """The applicants that may join now.

    A view that can run gets to run something first, so that applicants cannot starve it.
    """
    if done == view.done and staying >= view.rules.min_ranks:
        return []
    heartbeats = [
        heartbeat
        for heartbeat in _applications(view, view.fingerprint, detector)
        if heartbeat.surveyed and not heartbeat.unreachable and not view.find(heartbeat.info.name)
    ]
    # An island that sat out comes back whole if it can, and so keeps its communicator.
    awaited = {
        heartbeat.info.island
        for name, heartbeat in detector.heartbeats.items()
        if heartbeat.info.island and heartbeat.status is not Status.IN and detector.is_alive(name)
        if heartbeat.info.id >= 0 and heartbeat not in heartbeats
    }
    heartbeats = [
        heartbeat
        for heartbeat in heartbeats
        if heartbeat.overdue or heartbeat.info.island not in awaited
    ]
    return _whole_replicas(heartbeats, view.rules.max_ranks - staying)


def is_disputed(reports: Mapping[str, Heartbeat]) -> bool:
    """Whether a member is missed that is alive. Then the network is at fault."""
    return any(
        name in reports
        for heartbeat in reports.values()
        for name in heartbeat.suspects + heartbeat.unreachable
    )


def _applications(
    view: View | None, fingerprint: str, detector: FailureDetector
) -> list[Heartbeat]:
    wanted = (Status.APPLYING, fingerprint, view.key if view else None)
    return [
        heartbeat
        for name, heartbeat in detector.heartbeats.items()
        if (heartbeat.status, heartbeat.fingerprint, heartbeat.view) == wanted
        and detector.is_alive(name)
    ]


def _whole_replicas(heartbeats: Sequence[Heartbeat], room: int) -> list[MemberInfo]:
    """The applicants whose replicas are complete and fit the room.

    Former members come first, and then those with the newest state.
    """
    infos = [heartbeat.info for heartbeat in heartbeats]
    infos.sort(key=lambda info: (info.id < 0, -info.step, info.replica))
    chosen: list[MemberInfo] = []
    for replica in replicas_of(infos):
        if len(replica) == replica[0].shards and len(chosen) + len(replica) <= room:
            chosen += replica
    return sorted(chosen, key=lambda info: (info.replica, info.shard))


def _absent(
    view: View,
    detector: FailureDetector,
    reports: Mapping[str, Heartbeat],
    waited: float,
    grace: float,
) -> dict[str, Reason] | None:
    """Accounts for each member that has not reported, or has gone since."""
    refused = {name for report in reports.values() for name in report.unreachable}
    present = sum(not detector.has_left(info.name) for info in view.members)
    # A minority that cannot reach the rest may itself be what is cut off: let them speak first.
    believed = 2 * len(reports) > present or waited > grace
    deadline = view.rules.straggler
    overdue = any(report.overdue for report in reports.values())
    gone = {}
    for name in (info.name for info in view.members):
        if detector.has_left(name):
            gone[name] = Reason(detector.heartbeats[name].status)
        elif detector.is_silent(name):
            gone[name] = Reason.SILENT
        elif name in reports:
            continue
        elif name in refused and believed:
            gone[name] = Reason.DIED
        elif overdue and deadline and waited > max(grace, deadline):
            gone[name] = Reason.LATE
        else:
            return None
    return gone


def _cut_off(
    view: View, reports: Mapping[str, Heartbeat], gone: Collection[str]
) -> dict[str, Reason] | None:
    """Who must go so that the rest all reach each other: the worst connected, then the newest."""
    live = {name: report for name, report in reports.items() if name not in gone}
    if not is_disputed(live):
        return {}
    if not all(report.surveyed for report in live.values()):
        return None
    pairs = {frozenset((a, b)) for a in live for b in live[a].unreachable if b in live}
    cut = {}
    while pairs:
        faults = Counter(name for pair in pairs for name in pair)
        *_, worst = max(
            (n, live[name].info.needs_state, live[name].info.id, name) for name, n in faults.items()
        )
        cut[worst] = Reason.CUT_OFF
        pairs = {pair for pair in pairs if worst not in pair}
    return cut


def _late(
    view: View, reports: Mapping[str, Heartbeat], gone: dict[str, Reason]
) -> dict[str, Reason] | None:
    """`gone`, and the stragglers, with their islands if enough members remain."""
    why = Reason.LATE if view.rules.straggler else Reason.HUNG
    late = {name: why for name, report in reports.items() if not report.calling} | gone
    stragglers = [info for info in view.members if late.get(info.name) is Reason.LATE]
    if not stragglers:
        return _with_replicas(view, late)
    islands = {info.island for info in stragglers if info.island}
    mates = {info.name: Reason.ISLAND for info in view.members if info.island in islands}
    for choice in (_with_replicas(view, mates | late), _with_replicas(view, late)):
        kept = [report.info for name, report in reports.items() if name not in choice]
        if len(kept) >= view.rules.min_ranks and _have_state(kept):
            return choice
    return None


def _have_state(members: Collection[MemberInfo]) -> bool:
    """Whether some replica has all of the job's state."""
    return any(not any(info.needs_state for info in each) for each in replicas_of(members))


def _with_replicas(view: View, gone: dict[str, Reason]) -> dict[str, Reason]:
    broken = {info.replica for info in view.members if info.name in gone}
    return {info.name: Reason.REPLICA for info in view.members if info.replica in broken} | gone


def _with_members(
    view: View,
    epoch: int,
    done: int,
    kept: list[MemberInfo],
    new: list[MemberInfo],
    gone: Mapping[str, Reason],
) -> View:
    """The next view. A member that comes back keeps its id, and so its place in its island."""
    events = [(info.id, gone[info.name]) for info in view.members if info.name in gone]
    members, next_id = list(kept), view.next_id
    for info in new:
        if info.id < 0:
            info = info._replace(id=next_id)
            next_id += 1
        members.append(info._replace(needs_state=True))
        events.append((info.id, Reason.JOINED))
    members.sort(key=lambda info: info.id)
    lacking = {info.replica for info in members if info.needs_state}
    if members and not done and not _have_state(members):  # Nothing has run yet.
        lacking.remove(max(members, key=lambda info: info.step).replica)
    members = [info._replace(needs_state=info.replica in lacking) for info in members]
    history = (*view.history, Change(epoch, done, tuple(events)))[-_HISTORY:]
    return view._replace(members=tuple(members), next_id=next_id, history=history)
