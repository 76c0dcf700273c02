"""The arguments and the output of `hetccl selftest`."""

import json
import os
import socket
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hetccl import settings
from hetccl.bootstrap import launchers
from hetccl.cli import processes, rank_layout
from hetccl.cli.bench.command import EMULATE_HELP, VENDORS_HELP, require_writable
from hetccl.cli.bench.sweep import parse_bytes
from hetccl.cli.selftest.privacy import without_hosts
from hetccl.engine.errors import UsageError
from hetccl.engine.failures import name_ranks
from hetccl.vendors import builds

if TYPE_CHECKING:
    from hetccl.cli.selftest.jobs import Job

VERSION = 1
_TIMEOUT_HELP = "The seconds after which a check counts as stuck."


def selftest(
    vendors: Annotated[str | None, Option(help=VENDORS_HELP)] = None,
    emulate: Annotated[bool | None, Option("--emulate/--no-emulate", help=EMULATE_HELP)] = None,
    output: Annotated[Path, Option(help="Where to write the report.")] = Path("hetccl-report.json"),
    size: Annotated[str, Option(help="The bytes of the largest array, such as 1G.")] = "64M",
    timeout: Annotated[int, Option("-T", "--timeout", min=1, help=_TIMEOUT_HELP)] = 120,
) -> int:
    """Check what only real hardware can show, and write a report that holds no secret.

    It starts a rank on each device of this host. Under a launcher, such as `hetccl run`, it checks
    the whole job, and rank 0 writes the report.
    """
    requests = None if vendors is None else rank_layout.parse_vendors(vendors)
    if emulate is None and settings.flag("HETCCL_EMULATE"):
        emulate = True
    nbytes = parse_bytes("--size", size)
    place = launchers.place_among_others()
    if not place or place[0] == 0:
        require_writable("--output", output)
    from hetccl.cli.selftest.jobs import launched_job, local_job
    from hetccl.cli.selftest.runner import run_checks

    start = launched_job if place else local_job
    with start(requests, emulate, timeout, nbytes) as job:
        if job.size < 2:
            raise UsageError("it needs two ranks; add a host, or give --vendors such as nvidia,cpu")
        hosts = job.gather("hosts", [settings.host_name(), socket.gethostname()])
        emulated = any(job.gather("emulated", _is_emulated(job)))
        results = []
        for result in run_checks(job):
            results.append(result)
            if 0 in job.ranks:
                _print_result(result)
        if 0 in job.ranks:
            _write_report(output, results, [name for names in hosts for name in names], emulated)
    return 0 if all(result["passed"] for result in results) else 1


def _is_emulated(job: "Job") -> bool:
    def ask(environment: rank_layout.Environment) -> bool:
        os.environ.update(environment)
        return settings.flag("HETCCL_EMULATE") or builds.runs_on_emulated_gpu()

    return any(
        processes.in_children([partial(ask, each) for each in job.ranks.values()], job.timeout)
    )


def _print_result(result: dict[str, Any]) -> None:
    ranks_by_note: dict[str, list[int]] = {}
    for each in result["ranks"]:
        if note := each.get("error") or each.get("skipped"):
            ranks_by_note.setdefault(note, []).append(each["rank"])
    word = "FAILED" if not result["passed"] else "skip" if ranks_by_note else "ok"
    lines = [f"{word:7}{result['claim']}"]
    lines += [f"{'':7}{name_ranks(ranks)}: {note}" for note, ranks in ranks_by_note.items()]
    print("\n".join(lines), flush=True)


def _write_report(
    path: Path, results: list[dict[str, Any]], hosts: list[str], emulated: bool
) -> None:
    passed = all(result["passed"] for result in results)
    report = {"version": VERSION, "hetccl": version("hetccl"), "passed": passed}
    report |= {"emulated": emulated, "checks": without_hosts(results, hosts)}
    path.write_text(f"{json.dumps(report, indent=1)}\n")
    if emulated:
        print("\nEMULATED: some devices were emulated, and this says nothing about real ones.")
    print(f"\nThe report is in {path}. It has no secret, host name or address.", flush=True)
