"""Random faults on real processes, each in a network namespace. Arguments: WORK, FAULTS and SEED.

WORK is `sums` or `training`. It fails on a hang, a disagreement, a wrong result or a leak.
"""

import contextlib
import logging
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import numpy as np
import psutil
from chaos_work import WORK, Work
from harness.hosts import Host
from harness.layouts import RankSpec, parse_layout
from harness.switch import STORE, Switch, switch

from hetccl.cli.processes import ForkedChild

RANKS = parse_layout("nvidia:2,amd:2,cpu:1")
TIMEOUT = 15.0  # So the heartbeat timeout is 1.5 s.
HANG_SECONDS = 60.0
WEIGHTS = {
    "kill": 45,
    "kill two": 10,
    "drain": 12,
    "stop": 15,
    "unplug": 9,
    "separate": 1,
    "restart the store": 5,
    "restart the store and kill": 3,
}


def member_main(work: Work, host: Host, rank: RankSpec, pipe: Connection) -> None:
    host.enter()
    os.environ.update(rank.emulated_settings(), HETCCL_SOCKET_IFNAME="rail0")
    logging.getLogger("hetccl").setLevel(logging.ERROR)
    work.run(pipe.send, store=STORE, initial_ranks=len(RANKS), timeout=TIMEOUT)


class Usage(NamedTuple):
    descriptors: int
    threads: int
    mappings: int
    mib: int


class Chaos:
    """Keeps a member running on each host, injects faults, and checks every result.

    The member on host 0 is never ended, so that a leak has time to show in it.
    """

    def __init__(self, work: Work, network: Switch, seed: int) -> None:
        self.work, self.network = work, network
        self.store = network.start_store()
        self.rng = random.Random(seed)
        self.outcomes: dict[int, Any] = {}
        self.members: dict[int, ForkedChild] = {}
        self.pipes: dict[int, Connection] = {}
        self.faults = Counter[str]()
        self.latest: dict[int, int] = {}
        for index in range(len(RANKS)):
            self.start(index)

    def start(self, index: int) -> None:
        self.pipes[index], writer = Pipe(duplex=False)
        host = self.network.hosts[index]
        self.members[index] = ForkedChild(
            partial(member_main, self.work, host, RANKS[index], writer)
        )
        writer.close()

    def listen(self, until: Callable[[], bool]) -> None:
        """Checks results and restarts the members that end, until the condition holds."""
        deadline = time.monotonic() + HANG_SECONDS
        while not until():
            if time.monotonic() > deadline:
                raise RuntimeError(f"a hang, at steps {self.latest}")
            for index, pipe in list(self.pipes.items()):
                with contextlib.suppress(EOFError):
                    while pipe.poll():
                        self.check(index, *pipe.recv())
                    continue
                if self.members[index].wait() not in (0, -signal.SIGKILL):
                    raise RuntimeError(f"the member on host {index} failed")
                pipe.close()
                self.start(index)
            wait(list(self.pipes.values()), 0.01)

    def check(self, index: int, step: int, outcome: Any) -> None:
        if self.outcomes.setdefault(step, outcome) != outcome:
            raise RuntimeError(f"a disagreement in step {step}: {self.outcomes[step]}, {outcome}")
        self.latest[index] = step

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.listen(lambda: time.monotonic() > end)

    def await_all(self) -> None:
        """Waits until every host has a member that has returned from a later step."""
        step = len(self.outcomes) + 1
        self.listen(lambda: all(self.latest.get(index, -1) > step for index in self.members))

    def inject_fault(self) -> None:
        rng = self.rng
        network = self.network
        (kind,) = rng.choices([*WEIGHTS], [*WEIGHTS.values()])
        first_eligible = 1 if "kill" in kind or kind == "drain" else 0
        first, second = rng.sample(range(first_eligible, len(RANKS)), 2)
        victim = self.members[first]
        seconds = rng.choice((0.2, 1.4, 2.2))
        if kind == "stop":
            victim.send_signal(signal.SIGSTOP)
            self.pause(seconds)
            victim.send_signal(signal.SIGCONT)
        elif kind == "unplug":
            network.plug(first, False)
            self.pause(seconds)
            network.plug(first, True)
        elif kind == "separate":  # For longer than a link stays up in silence.
            network.separate(first, second)
            self.pause(12)
            network.separate()
        elif kind.startswith("restart"):
            self.store.kill()
            self.store.wait()
            if "kill" in kind:
                victim.send_signal(signal.SIGKILL)
            self.pause(seconds)
            self.store = network.start_store()
        else:
            victim.send_signal(signal.SIGTERM if kind == "drain" else signal.SIGKILL)
        if kind == "kill two":  # The second dies during the recovery from the first.
            self.pause(rng.random() * 0.15)
            self.members[second].send_signal(signal.SIGKILL)
        self.faults[kind] += 1
        self.await_all()

    def usage(self) -> Usage:
        process = psutil.Process(self.members[0].pid)
        return Usage(
            mappings=len(process.memory_maps(grouped=False)),
            mib=process.memory_info().rss >> 20,
            descriptors=process.num_fds(),
            threads=process.num_threads() - 1,  # One is `ForkedChild`'s.
        )


def main(work: Work, faults: int = 500, seed: int = 0) -> None:
    with switch(len(RANKS)) as network:
        chaos = Chaos(work, network, seed)
        start = time.monotonic()
        usages = []
        try:
            chaos.await_all()
            for _ in range(faults):
                chaos.inject_fault()
                usages.append(chaos.usage())
        finally:
            for member in chaos.members.values():
                member.kill()
            chaos.store.kill()
    fifth = max(1, faults // 5)
    early, late = (
        Usage(*np.median(part, axis=0).astype(int).tolist())
        for part in (usages[fifth : 2 * fifth] or usages, usages[-fifth:])
    )
    print(f"{faults} faults in {time.monotonic() - start:.0f} s: {dict(chaos.faults)}")
    print(f"{len(chaos.outcomes)} steps with no hang or disagreement; {work.check(chaos.outcomes)}")
    print(f"the oldest member, in the second fifth: {early}; in the last: {late}")
    if any(after > 1.1 * before + 4 for before, after in zip(early, late, strict=True)):
        sys.exit("a leak")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in WORK:
        sys.exit(f"name the work: {' or '.join(WORK)}")
    main(WORK[sys.argv[1]](), *map(int, sys.argv[2:]))
