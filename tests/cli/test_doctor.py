"""`hetccl doctor` on hosts with no working RDMA. tests/rdma has it on real verbs."""

import json
import os
import re
import resource
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
from harness.hosts import cable
from support.commands import hetccl_command, in_one_job
from support.jobs import patch
from support.sysfs import Sysfs

from hetccl.bootstrap import rendezvous
from hetccl.cli import processes, rank_layout
from hetccl.cli.doctor import checks, rail_check

EMULATED = {"HETCCL_VENDOR": "amd", "HETCCL_EMULATE": "1"}


def doctor(tmp_path, arguments="", **settings):
    return hetccl_command(f"doctor {arguments}", settings, prepare=Sysfs(tmp_path).use)[0]


def test_a_plain_host_is_healthy(tmp_path):
    status, output = doctor(tmp_path, "--strict", **EMULATED)
    assert status == 0 and output.endswith("Healthy. Failures: 0. Warnings: 0.\n")
    assert re.search(r"vendor: amd \(emulated\), with emulated RCCL \d", output)
    assert "RDMA: there is no RDMA NIC" in output


def test_each_failure_names_its_fix(tmp_path):
    Sysfs(tmp_path).port("mlx5_0", state="1: DOWN")
    missing = {"HETCCL_VENDOR": "nvidia", "HETCCL_NCCL_LIBRARY": str(tmp_path / "none.so")}
    status, output = doctor(tmp_path, "--json", **missing)
    document = json.loads(output)
    assert (status, document["format"], document["healthy"], document["failures"]) == (
        1,
        1,
        False,
        2,
    )
    fixes = {
        f["subject"]: f["fix"] for f in document["ranks"][0]["findings"] if f["level"] == "fail"
    }
    assert "HETCCL_NCCL_LIBRARY" in fixes["nvidia"] and "cable" in fixes["mlx5_0:1"]


def _with_errors_coming(root, **counts):
    Sysfs(root).use()
    patch(checks.RailTester, "run", lambda *_: Sysfs(root).counters("mlx5_0", **counts) or [])


@pytest.mark.parametrize(
    ("counts", "level", "text"),
    [
        ({"port_xmit_discards": 9}, "ok", "link_downed 2, port_xmit_discards 9, packet_seq_err 7"),
        ({"symbol_error": 5}, "warn", "packet_seq_err 7; symbol_error rose during the tests"),
    ],
)
def test_a_ports_counters_are_shown_and_fresh_errors_are_a_warning(tmp_path, counts, level, text):
    (sysfs := Sysfs(tmp_path)).port("mlx5_0")
    sysfs.counters("mlx5_0", link_downed=2, symbol_error=0, port_rcv_errors="N/A (no PMA)")
    sysfs.counters("mlx5_0", "hw_counters", packet_seq_err=7)
    prepare = partial(_with_errors_coming, tmp_path, **counts)
    ((_, output),) = hetccl_command("doctor --json", {"HETCCL_TRANSPORT": "tcp"}, prepare=prepare)
    last = json.loads(output)["ranks"][0]["findings"][-1]
    assert (last["subject"], last["level"]) == ("counters of mlx5_0:1", level)
    assert last["text"].endswith(text)


def _without_headers(root):
    Sysfs(root).use()
    sys.modules["hetccl.engine._verbs"] = None


def test_a_build_without_rdma_fails_on_a_host_that_has_it(tmp_path):
    Sysfs(tmp_path).port("mlx5_0")
    prepare = partial(_without_headers, tmp_path)
    ((status, output),) = hetccl_command("doctor", prepare=prepare)
    assert status == 1 and "Fix: install libibverbs-dev" in output
    assert hetccl_command("doctor", {"HETCCL_TRANSPORT": "tcp"}, prepare=prepare)[0][0] == 0


def test_insisting_on_rdma_without_it_fails(tmp_path):
    status, output = doctor(tmp_path, HETCCL_TRANSPORT="rdma")
    assert status == 1 and "Fix: set HETCCL_TRANSPORT to auto" in output


