"""What `hetccl plan` prints."""

import math
from collections.abc import Iterator, Mapping, Sequence

from rich.table import Table

from hetccl.cli import display
from hetccl.cli.display import byte_size
from hetccl.cli.plan import explanation
from hetccl.topology.group_topology import Island
from hetccl.topology.planner.strategy import total_bytes
from hetccl.topology.predict.prediction import Prediction
from hetccl.topology.predict.simulation import Span

VERSION = 1
_COLUMNS = 48
_SHADES = " .:=#"
_YARDSTICKS = (
    "The ideal flat ring is what one vendor's library could do if it joined all the devices.\n"
    "The lower bound is the time that the slowest link needs for the bytes that must cross it."
)
_LEFT_ALIGNED = ("case", "link", "where", "stage", "timeline")


def document(cases: Mapping[str, Prediction]) -> dict[str, object]:
    entries = [
        {
            "case": title,
            "collective": case.call.kind,
            "bytes": total_bytes(case.topology, case.call),
            "ranks": case.topology.size,
            "islands": len(case.topology.islands),
            "algorithm": explanation.algorithm(case),
            "folded": case.folded,
            "seconds": case.seconds,
            "flat_ring_seconds": case.flat_ring,
            "lower_bound_seconds": case.lower_bound,
            "bottleneck": explanation.bottleneck(case),
            "links": [
                {
                    "link": explanation.name(case.topology, load.where),
                    "count": load.alike,
                    "gbps": load.rate * 8e-9 if load.rate < math.inf else None,
                    "sent": round(load.sent),
                    "received": round(load.received),
                }
                for load in case.loads
            ],
            "stages": [
                {
                    "where": explanation.name(case.topology, stage.where),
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


def show(cases: Mapping[str, Prediction], explained: str, with_timeline: bool) -> None:
    """Prints the case titled `explained` in detail, and then the times of all cases."""
    case = cases[explained]
    console = display.console(min_width=120)
    nbytes = byte_size(total_bytes(case.topology, case.call))
    call = f"{case.call.kind} of {nbytes} on {case.topology.size:,} ranks"
    lines = [
        f"SIMULATED, not measured: {call}, {explained}",
        *explanation.caveats(case),
        "",
        f"Time: {_milliseconds(case.seconds)}",
        f"Bottleneck: {explanation.bottleneck(case)}",
        f"What would help: {explanation.remedy(case)}",
        f"Algorithm: {explanation.algorithm(case)}",
    ]
    console.print("\n".join(lines), soft_wrap=True)
    console.print("", _links(case))
    if with_timeline:
        console.print("", _timeline(case))
        console.print("Time runs to the right, from ' ' for idle to '#' for busy.")
    console.print("", _times(cases))
    console.print(_YARDSTICKS)


def _links(case: Prediction) -> Table:
    def rows() -> Iterator[Sequence[str]]:
        for where, count, rate, sent, received in case.loads:
            ranks = f"{len(where.ranks):,}" if isinstance(where, Island) else ""
            known = f"{count:,} x {float(f'{rate * 8e-9:.4g}'):,g} Gb/s"
            speed = {0: f"{count:,} down", math.inf: "speed not given"}.get(rate, known)
            totals = (byte_size(count * sent), byte_size(sent), byte_size(received))
            yield explanation.name(case.topology, where), ranks, speed, *totals

    return _table(("link", "ranks", "rails", "sent", "each sends", "each receives"), rows())


def _timeline(case: Prediction) -> Table:
    rows = (
        (
            explanation.name(case.topology, stage.where),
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


def _milliseconds(seconds: float | None) -> str:
    return "none" if seconds is None else f"{seconds * 1e3:,.3f} ms"
