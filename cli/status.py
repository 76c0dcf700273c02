"""`hetccl status`: a job's ranks and counters, and an elastic job's view and recent events."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from hetccl.cli import display, job_client

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from hetccl.border.address import PeerAddress
    from hetccl.border.health import RailReport
    from hetccl.diagnosis.records import CollectiveTotals, Record, Silence
    from hetccl.elastic.protocol.records import Heartbeat, View

_MAX_EVENTS = 10


def status(job: Annotated[str, typer.Argument(help=job_client.JOB_HELP)]) -> None:
    """Show a job's ranks, its counters by collective and by rail, and an elastic job's events."""
    from hetccl.diagnosis.records import Record

    console, job = display.console(), job_client.resolve(job)
    if job_client.is_elastic(job):
        answers = job_client.fetch_records(_print_view(console, job))
    else:
        answers = job_client.fetch_records(job_client.find_ranks(job))
        console.print(_ranks_table(answers))
    records = [answer for answer in answers if isinstance(answer, Record)]
    for table in (_collectives_table(records), _rails_table(records)):
        if table.row_count:
            console.print("", table)


def _print_view(console: "Console", store: str) -> "list[PeerAddress]":
    """Prints an elastic job's view, members and events. Returns the members' addresses."""
    view, heartbeats = job_client.read_elastic(store)
    if view is None and any(beat.status == "in" for beat in heartbeats.values()):
        console.print(
            "the store has been restarted, and the members have yet to restore their view"
        )
    elif view is None:
        console.print("no job has formed in this store")
    else:
        rules = view.rules
        console.print(
            f"epoch {view.epoch}: {len(view.members)} members, "
            f"of {rules.min_ranks} to {rules.max_ranks}"
        )
    console.print(_members_table(view, heartbeats))
    history = view.history if view else ()
    for change in history[-_MAX_EVENTS:]:
        event = f"epoch {change.epoch}, after {change.done} collectives: {change.describe()}"
        console.print(event, soft_wrap=True)
    return job_client.peer_addresses_in(view)


def _ranks_table(answers: "Sequence[Record | Silence]") -> "Table":
    from hetccl.diagnosis.records import Silence

    table = display.table("rank", "vendor", "host", "pid", "calls", "now")
    for answer in answers:
        rank = str(answer.peer.rank)
        host = answer.peer.host
        if isinstance(answer, Silence):
            table.add_row(rank, "", host, "", "", answer.why)
        else:
            calls = sum(totals.calls for totals in answer.totals)
            table.add_row(rank, answer.vendor, host, str(answer.pid), str(calls), _activity(answer))
    return table


def _activity(record: "Record") -> str:
    """Says what a rank was doing when its record was taken."""
    groups = [group for group in record.groups if not group.closed]
    calls = [call for group in groups if not group.fault for call in group.open]
    if calls:
        oldest = min(calls, key=lambda call: call.began)
        return f"in {oldest.signature} for {record.taken - oldest.began:.1f} s"
    creation = record.creation
    if creation and not creation.timed_out:
        return f"creating a group for {record.taken - creation.began:.1f} s"
    for group in groups:
        if group.fault:
            return f"failed: {group.fault.message}"
    return "between calls"


def _collectives_table(records: "Sequence[Record]") -> "Table":
    """Sums each collective's counters over the ranks."""
    by_name: dict[str, list[CollectiveTotals]] = defaultdict(list)
    for record in records:
        for totals in record.totals:
            by_name[totals.collective].append(totals)
    table = display.table("collective", "calls", "failures", "bytes", "mean time")
    for name, all_totals in sorted(by_name.items()):
        calls = sum(totals.calls for totals in all_totals)
        failures = sum(totals.failures for totals in all_totals)
        nbytes = sum(totals.bytes for totals in all_totals)
        seconds = sum(totals.seconds for totals in all_totals)
        mean = f"{1e3 * seconds / calls:.3f} ms" if calls else ""
        table.add_row(name, str(calls), str(failures), display.byte_size(nbytes), mean)
    return table


def _rails_table(records: "Sequence[Record]") -> "Table":
    """Sums each rail's counters over the links that share it, and shows their worst state."""
    from hetccl.border.health import RailStatus

    shared: dict[tuple[str, ...], list[RailReport]] = defaultdict(list)
    for record in records:
        for rail in record.rails:
            source = f"{record.peer.host} {rail.local_nic}"
            target = f"{rail.host} {rail.remote_nic}"
            shared[source, target, rail.transport].append(rail)
    table = display.table("from", "to", "transport", "sent", "resent", "rate", "failures", "state")
    for names, rails in sorted(shared.items()):
        worst = max(rails, key=lambda rail: [*RailStatus].index(rail.state))
        rate = max(rail.rate for rail in rails)
        table.add_row(
            *names,
            display.byte_size(sum(rail.sent for rail in rails)),
            display.byte_size(sum(rail.resent for rail in rails)),
            display.bit_rate(rate) if rate else "",
            str(sum(rail.failures for rail in rails)),
            ": ".join(filter(None, (worst.state, worst.reason))),
        )
    return table


def _members_table(view: "View | None", heartbeats: Mapping[str, "Heartbeat"]) -> "Table":
    """Lists the view's members, and the processes that are outside it or asking to join."""
    members = {info.name: info for info in view.members} if view else {}
    for name, beat in heartbeats.items():
        if name in members or beat.status in ("out", "applying") or view is None:
            members[name] = beat.info
    in_view = [beat for beat in heartbeats.values() if view and beat.view == view.key]
    max_results = max((beat.results for beat in in_view), default=0)
    table = display.table("id", "vendor", "host", "status", "lag", "heard")
    for name, info in members.items():
        peer_info = job_client.peer_info_of(info)
        heartbeat = heartbeats.get(name)
        table.add_row(
            str(info.id) if info.id >= 0 else "",
            f"{peer_info.vendor} (emulated)" if peer_info.emulated else peer_info.vendor,
            peer_info.host,
            heartbeat.status if heartbeat else "gone",
            str(max_results - heartbeat.results) if heartbeat and info.id >= 0 else "",
            f"{max(0, time.time() - heartbeat.timestamp):.1f} s ago" if heartbeat else "",
        )
    return table