def _stick():
    def in_children(jobs, seconds, real=processes.in_children):
        return real(jobs, None if jobs == [rank_layout.count_devices] else seconds)

    patch(processes, "in_children", in_children)
    patch(checks, "examine", lambda *_: signal.pause())


def test_a_stuck_device_is_a_finding():
    ((status, output),) = hetccl_command("doctor --json -T 1", prepare=_stick)
    (finding,) = json.loads(output)["ranks"][0]["findings"]
    assert status == 1 and "no answer after 1 s" in finding["text"]


def test_a_bad_setting_is_a_usage_error(tmp_path):
    assert doctor(tmp_path, HETCCL_TRANSPORT="pigeon") == (2, "")


def _with_rail_tests_of_an_hour():
    waited = []
    clock = SimpleNamespace(sleep=time.sleep, monotonic=lambda: time.monotonic() + sum(waited))
    patch(rendezvous, "time", clock)
    patch(checks.RailTester, "run", lambda *_: waited.append(3600) or [])


def test_in_a_job_one_rank_reports_for_all_however_long_the_rail_tests_take():
    ranks = in_one_job([{}, {}])
    (status, output), other = hetccl_command(
        "doctor --json", *ranks, prepare=_with_rail_tests_of_an_hour
    )
    assert (status, other) == (0, (0, ""))
    assert [rank["rank"] for rank in json.loads(output)["ranks"]] == [0, 1]


def _held_up():
    patch(rail_check, "_TEST_SECONDS", 0)


def test_a_rail_test_whose_time_is_up_before_it_starts_still_sends():
    ranks = in_one_job([{"HETCCL_HOSTID": name} for name in "ab"])
    (status, output), _ = hetccl_command("doctor", *ranks, prepare=_held_up)
    assert status == 0 and "TCP rail" in output


def _enter(hosts):
    hosts[int(os.environ["RANK"])].enter()


def test_each_tcp_rail_between_hosts_is_measured(two_hosts):
    a, b = two_hosts
    for index in range(2):
        cable(a, f"eth{index}", b, f"eth{index}", (f"10.77.{index}.1/24", f"10.77.{index}.2/24"))
    a.shape("eth1", 100)
    common = {"MASTER_ADDR": "10.77.0.1", "HETCCL_SOCKET_IFNAME": "eth"}
    ranks = in_one_job([{**common, "HETCCL_HOSTID": name} for name in "ab"])
    (status, output), _ = hetccl_command(
        "doctor --json", *ranks, prepare=partial(_enter, two_hosts)
    )
    found = {each["subject"]: each for each in json.loads(output)["ranks"][0]["findings"]}
    assert status == 0 and found["TCP rail eth0 to eth0 on b"]["gbps"] > 0
    slow = found["TCP rail eth1 to eth1 on b"]
    assert 0 < slow["gbps"] < 0.2 and slow["level"] == "warn"
    assert "far below the NICs' 10" in slow["text"]


def test_an_mtu_black_hole_and_a_one_way_firewall_are_warnings(two_hosts):
    a, b = two_hosts
    for index in range(2):
        cable(a, f"eth{index}", b, f"eth{index}", (f"10.77.{index}.1/24", f"10.77.{index}.2/24"))
    common = {"MASTER_ADDR": "10.77.0.1", "HETCCL_SOCKET_IFNAME": "eth"}
    for nic, rule, words in (
        ("eth1", "meta length > 1500 drop", r"MTU from eth1 to 10.77.1.\d on .*drops those of"),
        ("eth*", "tcp flags syn / syn,ack reject with tcp reset", "TCP to b"),
    ):
        ranks = in_one_job([{**common, "HETCCL_HOSTID": name} for name in "ab"])
        with b.filtering(nic, rule):
            (status, output), _ = hetccl_command(
                "doctor", *ranks, prepare=partial(_enter, two_hosts)
            )
        assert status == 0 and re.search(f"warn.*{words}", output, re.IGNORECASE), output


def _with_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))


def test_a_low_limit_is_a_warning():
    ((status, output),) = hetccl_command("doctor", prepare=_with_few_files)
    assert status == 0 and "may have 1024 open files" in output
