"""The CPU time that 64 members spend on founding a job, on losing one, and on admitting ten."""

import contextlib
import logging
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
import torch._dynamo  # Each member's optimizer would import it.
from harness.figures import row, spread, table

import hetccl
import hetccl.replication
from hetccl.cli.processes import ForkedChild
from hetccl.elastic.store.server import Server

FOUNDERS, NEWCOMERS, HOST_SIZE = 64, 10, 8
STEP_SECONDS = 1.0
DEADLINE = 300


class Job:
    """Forks the members, which tell how many contributed to their latest step."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._sizes = multiprocessing.RawArray("i", FOUNDERS + NEWCOMERS)
        self._may_start = multiprocessing.RawValue("i", 0)
        self.members = [ForkedChild(partial(self._main, n)) for n in range(FOUNDERS + NEWCOMERS)]
        self._cpu: dict[int, float] = {}
        self._await(range(FOUNDERS + NEWCOMERS), -1)

    def _main(self, number: int) -> None:
        os.environ.update(HETCCL_VENDOR="cpu", HETCCL_SOCKET_IFNAME="lo", RANK=str(number))
        os.environ.update(HETCCL_HOSTID=f"host{number // HOST_SIZE}")
        logging.getLogger("hetccl").setLevel(logging.ERROR)
        torch.set_num_threads(1)
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(64)).sum().backward()  # Warming torch up is no part of the cost.
        self._sizes[number] = -1
        while number >= self._may_start.value:
            time.sleep(0.1)
        job = hetccl.replicate(model, optimizer, store=self._url, initial_ranks=FOUNDERS)
        while True:
            model(torch.ones(64)).sum().backward()
            optimizer.step()
            self._sizes[number] = len(job.contributors)
            time.sleep(STEP_SECONDS)

    def start(self, count: int) -> None:
        self._may_start.value = count

    def cost(self, event: Callable[[], object], members: range) -> tuple[float, float]:
        """The CPU seconds, with the store's, and the seconds until these have stepped together."""
        cpu, start = self._cpu_seconds(), time.monotonic()
        event()
        self._await(members, len(members))
        return self._cpu_seconds() - cpu, time.monotonic() - start

    def _await(self, members: range, size: int) -> None:
        deadline = time.monotonic() + DEADLINE
        while any(self._sizes[number] != size for number in members):
            if time.monotonic() > deadline:
                raise RuntimeError(f"the members have not come to {size}: {[*self._sizes]}")
            time.sleep(0.05)

    def _cpu_seconds(self) -> float:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                self._cpu[child.pid] = sum(child.cpu_times()[:2])
        return sum(self._cpu.values())


def measure() -> list[tuple[float, float]]:
    with Server("127.0.0.1", 0) as server:
        store = ForkedChild(server.serve_forever)
    job = Job(f"tcp://127.0.0.1:{server.server_address[1]}")
    everyone = FOUNDERS + NEWCOMERS
    try:
        return [
            job.cost(partial(job.start, FOUNDERS), range(FOUNDERS)),
            job.cost(partial(time.sleep, 5), range(FOUNDERS)),
            job.cost(partial(job.members[0].send_signal, signal.SIGKILL), range(1, FOUNDERS)),
            job.cost(partial(job.start, everyone), range(1, everyone)),
        ]
    finally:
        for child in (*job.members, store):
            child.kill()


def main(repeats: int = 3) -> None:
    table(
        f"{FOUNDERS} cpu members, {HOST_SIZE} to a host, with a step of {STEP_SECONDS:g} s",
        *("Event", "Seconds", "CPU seconds", "Against founding"),
    )
    runs = [measure() for _ in range(repeats)]
    for number, event in enumerate(("Founding", "None", "One is killed", "Ten join at once")):
        costs: list[Any] = [run[number] for run in runs]
        cpu, seconds = (statistics.median(column) for column in zip(*costs, strict=True))
        row(
            event,
            f"{seconds:.1f}",
            f"{cpu:.1f}",
            spread([run[number][0] / run[0][0] for run in runs]),
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
