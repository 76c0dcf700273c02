"""Paths that damage or drop packets, firewalls, and low limits. Hosts are network namespaces."""

import contextlib
import resource
import socket

import psutil
import pytest
from harness.hosts import lay_rails
from support.definitions import check_reductions, data, reduced
from support.jobs import ranks_of, run

import hetccl
from hetccl.core.process import this_process

COUNT = 1 << 20
# nftables mends the TCP checksum, as a middlebox would. The offset is past any headers.
DAMAGE = "meta l4proto tcp meta length > 2000 numgen inc mod 23 == 5 @ih,8000,16 set 0x5a5a"
JUMBO_FRAMES_VANISH = "meta length > 1500 drop"


def on_rails(**settings):
    return [rank | {"HETCCL_SOCKET_IFNAME": "rail", **settings} for rank in ranks_of("cpu@a,cpu@b")]


def rails():
    return this_process().connections.reports()


def _damaged(job, hosts):
    hosts[job.rank].enter()
    comm = job.comm()
    check_reductions(comm, COUNT)
    job.meet("linked")
    with hosts[1].filtering("rail0", DAMAGE) if job.rank else contextlib.nullcontext():
        wrong = 0
        for _ in range(6):
            comm.all_reduce(x := data(job.rank, COUNT))
            wrong += int((x != reduced(2, COUNT)).sum())
    corrupted = {rail.local_nic: rail.corrupted for rail in rails()}
    job.meet("counted")
    return wrong, corrupted


def test_a_damaged_frame_is_sent_again_and_counted_against_its_rail(two_hosts):
    lay_rails(two_hosts, [1000, 1000])
    (wrong, _), (also_wrong, corrupted) = run(on_rails(), _damaged, two_hosts)
    assert wrong == also_wrong == corrupted["rail1"] == 0 < corrupted["rail0"]
    # So the damage is real, and the setting works.
    assert run(on_rails(HETCCL_CHECKSUMS="0"), _damaged, two_hosts)[1][0] > 0


def _sums(job, hosts):
    hosts[job.rank].enter()
    try:
        check_reductions(job.comm(timeout=3600), COUNT)
    except hetccl.HetcclError as error:
        return str(error)
    used = [rail.local_nic for rail in rails() if rail.sent]
    connections = psutil.Process().net_connections("tcp")
    job.meet("counted")
    return used, len(connections)


def test_an_mtu_black_hole_is_a_bad_rail(two_hosts):
    lay_rails(two_hosts, [1000, 1000])
    with two_hosts[1].filtering("rail0", JUMBO_FRAMES_VANISH):
        assert [used for used, _ in run(on_rails(), _sums, two_hosts)] == [["rail1"]] * 2
        only = on_rails(HETCCL_SOCKET_IFNAME="rail0", HETCCL_OUTAGE_SECONDS="4")
        for error in run(only, _sums, two_hosts):
            assert "give both NICs an MTU" in error and "died" not in error


@pytest.mark.parametrize("closed", [0, 1])
def test_a_link_opens_if_only_one_end_can_dial(two_hosts, closed):
    lay_rails(two_hosts, [1000])
    with two_hosts[closed].filtering("rail0", "tcp flags syn / syn,ack drop"):
        assert [used for used, _ in run(on_rails(), _sums, two_hosts)] == [["rail0"]] * 2


def test_a_link_over_eight_rails_takes_few_descriptors(two_hosts):
    lay_rails(two_hosts, [1000] * 8)
    for used, sockets in run(on_rails(HETCCL_NIC_GBPS="100"), _sums, two_hosts):
        assert len(used) == 8 and sockets <= 40


def _in_a_burst(job):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 4096))
    comm = job.comm()
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (4096, 4096)
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    with contextlib.ExitStack() as idle:
        for address in listening * 300:
            idle.enter_context(socket.create_connection(address, 60))
        job.meet("crowded")
        check_reductions(comm, 1000)


def test_a_burst_of_connections_is_no_death_and_the_soft_limit_is_raised():
    run("cpu@a,cpu@b,cpu@c", _in_a_burst)
