"""`hetccl doctor`."""

import contextlib
import importlib
import json
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Option

from hetccl import settings
from hetccl.bootstrap import launchers
from hetccl.cli import processes, rank_layout
from hetccl.cli.doctor.findings import Finding, RankReport, Severity, rank_report
from hetccl.cli.ranks import gatherer
from hetccl.engine.errors import HetcclError, PeerLostError, UsageError
from hetccl.vendors import VENDORS

JSON_FORMAT = 1
_TIMEOUT_HELP = "The seconds after which a stuck device or a missing rank is a failure."
_INDENT = " " * 8

_Document = dict[str, Any]


def doctor(
    strict: Annotated[bool, Option("--strict", help="Count a warning as a failure.")] = False,
    timeout: Annotated[int, Option("-T", "--timeout", min=1, help=_TIMEOUT_HELP)] = 120,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Check this host's devices and NICs, and test each link. Exits with 1 if anything fails.

    Under a launcher, such as `hetccl run`, it checks every rank and the links between the hosts.
    """
    from hetccl.cli.doctor.checks import examine

    failing = (Severity.FAIL, Severity.WARN) if strict else (Severity.FAIL,)
    to_text = _format_json if as_json else _format_text
    if rank_and_size := launchers.place_among_others():
        rank, size = rank_and_size
        store, _, _ = launchers.connect(timeout)
        gather = gatherer(store, "doctor", rank, size, timeout)
        reports = gather("reports", examine(rank, gather))
        healthy = _print_summary(reports, failing, to_text, silent=rank > 0)
        # torchrun ends every rank when one fails. Rank 0 then leaves, and may take the store along.
        with contextlib.suppress(PeerLostError):
            gather("printed", None)
    else:
        reports = _examine_each_device(examine, timeout)
        healthy = _print_summary(reports, failing, to_text, silent=False)
    if not healthy:
        raise typer.Exit(1)


def _examine_each_device(examine: Callable[..., RankReport], timeout: float) -> list[RankReport]:
    """Examines each device in a child of its own: a process has one, and a driver can hang."""

    def examine_device(index: int) -> RankReport:
        os.environ["LOCAL_RANK"] = str(index)
        return examine(0, lambda topic, value: [value]) | {"rank": index}

    def examine_in_child(index: int) -> RankReport:
        try:
            return processes.in_children([partial(examine_device, index)], timeout)[0]
        except UsageError:
            raise
        except HetcclError as error:
            finding = Finding(Severity.FAIL, f"device {index}", str(error), "see the kernel's log")
            return rank_report(index, socket.gethostname(), vendor, False, [finding])

    if any(vendor.has_driver() for vendor in VENDORS.values()):
        importlib.import_module("torch")  # So that the children need not each import it.
    (devices,) = processes.in_children([rank_layout.count_devices], timeout)
    vendor = settings.named_vendor() or next((name for name in devices if devices[name]), "cpu")
    count = 1 if settings.flag("HETCCL_EMULATE") else devices.get(vendor) or 1
    return [examine_in_child(index) for index in range(count)]


def _print_summary(
    reports: list[RankReport],
    failing: Sequence[Severity],
    to_text: Callable[[_Document], str],
    silent: bool,
) -> bool:
    """Prints the reports unless `silent`, and returns whether the hosts are healthy."""
    levels = [finding["level"] for report in reports for finding in report["findings"]]
    document = {
        "format": JSON_FORMAT,
        "hetccl": version("hetccl"),
        "healthy": not any(level in failing for level in levels),
        "failures": levels.count(Severity.FAIL),
        "warnings": levels.count(Severity.WARN),
        "ranks": reports,
    }
    if not silent:
        print(to_text(document), flush=True)
    return bool(document["healthy"])


def _format_json(document: _Document) -> str:
    return json.dumps(document, indent=2)


def _format_text(document: _Document) -> str:
    lines = []
    for report in document["ranks"]:
        lines.append(f"Rank {report['rank']} on {report['host']}")
        for finding in report["findings"]:
            lines.append(f"  {finding['level']:5} {finding['subject']}: {finding['text']}")
            if finding["fix"]:
                lines.append(f"{_INDENT}Fix: {finding['fix']}")
        lines.append("")
    health = "Healthy" if document["healthy"] else "Not healthy"
    lines.append(f"{health}. Failures: {document['failures']}. Warnings: {document['warnings']}.")
    return "\n".join(lines)
