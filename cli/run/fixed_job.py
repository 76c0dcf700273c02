"""Runs a job under one torchrun on each host, and starts all of it again if any of it fails."""

import contextlib
import itertools
import queue
import time

from hetccl.cli.run.connection import Event, HostBack, HostLost, UnitEnded
from hetccl.cli.run.failures import Failure, first_cause
from hetccl.cli.run.launcher import STANDALONE, Launcher
from hetccl.engine.errors import HetcclError

_CAUSE_SECONDS = 2.0  # After one rank has failed, the others have this long to say why.
_MAX_PAUSE_SECONDS = 30.0


def pause_before(restart: int) -> float:
    return min(2.0 ** min(restart - 2, 10), _MAX_PAUSE_SECONDS)


def run_fixed(launcher: Launcher) -> Failure | None:
    """Returns the cause of the last attempt's failure, if it failed."""
    launcher.connect()
    limit, restart = launcher.job.max_restarts, 0
    failure = _attempt(launcher, restart)
    while failure and restart < limit:
        restart += 1
        launcher.output.say(f"{failure}. Restarting the job ({restart} of {limit})")
        time.sleep(pause_before(restart))
        try:
            launcher.connect()
            failure = _attempt(launcher, restart)
        except HetcclError as error:
            failure = Failure("the job", 1, [str(error)], verb="could not start again")
    return failure


def _attempt(launcher: Launcher, restart: int) -> Failure | None:
    running, failures = _start(launcher, restart), list[Failure]()
    deadline = None

    def handle(event: Event) -> None:
        if isinstance(event, HostBack):
            return
        if isinstance(event, UnitEnded) and running.pop(event.unit, None) is None:
            return
        if isinstance(event, HostLost):
            units = [unit for unit, owner in running.items() if owner is event.connection]
            if not units:
                return
            del running[units[0]]
        if event.outcome.status or isinstance(event, HostLost):
            failures.append(event.outcome)

    with contextlib.suppress(queue.Empty):
        while running:
            handle(launcher.events.get(timeout=deadline and max(0, deadline - time.monotonic())))
            if failures and deadline is None:
                deadline = time.monotonic() + _CAUSE_SECONDS
    launcher.stop()
    had_failed = bool(failures)
    while not launcher.events.empty():
        handle(launcher.events.get())
    return first_cause(failures) if had_failed else None


def _start(launcher: Launcher, restart: int) -> dict[int, object]:
    """Returns the connection of each unit that it has started."""
    names = [host.name for host in launcher.job.hosts]
    shared = list(STANDALONE)
    if len(names) > 1:
        address, port = launcher.port_on_first_host()
        shared = [f"--nnodes={len(names)}", f"--master-addr={address}", f"--master-port={port}"]
    restarts = {
        "TORCHELASTIC_RESTART_COUNT": str(restart),
        "TORCHELASTIC_MAX_RESTARTS": str(launcher.job.max_restarts),
    }
    numbers, running = itertools.count(), {}
    for node, name in enumerate(names):
        ranks = {next(numbers): settings | restarts for settings in launcher.ranks[name]}
        unit = launcher.start(name, [*shared, f"--node-rank={node}"], ranks)
        running[unit] = launcher.connections[name]
    return dict(running)
