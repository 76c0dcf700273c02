import gc
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.definitions import data, reduced
from support.jobs import patch, ranks_of, run, until
from support.scripts import finish, start

import hetccl
from hetccl.bootstrap.rendezvous import Rendezvous
from hetccl.engine import pool
from hetccl.settings import Settings

UNDER_TSAN = "TSAN_OPTIONS" in os.environ  # Which shadows each resident page several times over.


def _restart(job):
    if job.rank == 0:  # An attempt that ends halfway, and then one that completes.
        with pytest.raises(hetccl.DeadlineError):
            job.comm(timeout=0.05)
    job.meet("halfway")
    for attempt in range(4):
        time.sleep(0.05 * ((job.rank + attempt) % 3))  # So that each rank is first, some time.
        comm = job.comm()
        comm.all_reduce(x := data(job.rank, 50) + attempt)
        assert (x == reduced(3, 50) + 3 * attempt).all()


def test_a_group_ignores_what_earlier_ones_left_in_the_store():
    run("cpu:2,amd:1", _restart)


def _untidy_restart(job):
    patch(
        Rendezvous, "clear_keys", lambda self: None
    )  # As if each job were killed just after it had started.
    _restart(job)


def test_a_group_ignores_the_full_roster_of_a_killed_job():
    run("cpu:2,amd:1", _untidy_restart)


def _churn(job):
    comm, me, x = job.comm(), psutil.Process(), np.ones(40_000)

    def use(groups):
        for _ in range(groups):
            with comm.subgroup(range(job.size)) as group:
                group.all_reduce(x, "max")
        comm.barrier()
        gc.collect()
        return me.num_fds(), me.num_threads(), me.memory_info().rss

    before, after = use(260), use(150)  # Bounded caches take about 5 MiB, and that long, to fill.
    comm.barrier()
    assert after[:2] == before[:2]
    assert UNDER_TSAN or after[2] - before[2] < 3 << 20


@pytest.mark.parametrize("layout", ["cpu:2", "nvidia:2,cpu:1"])
def test_hundreds_of_groups_leave_nothing_behind(layout):
    run(layout, _churn)


def _many_open_groups(job):
    comm, me, x = job.comm(), psutil.Process(), data(job.rank, 500_000)
    before, want = me.memory_info().rss, reduced(2, x.size)
    for group in [comm.subgroup([0, 1]) for _ in range(300)]:
        group.all_reduce(x, out=(out := np.empty_like(x)))
        assert (out == want).all()
    assert UNDER_TSAN or me.memory_info().rss - before < 100 * pool.MIB


def test_open_groups_share_one_pool():
    run("cpu:2", _many_open_groups)


def _idle(job):
    def activity():
        threads = (psutil.Process(thread.id) for thread in psutil.Process().threads())
        return sum(thread.num_ctx_switches().voluntary for thread in threads), time.process_time()

    def is_quiet():
        earlier, _ = activity()
        time.sleep(0.2)
        return activity()[0] - earlier < 2  # This thread's own sleep is one.

    job.comm().all_reduce(np.ones(100_000))
    until(is_quiet)  # The threads spin for a moment after a call.
    before = activity()
    time.sleep(1)
    wake_ups, seconds = np.subtract(activity(), before)
    job.meet("measured")
    assert wake_ups < 5
    assert seconds < 0.2  # A thread that spins never sleeps, and so never wakes.


@pytest.mark.skipif(UNDER_TSAN, reason="its own thread wakes ten times a second")
def test_an_idle_rank_does_not_wake():
    run("cpu:2,nvidia:2", _idle)


