"""Rails that fail under a running job. Hosts are network namespaces."""

import contextlib
import os
import random
import signal
import subprocess
import threading
import time
from functools import partial

import numpy as np
import pytest
from harness.hosts import lay_rails
from support.definitions import data, reduced
from support.jobs import ranks_of, run, until

import hetccl
from hetccl.border.health import RailStatus
from hetccl.core import process
from hetccl.core.process import this_process

RESET = "meta l4proto tcp reject with tcp reset"
COUNT = 1_500_000


def fault(kind, hosts, nic):
    return hosts[0].unplugging(nic) if kind == "cut" else hosts[1].filtering(nic, kind)


def job_of(layout, **settings):
    ranks = ranks_of(layout)
    return [{**rank, "HETCCL_SOCKET_IFNAME": "rail", **settings} for rank in ranks]


def join(job, hosts):
    hosts[2 * job.rank // job.size].enter()
    comm = job.comm()
    sums_rightly(comm)
    job.meet("linked")
    return comm


def rails(nic=""):
    return [rail for rail in this_process().connections.reports() if rail.local_nic.startswith(nic)]


def sent(nic=""):
    return sum(rail.sent for rail in rails(nic))


def sums_rightly(comm, count=COUNT, midway=None):
    """Rank 0 calls `midway` once rail0 has taken some of the data."""
    before, work = sent("rail0"), comm.all_reduce(x := data(comm.rank, count), async_op=True)
    if midway and comm.rank == 0:
        until(lambda: sent("rail0") > before)
        midway()
    work.synchronize()
    assert (x == reduced(comm.size, count)).all()


def _one_of_two(job, hosts, kind):
    comm = join(job, hosts)
    with contextlib.ExitStack() as faults:
        sums_rightly(comm, 4 * COUNT, lambda: faults.enter_context(fault(kind, hosts, "rail0")))
        if job.rank == 0:
            until(lambda: any(rail.state is RailStatus.DOWN for rail in rails("rail0")))
        sums_rightly(comm)
        job.meet("survived")
    until(lambda: all(rail.state is not RailStatus.DOWN for rail in rails()))
    job.meet("back")
    before = sent("rail0")
    sums_rightly(comm)
    assert sent("rail0") > before and not any(rail.failures for rail in rails("rail1"))
    resent = sum(rail.resent for rail in rails("rail1"))
    job.meet("counted")
    return resent


@pytest.mark.parametrize(
    ("kind", "layout"), [("drop", "nvidia:2,amd:2"), (RESET, "cpu:2"), ("cut", "cpu:1,amd:1")]
)
def test_one_of_two_rails_fails_in_mid_collective_and_returns(two_hosts, kind, layout):
    lay_rails(two_hosts, [300, 300])
    assert sum(run(job_of(layout), _one_of_two, two_hosts, kind)) > 0


def _outages(job, hosts):
    comm = join(job, hosts)

    def outage(kind):
        with fault(kind, hosts, "rail0"):
            until(lambda: rails()[0].state is RailStatus.DOWN)
            until(lambda: "works again" not in rails()[0].reason)

    for kind in (RESET, "drop", "cut"):
        sums_rightly(comm, 3 * COUNT, partial(outage, kind))
    assert job.rank or rails()[0].failures >= 3
    job.meet("counted")


def test_the_only_rail_rides_out_short_outages(two_hosts):
    lay_rails(two_hosts, [300])
    run(job_of("cpu:2"), _outages, two_hosts)


def _storm(job, hosts):
    comm, sizes, over = join(job, hosts), random.Random(1), threading.Event()

    def rage():
        dice = random.Random(2)
        for _ in range(16):
            kind = dice.choice([RESET, RESET, "drop", "cut", "numgen random mod 10 == 0 drop"])
            with fault(kind, hosts, dice.choice(["rail0", "rail1"])):
                time.sleep(dice.uniform(0, 0.2))
        over.set()

    if job.rank == 0:
        threading.Thread(target=rage).start()
    stop = np.zeros(1)
    while not stop[0]:
        sums_rightly(comm, int(10 ** sizes.uniform(0, 6)))
        comm.all_reduce(stop := np.array([float(over.is_set())])).synchronize()
    failures = sum(rail.failures for rail in rails())
    job.meet("counted")
    return failures


def test_every_sum_is_right_through_a_storm_on_both_rails(two_hosts):
    lay_rails(two_hosts, [1000, 1000])
    assert sum(run(job_of("cpu:2,amd:2", HETCCL_OUTAGE_SECONDS="60"), _storm, two_hosts)) > 2


def _late_and_congested(job, hosts):
    comm = join(job, hosts)
    job.store.set(f"pid/{job.rank}", str(os.getpid()))

    def pause_the_peer():
        os.kill(pid := int(job.store.get("pid/1")), signal.SIGSTOP)
        time.sleep(2)
        os.kill(pid, signal.SIGCONT)

    sums_rightly(comm, 8 * COUNT, pause_the_peer)
    if job.rank == 0:  # A queue too short for one burst, as on a switch that is overrun.
        hosts[0].run("tc qdisc replace dev rail0 root tbf rate 100mbit burst 32k limit 100k")
    job.meet("congested")
    before = sent("rail0")
    for _ in range(3):
        sums_rightly(comm)
    assert not any(rail.failures or rail.state is RailStatus.DOWN for rail in rails())
    assert sent("rail0") > before
    job.meet("counted")


def test_a_paused_peer_and_congestion_put_no_rail_out(two_hosts):
    lay_rails(two_hosts, [500, 500])
    run(job_of("cpu:2"), _late_and_congested, two_hosts)


def _unequal(job, hosts):
    comm = join(job, hosts)
    for _ in range(2):
        sums_rightly(comm)
    share = sent("rail0") / sent()
    job.meet("counted")
    return share


def test_a_slow_rail_carries_less(two_hosts):
    lay_rails(two_hosts, [25, 200])
    assert all(0.02 < share < 0.3 for share in run(job_of("cpu:2"), _unequal, two_hosts))


def _found_later(job, hosts):
    with fault("drop", hosts, "rail1") if job.rank == 0 else contextlib.nullcontext():
        job.meet("down")
        comm = join(job, hosts)
        assert not rails("rail1")
        job.meet("counted")
    until(lambda: rails("rail1"))
    job.meet("found")
    sums_rightly(comm)
    assert sent("rail1")
    job.meet("counted again")


def test_a_rail_that_was_down_at_the_start_is_found(two_hosts):
    lay_rails(two_hosts, [1000, 1000])
    run(job_of("cpu:2"), _found_later, two_hosts)


def _no_path(job, hosts, kind):
    comm = join(job, hosts)
    with fault(kind, hosts, "rail0") if job.rank == 0 else contextlib.nullcontext():
        job.meet("broken")
        with pytest.raises(hetccl.PeerLostError, match=r"no path reaches it \(rail0 to rail0"):
            comm.all_reduce(np.ones(COUNT))
        job.meet("raised")


@pytest.mark.parametrize("kind", ["drop", RESET])
def test_a_peer_that_no_path_reaches_is_lost_on_every_rank(two_hosts, kind):
    lay_rails(two_hosts, [1000])
    run(job_of("nvidia:2,cpu:2", HETCCL_OUTAGE_SECONDS="0.5"), _no_path, two_hosts, kind)


def _killed(job, hosts):
    comm = join(job, hosts)
    before, work = sent(), comm.all_reduce(np.ones(4 * COUNT), async_op=True)
    if job.rank:
        until(lambda: sent() > before)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(hetccl.PeerLostError, match="rank 1 died"):
        work.synchronize()


def test_a_death_is_not_taken_for_an_outage(two_hosts):
    lay_rails(two_hosts, [300, 300])
    run(job_of("cpu:2", HETCCL_OUTAGE_SECONDS="3600"), _killed, two_hosts, may_die=[1])


def _a_rank_on_each_rail(job, hosts):
    os.environ["HETCCL_SOCKET_IFNAME"] = f"rail{job.rank % 2}"
    comm = join(job, hosts)

    def slow_rails_share():
        """Ranks are at different calls when the shares move, since none waits for the first two."""
        before, arrays = sent(), [data(job.rank, n) for n in (COUNT // 5, COUNT // 5, COUNT)]
        time.sleep(0.03 * job.rank)
        for work in [comm.all_reduce(x, async_op=True) for x in arrays]:
            work.synchronize()
        assert all((x == reduced(4, x.size)).all() for x in arrays)
        comm.all_reduce(bytes_sent := np.eye(2)[job.rank % 2] * (sent() - before)).synchronize()
        return bytes_sent[0] / bytes_sent.sum()

    assert slow_rails_share() == pytest.approx(0.5, abs=0.02)
    until(lambda: slow_rails_share() < 0.3)
    for host in hosts if job.rank == 0 else ():
        host.shape("rail0", 500)
    until(lambda: slow_rails_share() == pytest.approx(0.5, abs=0.02))
    job.meet("counted")


@pytest.mark.parametrize("layout", ["cpu:4", "nvidia:2,amd:2"])
def test_shares_move_to_the_rank_with_the_faster_rail_and_back(two_hosts, layout):
    lay_rails(two_hosts, [100, 500])
    run(job_of(layout), _a_rank_on_each_rail, two_hosts)


def _first_use(job, hosts):
    comm, x = join(job, hosts), np.arange(4) + 10 * job.rank
    with fault("cut", hosts, "rail0") if job.rank == 0 else contextlib.nullcontext():
        job.meet("cut")
        work = comm.all_to_all(out := np.zeros_like(x), x, async_op=True)
        job.meet("dialling")
        until(lambda: job.rank or rails()[0].state is RailStatus.DOWN)
    work.synchronize()
    assert out.tolist() == [job.rank + 10 * peer for peer in range(4)]


def test_a_link_that_is_first_needed_during_an_outage_waits_for_its_end(two_hosts):
    lay_rails(two_hosts, [1000])
    run(job_of("cpu:4"), _first_use, two_hosts)


def _exit_during_outage(job, hosts, rule, pauses):
    comm = join(job, hosts)
    if job.rank:
        job.await_signal("broken")
        # If a late acknowledgement has drawn a reset already, this ends only after the outage.
        work = comm.send(np.arange(5), 0, async_op=True)
        job.signal("sent")
        work.wait()
        if pauses:  # As on a host that is short of memory.
            subprocess.Popen(
                ["sh", "-c", "sleep 0.1; kill -STOP $PPID; sleep 1.5; kill -CONT $PPID"]
            )
        return process._shut_down()  # As at a normal exit.
    with hosts[0].filtering("rail0", rule):
        job.signal("broken")
        job.await_signal("sent")
        until(lambda: rails()[0].state is RailStatus.DOWN)
    comm.recv(x := np.zeros(5, int), 1)
    assert x.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("rule", "pauses"), [(RESET, True), ("drop", False)])
def test_a_rank_that_exits_during_an_outage_still_delivers(two_hosts, rule, pauses):
    lay_rails(two_hosts, [1000])
    run(job_of("cpu:2"), _exit_during_outage, two_hosts, rule, pauses)
