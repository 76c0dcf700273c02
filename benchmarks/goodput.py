"""The same training loop under the same faults. Arguments: some of the systems in `LOOPS`."""

import contextlib
import itertools
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch._dynamo  # noqa: F401  (Each worker's optimizer would import it.)
from goodput_worker import DETECTION, LIGHTHOUSE_PORT, LOOPS, RANKS, STRAGGLER_SECONDS
from goodput_worker import main as worker_main
from harness.switch import HUB, STORE, Switch, switch
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torchft.coordination import LighthouseServer

from hetccl.cli.processes import ForkedChild
from hetccl.elastic.store.client import parse_address
from hetccl.elastic.store.server import Server

CALM_SECONDS, APART_SECONDS, OUTAGE_SECONDS = 10, 15, 6
FAULTS = (("kill", 1), ("stop", 2), ("unplug", 3), ("kill", 0))


class Line(NamedTuple):
    """A line of the workers' log, which records one applied step."""

    at: float
    rank: int
    pid: int
    step: int
    samples: int


def serve(system: str, network: Switch, folder: Path) -> None:
    """Runs the server that a system needs beside its ranks."""
    network.hub.enter()
    if system.startswith("hetccl"):
        Server(*parse_address(STORE.removeprefix("tcp://"))).serve_forever()
    elif system == "torchft":
        # With a join timeout below a step's time, replicas can fall out of phase for good. The
        # quorum then changes in every step, and half of them are always healing.
        join_ms, silence_ms = int(STRAGGLER_SECONDS * 1000), DETECTION.seconds * 1000
        _ = LighthouseServer(f"{HUB}:{LIGHTHOUSE_PORT}", 1, join_ms, 10, silence_ms)
        signal.pause()
    else:  # torchrun's own agent, called as a function so that it can fork.
        place = {"rdzv_endpoint": f"{HUB}:29500", "rdzv_configs": {"rank": 0}, "local_addr": HUB}
        options: dict[str, Any] = {**place, "rdzv_backend": "static", "start_method": "fork"}
        config = LaunchConfig(1, 1, RANKS, run_id="goodput", max_restarts=99, **options)
        with contextlib.suppress(SignalException):
            elastic_launch(config, worker_main)(system, folder, network.hosts)


class Job:
    """A system's server and workers. They are forked, so that no restart has to import torch.

    torchrun restarts all its workers. For the other systems, this restarts the one that ended.
    """

    def __init__(self, system: str, network: Switch, folder: Path) -> None:
        self.network = network
        self.folder = folder
        self.system = system
        self.workers: dict[int, ForkedChild] = {}
        self.ranks = range(0 if system == "torchrun" else RANKS)
        (folder / "log").touch()
        self.server = ForkedChild(partial(serve, system, network, folder), may_fork=True)

    def lines(self) -> list[Line]:
        rows = map(str.split, (self.folder / "log").read_text().split("\n")[:-1])
        return [Line(float(at), *map(int, rest)) for at, *rest in rows]

    def supervise(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end and not until():
            for rank in self.ranks:
                if rank not in self.workers or not self.workers[rank].is_alive():
                    arguments = self.system, self.folder, self.network.hosts, rank
                    self.workers[rank] = ForkedChild(partial(worker_main, *arguments))
            time.sleep(0.05)

    def all_ranks_progress(self) -> bool:
        recent = time.monotonic() - 2
        return len({line.rank for line in self.lines() if line.at > recent}) == RANKS

    def inject_fault(self, kind: str, rank: int) -> None:
        pid = [line.pid for line in self.lines() if line.rank == rank][-1]
        with contextlib.suppress(ProcessLookupError):
            if kind == "kill":
                os.kill(pid, signal.SIGKILL)
            elif kind == "stop":
                os.kill(pid, signal.SIGSTOP)
                self.supervise(OUTAGE_SECONDS)
                os.kill(pid, signal.SIGCONT)
            else:
                self.network.plug(rank, False)
                self.supervise(OUTAGE_SECONDS)
                self.network.plug(rank, True)

    def close(self) -> None:
        for worker in self.workers.values():
            worker.kill()
        self.server.send_signal(signal.SIGTERM)  # So that torchrun's agent ends its workers.
        self.server.wait()


def measure(job: Job) -> str:
    job.supervise(60, job.all_ranks_progress)
    job.supervise(3)
    marks = [time.monotonic()]
    survived = 0
    job.supervise(CALM_SECONDS)
    for kind, rank in FAULTS:
        marks.append(time.monotonic())
        job.inject_fault(kind, rank)
        job.supervise(marks[-1] + APART_SECONDS - time.monotonic())
        if job.all_ranks_progress():
            survived += 1
    marks.append(time.monotonic())
    # A step that is done again, after a restart, counts the first time only.
    firsts = [*{line.step: line for line in reversed(job.lines())}.values()]

    def rate(start: float, end: float) -> float:
        return sum(line.samples for line in firsts if start <= line.at < end) / (end - start)

    def stall(start: float, end: float) -> float:
        times = sorted([start, end, *(line.at for line in firsts if start <= line.at < end)])
        return max(after - before for before, after in itertools.pairwise(times))

    stalls = " | ".join(f"{stall(*span):.1f}" for span in itertools.pairwise(marks[1:]))
    calm, faulty = rate(marks[0], marks[1]), rate(marks[1], marks[-1])
    return (
        f"{survived} of {len(FAULTS)} | {calm:.0f} | {faulty:.0f} | {faulty / calm:.0%} | {stalls}"
    )


def run(system: str) -> str:
    with (
        switch(RANKS) as network,
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Job(system, network, Path(folder))) as job,
    ):
        return measure(job)


if __name__ == "__main__":
    systems = tuple(LOOPS)
    if unknown := set(sys.argv[1:]) - set(systems):
        sys.exit(f"there is no system {unknown.pop()!r}; use some of {', '.join(systems)}")
    os.environ.update(HETCCL_SOCKET_IFNAME="rail0", GLOO_SOCKET_IFNAME="rail0", no_proxy="*")
    os.environ.update(HETCCL_VENDOR="cpu")
    faults = " | ".join(f"Stall, {kind} {rank}" for kind, rank in FAULTS)
    print(f"| System | Survived | Samples/s, calm | With faults | Goodput | {faults} |")
    print("|---" * (5 + len(FAULTS)) + "|")
    for name in sys.argv[1:] or systems:
        print(f"| {name} | {run(name)} |", flush=True)
