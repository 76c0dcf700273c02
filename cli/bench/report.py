"""Prints the results of `hetccl bench`: in the layout of nccl-tests, or as JSON."""

import json
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import version
from statistics import fmean
from typing import Any, NamedTuple

from hetccl.cli import display
from hetccl.cli.bench.sweep import COLLECTIVES, Case, Sweep
from hetccl.engine.failures import name_ranks

JSON_FORMAT = 1

LinkReport = dict[str, Any]
"""One end of a link: its `rank`, its `peer`, and the fields of its `LinkDescription`."""


class RankInfo(NamedTuple):
    rank: int
    host: str
    vendor: str
    emulated: bool
    island: int
    border: bool

    @property
    def vendor_label(self) -> str:
        return f"{self.vendor} (emulated)" if self.emulated else self.vendor


class Measurement(NamedTuple):
    microseconds: float
    wrong: int | None
    """The number of wrong elements, or None if the result was not checked."""


class Row(NamedTuple):
    case: Case
    nbytes: int
    elements: int
    out_of_place: Measurement
    in_place: Measurement
    baseline: Measurement | None = None
    ratio: float | None = None
    """The baseline's time divided by hetccl's, for the same form of the call."""


class Report:
    """Prints the table row by row, or collects the rows into one JSON document.

    Every rank keeps one, to count the wrong elements. All but rank 0's are `silent`.
    """

    def __init__(
        self,
        sweep: Sweep,
        ranks: list[RankInfo],
        baseline_title: str | None,
        as_json: bool,
        silent: bool,
    ) -> None:
        self._sweep = sweep
        self._ranks = ranks
        self._as_json = as_json
        self._silent = silent
        self._results: list[dict[str, Any]] = []
        self._bandwidths: list[float] = []
        self.wrong = 0
        self._print_header(baseline_title)

    def section(self, collective: str, rows: Iterable[Row]) -> None:
        baseline = self._sweep.baseline
        form_headings = f"{'time':>9} {'algbw':>7} {'busbw':>7} {'#wrong':>6}"
        form_units = f"{'(us)':>9} {'(GB/s)':>7} {'(GB/s)':>7} {'':6}"
        headings = f"#{'size':>11} {'count':>13} {'type':>9} {'redop':>7} {'root':>7}"
        headings += f" {form_headings} {form_headings}"
        units = f"#{'(B)':>11} {'(elements)':>13} {'':25} {form_units} {form_units}"
        if baseline:
            headings += f" {'time':>9} {'ratio':>7}"
            units += f" {'(us)':>9}"
        self._print(
            "#",
            f"# Collective: {collective}",
            f"#{'':52}{'out-of-place':^33}{'in-place':^33}{baseline or '':^18}",
            headings,
            units,
        )
        for row in rows:
            self._add_row(row)

    def finish(self, links: list[LinkReport]) -> None:
        self._print_fastest()
        self._print_links(links)
        average = fmean(self._bandwidths or [0])
        self._print(
            f"# Out of bounds values : {self.wrong} {'FAILED' if self.wrong else 'OK'}",
            f"# Avg bus bandwidth    : {average:g}",
            "#",
        )
        if (self._as_json or self._sweep.output_file) and not self._silent:
            document = {
                "format": JSON_FORMAT,
                "hetccl": version("hetccl"),
                "emulated": any(info.emulated for info in self._ranks),
                "ranks": [info._asdict() for info in self._ranks],
                "links": links,
                "iterations": self._sweep.iterations,
                "results": self._results,
                "wrong": self.wrong,
                "avg_busbw": average,
            }
            if self._sweep.compress != "none":
                document["compress"] = self._sweep.compress
            text = json.dumps(document, indent=2)
            if self._sweep.output_file:
                self._sweep.output_file.write_text(f"{text}\n")
            if self._as_json:
                print(text, flush=True)

    def _print_header(self, baseline_title: str | None) -> None:
        sweep = self._sweep
        self._print(
            f"# hetccl {version('hetccl')} nRanks {len(self._ranks)} minBytes {sweep.sizes[0]} "
            f"maxBytes {sweep.sizes[-1]} warmup iters: {sweep.warmups} iters: {sweep.iterations} "
            f"validation: {sweep.checks}",
            "#",
        )
        if emulated := dict.fromkeys(m.vendor for m in self._ranks if m.emulated):
            self._print(
                f"# EMULATED: {', '.join(emulated)}. The real adapters run on emulated libraries.",
                "# The results are checked, but the speeds are this host's, not any device's.",
                "#",
            )
        if sweep.compress != "none":
            self._print(
                f"# COMPRESSED: floating-point sums cross borders as {sweep.compress}. They are",
                "# checked against the error bound, and bandwidths count the uncompressed bytes.",
                "#",
            )
        self._print("# Using devices")
        for info in self._ranks:
            line = f"#  Rank {info.rank:2} on {info.host} {info.vendor_label} island {info.island}"
            self._print(f"{line} border" if info.border else line)
        if baseline_title:
            self._print("#", f"# Compared with {baseline_title}")

    def _print_fastest(self) -> None:
        """The table's GB/s have two decimals, which show too little of a slow link."""
        best = max(self._results, key=_algorithm_bandwidth, default=None)
        if best and best["size"]:
            call = f"{best['collective']} of {display.byte_size(best['size'])}"
            rate = display.bit_rate(1e9 * _algorithm_bandwidth(best))
            self._print("#", f"# Highest algbw: {rate}, by {call}")

    def _print_links(self, links: list[LinkReport]) -> None:
        """Prints one entry for all the links that have the same transport, reason and memory."""
        kinds: dict[tuple[str, str, str], list[LinkReport]] = {}
        for link in links:
            kinds.setdefault((link["transport"], link["reason"], link["memory"]), []).append(link)
        for (transport, reason, memory), alike in kinds.items():
            ranks = name_ranks(list({link["rank"] for link in alike}))
            heading = f"# Links from {ranks}: {transport}"
            self._print("#", f"{heading} ({reason})" if reason else heading)
            if memory:
                self._print(f"#  Data is {memory}")
            sent = sum((Counter(link["sent"]) for link in alike), Counter[str]())
            for rail, nbytes in sent.items():
                self._print(f"#  {rail}: {display.byte_size(nbytes)} sent")
        if links:
            self._print("#")

    def _add_row(self, row: Row) -> None:
        case = row.case
        baseline = self._sweep.baseline
        forms = {"out_of_place": row.out_of_place, "in_place": row.in_place}
        figures = {name: self._figures(row, timing) for name, timing in forms.items()}
        result: dict[str, Any] = {
            "collective": case.collective,
            "size": row.nbytes,
            "count": row.elements,
            "type": case.type,
            "redop": case.op or "none",
            "root": -1 if case.root is None else case.root,
        }
        line = "{size:12} {count:13} {type:>9} {redop:>7} {root:7}".format(**result)
        for each in figures.values():
            self.wrong += each["wrong"] or 0
            self._bandwidths.append(each["busbw"])
            wrong = "N/A" if each["wrong"] is None else each["wrong"]
            line += f" {_format_time(each['time_us'])} {each['algbw']:7.2f}"
            line += f" {each['busbw']:7.2f} {wrong:>6}"
        if baseline and row.baseline:
            result[baseline] = {**self._figures(row, row.baseline), "ratio": row.ratio}
            line += f" {_format_time(row.baseline.microseconds)} {row.ratio:7.2f}"
        elif baseline:
            result[baseline] = None
            line += f" {'N/A':>9} {'N/A':>7}"
        self._results.append(result | figures)
        self._print(line)

    def _figures(self, row: Row, timing: Measurement) -> dict[str, Any]:
        algbw = row.nbytes / timing.microseconds / 1e3
        busbw = _bus_bandwidth(row.case.collective, algbw, len(self._ranks))
        return {
            "time_us": timing.microseconds,
            "algbw": algbw,
            "busbw": busbw,
            "wrong": timing.wrong,
        }

    def _print(self, *lines: str) -> None:
        if not self._silent and not self._as_json:
            print("\n".join(line.rstrip() for line in lines), flush=True)


def _algorithm_bandwidth(result: dict[str, Any]) -> float:
    return float(max(result[form]["algbw"] for form in ("out_of_place", "in_place")))


def _bus_bandwidth(collective: str, algbw: float, ranks: int) -> float:
    """Converts the algorithm bandwidth to the bus bandwidth, as nccl-tests defines it."""
    shape = COLLECTIVES[collective]
    if collective == "all_reduce":
        return algbw * 2 * (ranks - 1) / ranks
    if shape.split_in or shape.split_out:
        return algbw * (ranks - 1) / ranks
    return algbw


def _format_time(microseconds: float) -> str:
    if microseconds < 100:
        return f"{microseconds:9.2f}"
    if microseconds < 10000:
        return f"{microseconds:9.1f}"
    return f"{microseconds:9.0f}"
