"""`hetccl diagnose`: why a job is stuck or slow, or why it failed."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hetccl.cli import job_client
from hetccl.engine.errors import PeerLostError, UsageError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from hetccl.diagnosis.records import Record, Silence

JSON_FORMAT = 1
_EXIT_STATUS_UNHEALTHY = 3
_PATIENCE_HELP = "Seconds that a call must have stood still, to count as stuck."
_EARLIER_HELP = "If several jobs have used the folder, read the one this many before the latest."


def diagnose(
    job: Annotated[
        str, typer.Argument(help=f"The folder of HETCCL_RECORDS. {job_client.JOB_HELP}")
    ],
    patience: Annotated[float, typer.Option(min=0, help=_PATIENCE_HELP)] = 10.0,
    earlier: Annotated[int, typer.Option(min=0, help=_EARLIER_HELP)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Say why a job is stuck or slow, or from its records, why it failed."""
    from hetccl.diagnosis.analysis.evidence import VerdictKind
    from hetccl.diagnosis.analysis.rules import judge

    answers = _from_folder(Path(job), earlier) if Path(job).is_dir() else _from_job(job)
    verdict = judge(answers, patience=patience)
    if as_json:
        print(json.dumps({"format": JSON_FORMAT, **verdict._asdict()}, indent=2))
    else:
        print(verdict)
    if verdict.finding is not VerdictKind.HEALTHY:
        raise typer.Exit(_EXIT_STATUS_UNHEALTHY)


def _from_folder(folder: Path, earlier: int) -> "Sequence[Record | Silence]":
    from hetccl.diagnosis import formats

    jobs = formats.load(folder)
    if earlier >= len(jobs):
        raise UsageError(f"{folder} has {len(jobs)} jobs' records; give --earlier less than that")
    return jobs[earlier]


def _from_job(job: str) -> "Sequence[Record | Silence]":
    from hetccl.diagnosis.records import Silence, SilenceReason

    if ":" not in job and not job.isdecimal():
        raise UsageError(f"there is no folder {job}; give one of records, or a job as --help says")
    answers = job_client.fetch_records(job_client.find_ranks(job_client.resolve(job)))
    silences = [answer for answer in answers if isinstance(answer, Silence)]
    refusals = [silence for silence in silences if silence.why is SilenceReason.REFUSED]
    if refusals or len(silences) == len(answers):
        first = (refusals or silences)[0]
        raise PeerLostError(f"the job gave no records; of rank {first.peer.rank}, {first.why}")
    return answers
