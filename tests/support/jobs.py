"""Runs a function as the ranks of a job, each in a process of its own."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from functools import partial
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import hetccl

# pytest has benchmarks/ on its path, but the fork server and the scripts that import this do not.
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from harness.layouts import parse_layout

DEADLINE = 120
WITH_DEVICE_TENSORS = {"cuda": "nvidia", "rocm": "amd"}

# A fork server spares each rank its imports, and has none of the test process's threads. Where
# importing torch a second time would take minutes, the ranks are forked from the test process.
CONTEXT = multiprocessing.get_context(os.environ.get("TEST_START_METHOD", "forkserver"))
multiprocessing.set_forkserver_preload(["hetccl.cli.main", "support.warm"])


def ranks_of(layout):
    """Returns each rank's settings for a layout such as "nvidia:2,cpu:1@other". `@` names a host.

    Vendors are emulated, with host arrays. `cuda` and `rocm` are NVIDIA and AMD ranks that have
    torch's device tensors instead, as under tests/cuda/run.
    """
    ranks = []
    for rank in parse_layout(layout):
        settings = {**rank.emulated_settings(), "HETCCL_HOSTID": rank.host}
        if rank.vendor in WITH_DEVICE_TENSORS:
            settings.update(HETCCL_VENDOR=WITH_DEVICE_TENSORS[rank.vendor], HETCCL_EMULATE="0")
        ranks.append(settings)
    return ranks


class Job:
    """One rank's handle on its job, which `run` passes to the body of a test."""

    def __init__(self, rank, size, path):
        self.rank = rank
        self.size = size
        self.vendor = os.environ["HETCCL_VENDOR"]
        self.store = dist.FileStore(path, -1)
        self.store.set_timeout(timedelta(seconds=DEADLINE))

    def comm(self, timeout=60):
        return hetccl.Communicator(self.store, self.rank, self.size, timeout=timeout)

    def init_torch(self, timeout=60, backend="hetccl", **options):
        dist.init_process_group(
            backend,
            timeout=timedelta(seconds=timeout),
            world_size=self.size,
            rank=self.rank,
            store=self.store,
            **options,
        )

    def signal(self, name):
        """Releases the ranks that wait in `await_signal`. This orders ranks without hetccl."""
        self.store.set(f"signal/{name}", "")

    def await_signal(self, name):
        self.store.wait([f"signal/{name}"])

    def meet(self, name, ranks=None):
        self.signal(f"{name}/{self.rank}")
        for rank in range(self.size) if ranks is None else ranks:
            self.await_signal(f"{name}/{rank}")


def patch(owner, name, value):
    """Patches for the rest of this process. Unlike an assignment, it needs the name to exist."""
    mock.patch.object(owner, name, value).start()


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1e-3)


def run(layout, body, *arguments, may_die=(), deadline=DEADLINE):
    """Returns what `body(job, *arguments)` returned on each rank.

    A rank exits as soon as its body returns, with no clean-up. So every job also shows that such
    an exit does not harm the other ranks.
    """
    ranks = ranks_of(layout) if isinstance(layout, str) else layout
    with tempfile.TemporaryDirectory() as folder:
        mains = [
            partial(_rank_main, body, arguments, settings, (rank, len(ranks), f"{folder}/store"))
            for rank, settings in enumerate(ranks)
        ]
        return in_processes(mains, may_die, deadline)


def _rank_main(body, arguments, settings, place):
    os.environ.update({"HETCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", **settings})
    torch.set_num_threads(1)
    return body(Job(*place), *arguments)


def in_processes(mains, may_die, deadline):
    """Runs each function in a process of its own, and returns their results."""
    if CONTEXT.get_start_method() == "forkserver":
        # Python 3.11's fork server does not get this process's path.
        path = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)):
            forkserver.ensure_running()
    processes = []
    pipes = {}
    try:
        for rank, main in enumerate(mains):
            reader, writer = CONTEXT.Pipe(duplex=False)
            process = CONTEXT.Process(target=_report, args=(main, writer, deadline))
            process.start()
            writer.close()
            processes.append(process)
            pipes[reader] = rank
        return _collect(pipes, may_die, time.monotonic() + deadline)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _report(main, pipe, deadline):
    faulthandler.dump_traceback_later(0.95 * deadline, file=sys.__stderr__)  # Shows where it hangs.
    try:
        pipe.send((None, main()))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def _collect(pipes, may_die, end):
    results = [None] * len(pipes)
    failures = []
    while set(pipes.values()) - set(may_die):
        ready = wait(list(pipes), end - time.monotonic())
        if not ready:
            failures.append(f"ranks {sorted(pipes.values())} did not finish")
            break
        for pipe in ready:
            rank = pipes.pop(pipe)
            try:
                failure, results[rank] = pipe.recv()
            except EOFError:
                failure = None if rank in may_die else "it died"
            if failure:
                failures.append(f"rank {rank}: {failure}")
                end = min(end, time.monotonic() + 3)
    assert not failures, "\n".join(failures)
    return results
