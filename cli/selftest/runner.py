"""Runs each check in fresh processes, so that one which hangs or crashes spares the next."""

import contextlib
import inspect
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed import DistError, PrefixStore, TCPStore

from hetccl.cli import processes
from hetccl.cli.ranks import gatherer
from hetccl.cli.selftest import checks
from hetccl.cli.selftest.jobs import Job
from hetccl.cli.selftest.privacy import without_secrets
from hetccl.engine.errors import DeadlineError, HetcclError

Outcome = dict[str, Any]
"""One `rank`, with its `error`, its `details`, or why it `skipped` the check."""


def run_checks(job: Job) -> Iterator[dict[str, Any]]:
    """Yields each check's entry in the report."""
    for check in checks.CHECKS:
        own = _run_ranks(job, check)
        outcomes = [each for theirs in job.gather(check.__name__, own) for each in theirs]
        yield {
            "check": check.__name__,
            "claim": inspect.getdoc(check),
            "passed": not any("error" in each for each in outcomes),
            "ranks": [each for each in outcomes if each.keys() != {"rank"}],
        }


def _run_ranks(job: Job, check: Callable[[checks.Rank], object]) -> list[Outcome]:
    """The outcomes go through files, so that each survives another rank's crash or hang."""

    def run(number: int) -> None:
        Path(folder, str(number)).write_text(json.dumps(_run_rank(job, check, number)))

    silence = "it crashed, or was ended because another rank did"
    with tempfile.TemporaryDirectory() as folder:
        try:
            # A rank's own deadline says more, so it gets the time to pass first.
            processes.in_children([partial(run, number) for number in job.ranks], 2 * job.timeout)
        except DeadlineError as error:
            silence = str(error)
        except HetcclError:
            pass
        answers = {int(path.name): json.loads(path.read_text()) for path in Path(folder).iterdir()}
    return [answers.get(number, {"rank": number, "error": silence}) for number in job.ranks]


def _run_rank(job: Job, check: Callable[[checks.Rank], object], number: int) -> Outcome:
    os.environ.update(job.ranks[number], HETCCL_COMPRESS="none")
    torch.set_num_threads(1)
    if not os.environ.get("HETCCL_DEBUG"):  # Some checks provoke failures.
        logging.getLogger("hetccl").setLevel(logging.CRITICAL)
    client = TCPStore(*job.store_address, timeout=timedelta(seconds=job.timeout))
    store = PrefixStore(f"selftest/{check.__name__}", client)
    gather = gatherer(store, "ranks", number, job.size, job.timeout)
    outcome: Outcome = {"rank": number}
    try:
        details = check(checks.Rank(store, number, job.size, gather, job.timeout, job.nbytes))
        if details:
            outcome["details"] = without_secrets(details)
    except checks.NotApplicableError as error:
        outcome["skipped"] = str(error)
    except Exception as error:
        outcome["error"] = without_secrets(f"{type(error).__name__}: {error}")
    with contextlib.suppress(DistError):  # A rank that is stuck or lost has an error of its own.
        store.set(f"finished/{number}", "")
        # This process is killed once it has answered, and the others may still need it.
        if "error" not in outcome and check is not checks.death:
            store.wait([f"finished/{each}" for each in range(job.size)])
    return outcome