ENDS_ABRUPTLY = """
import gc, json, os, sys, torch, torch.distributed as dist
import hetccl.torch_backend

jobs = json.loads(sys.argv[1])
gc.freeze()
for path, ranks in jobs.items():  # Forks spare the imports, and end as any script does.
    for rank, settings in enumerate(ranks):
        if not os.fork():
            os.environ.update(settings)
            dist.init_process_group("hetccl", f"file://{path}", rank=rank, world_size=len(ranks))
            x = torch.ones(100_000)
            dist.all_reduce(x, async_op=True).get_future().wait()
            assert (x == len(ranks)).all()
            dist.irecv(torch.ones(1), (rank + 1) % len(ranks)).get_future()
            sys.exit()
print([os.wait()[1] for ranks in jobs.values() for _ in ranks])
"""


def test_a_script_may_end_without_destroying_its_group(tmp_path):
    jobs = {str(tmp_path / layout): ranks_of(layout) for layout in ("cpu:2", "nvidia:2,ascend:1")}
    (outcome,) = finish(start(["-c", ENDS_ABRUPTLY, json.dumps(jobs)]))
    assert outcome.stdout == "[0, 0, 0, 0, 0]\n", outcome.stderr
    assert "Traceback" not in outcome.stderr


def _cannot_start(job):
    words = (
        "HETCCL_VENDOR is 'intel'" if job.rank == 1 else "^rank 1 could not start: HETCCL_VENDOR"
    )
    job.meet("imported")
    with pytest.raises(hetccl.HetcclError, match=words):
        job.comm(timeout=3600)


def test_a_rank_that_cannot_start_tells_the_others():
    run(ranks_of("cpu,intel,cpu"), _cannot_start, deadline=30)


def _two_in_one(job):
    with ThreadPoolExecutor(2) as threads:
        attempts = [threads.submit(hetccl.Communicator, job.store, rank, 2) for rank in range(2)]
    assert all("in one process" in str(attempt.exception()) for attempt in attempts)


def test_two_ranks_in_one_process_are_refused():
    run("cpu:1", _two_in_one)


def _other_version(job):
    membership = sys.modules["hetccl.islands.peer_info"]
    patch(membership, "PROTOCOL", 70 + job.rank)
    patch(membership, "VERSION", f"7.{job.rank}")
    theirs, ours = (rf"7.{rank} \(protocol 7{rank}\)" for rank in (1 - job.rank, job.rank))
    words = f"rank {1 - job.rank} has hetccl {theirs}, and this rank {ours}"
    with pytest.raises(hetccl.MismatchError, match=words):
        job.comm()


def test_another_protocol_is_refused_by_name():
    run("cpu:2", _other_version)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("HETCCL_VENDOR", "intel", "one of nvidia, amd, ascend, cpu"),
        ("HETCCL_EMULATE", "maybe", "one of 0, 1"),
        ("HETCCL_EMULATE", "1", "needs HETCCL_VENDOR"),
        ("HETCCL_TRANSPORT", "udp", "one of auto, tcp, rdma"),
        ("HETCCL_DEBUG", "loud", "info, debug"),
        ("HETCCL_NIC_GBPS", "nan", "a number above 0"),
    ],
)
def test_a_bad_setting_gets_one_line_with_the_fix(monkeypatch, name, value, words):
    monkeypatch.setenv(name, value)
    with pytest.raises(hetccl.UsageError, match=f"^[^\n]*{name}[^\n]*{words}[^\n]*$"):
        Settings.from_env()


def test_from_env_outside_a_job():
    with pytest.raises(hetccl.UsageError, match="hetccl run, torchrun, srun or mpirun"):
        hetccl.Communicator.from_env()


BUSY_AT_EXIT = """
import asyncio
from hetccl.core.process import this_process

async def ask_for_ever(engine):
    while True:
        engine.connected(1)
        await asyncio.sleep(0)

this_process().connections.listener.run(ask_for_ever(this_process().engine))
"""


def test_the_links_thread_is_out_of_the_engine_when_the_interpreter_ends():
    (outcome,) = finish(start(["-c", BUSY_AT_EXIT], {"HETCCL_VENDOR": "cpu"}))
    assert (outcome.returncode, outcome.stderr) == (0, "")
