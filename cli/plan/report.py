"""What `hetccl plan` prints."""

import math
from collections.abc import Iterator, Mapping, Sequence

from rich.table import Table

from hetccl.cli import display
from hetccl.topology.collective import Kind
from hetccl.topology.group_topology import GroupTopology, Island, Uplink
from hetccl.topology.planner.strategy import total_bytes
from hetccl.topology.predict.prediction import Prediction
from hetccl.topology.predict.simulation import RECEIVE, SEND, Span

VERSION = 1
_COLUMNS = 48
_SHADES = " .:=#"
_LEFT_ALIGNED = ("case", "link", "where", "stage", "timeline")


def document(cases: Mapping[str, Prediction]) -> dict[str, object]:
    entries = [
        {
            "case": title,
            "collective": case.call.kind,
            "bytes": total_bytes(case.topology, case.call),
            "ranks": case.topology.size,
            "islands": len(case.topology.islands),
            "algorithm": _algorithm(case),
            "folded": case.folded,
            "seconds": case.seconds,
            "flat_ring_seconds": case.flat_ring,
            "lower_bound_seconds": case.lower_bound,
            "bottleneck": _bottleneck(case),
            "links": [
                {
                    "link": _name(case.topology, load.where),
                    "count": load.alike,
                    "gbps": load.rate * 8e-9 if load.rate < math.inf else None,
                    "sent": round(load.sent),
                    "received": round(load.received),
                }
                for load in case.loads
            ],
            "stages": [
                {
                    "where": _name(case.topology, stage.where),
                    "stage": stage.name,
                    "steps": len(stage.spans),
                    "seconds": stage.seconds,
                }
                for stage in case.stages
            ],
        }
        for title, case in cases.items()
    ]
    return {"version": VERSION, "simulated": True, "cases": entries}


def show(cases: Mapping[str, Prediction], explained: str) -> None:
    """Prints the case titled `explained` in detail, and then the times of all cases."""
    case = cases[explained]
    console = display.console(min_width=120)
    topology = case.topology
    nbytes = _bytes(total_bytes(topology, case.call))
    how = "one border rank for each island" if case.folded else "every rank"
    basis = f"From the schedules of {how}"
    if case.scale > 1:
        basis += (
            f", for the first {_bytes(total_bytes(topology, case.call) / case.scale)}, and scaled"
        )
    if any(island.domains > 1 for island in topology.islands):
        basis += ". Rails also carry the vendors' own traffic"
    ranks = f"{topology.size:,} ranks"
    lines = [
        f"SIMULATED, not measured: {case.call.kind} of {nbytes} on {ranks}, {explained}",
        basis,
        "",
        f"Algorithm: {_algorithm(case)}",
        f"Bottleneck: {_bottleneck(case)}",
    ]
    console.print("\n".join(lines), soft_wrap=True)
    for table in (_links(case), _timeline(case), _times(cases)):
        console.print()
        console.print(table)


def _algorithm(case: Prediction) -> str:
    strategy = case.strategy
    islands = case.topology.islands
    if strategy is None:
        return "the vendor's own call" if len(islands) == 1 else "from each rank to every other"
    routes = strategy.routes
    words = ["each island deals with every other"]
    if routes.height > 1:
        grouping = ", by their uplinks" if routes.by_domain else ""
        words = [f"{routes.height} levels of islands{grouping}"]
    if strategy.single_rank:
        return f"{words[0]}; one rank an island carries everything"
    if strategy.whole_blocks:
        words.append("one vendor call for each island's blocks")
    if case.call.kind is Kind.ALL_REDUCE:
        total = sum(routes.owners.values())
        owned = ", ".join(f"{routes.owners.get(island, 0) / total:.0%}" for island in islands)
        words.append(f"they finish {owned}")
    if case.call.compress:
        words.append(f"compressed to {case.call.compress} at the border")
    chunk = min(strategy.chunk_bytes, total_bytes(case.topology, case.call))
    ramp = ", smaller at the ends" if strategy.ramped else ""
    words.append(f"chunks of up to {_bytes(chunk)}{ramp}")
    return "; ".join(words)


def _bottleneck(case: Prediction) -> str:
    if case.bottleneck is None:
        return "none"
    where, direction, seconds = case.bottleneck
    links = "its NICs" if isinstance(where, Island) else "the link"
    activities = {SEND: f"{links}, sending", RECEIVE: f"{links}, receiving"}
    what = activities.get(direction, "its inner stages")
    text = f"{_name(case.topology, where)}: {what}, for {seconds / case.seconds:.0%} of the time"
    return text if 2 * seconds > case.seconds else f"latency. The busiest is {text}"


def _links(case: Prediction) -> Table:
    def rows() -> Iterator[Sequence[str]]:
        for where, count, rate, sent, received in case.loads:
            ranks = f"{len(where.ranks):,}" if isinstance(where, Island) else ""
            known = f"{count:,} x {float(f'{rate * 8e-9:.4g}'):,g} Gb/s"
            speed = {0: f"{count:,} down", math.inf: "speed not given"}.get(rate, known)
            totals = (_bytes(count * sent), _bytes(sent), _bytes(received))
            yield _name(case.topology, where), ranks, speed, *totals

    return _table(("link", "ranks", "rails", "sent", "each sends", "each receives"), rows())


def _timeline(case: Prediction) -> Table:
    rows = (
        (
            _name(case.topology, stage.where),
            stage.name,
            f"{len(stage.spans):,}",
            _milliseconds(stage.seconds),
            f"|{_picture(stage.spans, case.seconds)}|",
        )
        for stage in case.stages
    )
    return _table(("where", "stage", "steps", "busy", "timeline"), rows)


def _picture(spans: Sequence[Span], seconds: float) -> str:
    """Draws spans as text. Time runs to the right, and a darker mark is a busier period."""
    busy = [0.0] * _COLUMNS
    for span in spans:
        start = span.start / seconds * _COLUMNS
        stop = span.stop / seconds * _COLUMNS
        for column in range(int(start), min(_COLUMNS, math.ceil(stop))):
            busy[column] += min(stop, column + 1) - max(start, column)
    return "".join(_SHADES[math.ceil(min(1, part) * (len(_SHADES) - 1))] for part in busy)


def _times(cases: Mapping[str, Prediction]) -> Table:
    rows = (
        (
            title,
            f"{c.topology.size:,}",
            *map(_milliseconds, (c.seconds, c.flat_ring, c.lower_bound)),
        )
        for title, c in cases.items()
    )
    return _table(("case", "ranks", "simulated", "ideal flat ring", "lower bound"), rows)


def _table(headings: Sequence[str], rows: Iterator[Sequence[str]]) -> Table:
    table = display.table()
    for heading in headings:
        table.add_column(heading, justify="left" if heading in _LEFT_ALIGNED else "right")
    for row in rows:
        table.add_row(*row)
    return table


def _name(topology: GroupTopology, where: Island | Uplink) -> str:
    if isinstance(where, Uplink):
        return f"uplink of {where.domain}"
    return f"island {topology.islands.index(where)}, {where.vendor}"


def _milliseconds(seconds: float | None) -> str:
    return "none" if seconds is None else f"{seconds * 1e3:,.3f} ms"


def _bytes(nbytes: float) -> str:
    power = min(4, max(0, round(nbytes).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
