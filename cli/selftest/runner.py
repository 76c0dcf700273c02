"""Runs each check in fresh processes, so that one which hangs or crashes spares the next."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed import PrefixStore, TCPStore

from hetccl.bootstrap.rendezvous import Gather
from hetccl.cli import processes
from hetccl.cli.rank_layout import Environment
from hetccl.cli.ranks import gatherer
from hetccl.cli.selftest import checks
from hetccl.cli.selftest.privacy import without_secrets
from hetccl.engine.errors import HetcclError

Outcome = dict[str, Any]
"""One rank's `error` or `details`."""


class Job(NamedTuple):
    """The ranks that this command starts, and the job that they are part of."""

    ranks: Mapping[int, Environment]
    size: int
    store_address: tuple[str, int]
    gather: Gather
    """Among the commands, of which a launcher starts one for each rank."""
    timeout: float
    nbytes: int


def run_checks(job: Job) -> Iterator[dict[str, Any]]:
    """Yields each check's entry in the report."""
    for check in checks.CHECKS:
        children = [partial(_run_rank, job, check, rank) for rank in job.ranks]
        try:
            # A rank's own deadline says more, so it gets the time to pass first.
            own = processes.in_children(children, 2 * job.timeout)
        except HetcclError as error:
            own = [{"rank": min(job.ranks), "error": without_secrets(str(error))}]
        outcomes = [each for theirs in job.gather(check.__name__, own) for each in theirs]
        yield {
            "check": check.__name__,
            "claim": inspect.getdoc(check),
            "passed": not any("error" in each for each in outcomes),
            "ranks": [each for each in outcomes if each.get("error") or each.get("details")],
        }


def _run_rank(job: Job, check: Callable[[checks.Rank], object], number: int) -> Outcome:
    os.environ.update(job.ranks[number])
    torch.set_num_threads(1)
    if not os.environ.get("HETCCL_DEBUG"):  # Some checks provoke failures.
        logging.getLogger("hetccl").setLevel(logging.CRITICAL)
    client = TCPStore(*job.store_address, timeout=timedelta(seconds=job.timeout))
    store = PrefixStore(f"selftest/{check.__name__}", client)
    gather = gatherer(store, "ranks", number, job.size, job.timeout)
    outcome: Outcome = {"rank": number}
    try:
        details = check(checks.Rank(store, number, job.size, gather, job.timeout, job.nbytes))
        outcome["details"] = without_secrets(details)
        if check is not checks.death:  # This process is killed once it has answered.
            gather("finished", None)
    except Exception as error:
        outcome["error"] = without_secrets(f"{type(error).__name__}: {error}")
    return outcome
