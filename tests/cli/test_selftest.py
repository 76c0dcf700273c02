"""`hetccl selftest`."""

import json
import os
import socket
import time
from functools import partial

import psutil
import pytest
from support.commands import in_one_job, outcomes
from support.jobs import patch, ranks_of

from hetccl.cli.selftest import checks
from hetccl.cli.selftest.privacy import without_hosts
from hetccl.communicator import Communicator

TOKEN = "a-token-that-nobody-may-see"


def test_a_job_of_two_hosts_passes_and_its_report_gives_nothing_away(tmp_path):
    path = tmp_path / "report.json"
    ranks = [
        {**rank, "HETCCL_TOKEN": TOKEN, "HETCCL_HOSTID": f"private-{rank['HETCCL_VENDOR']}"}
        for rank in ranks_of("nvidia:2,amd:1")
    ]
    ended = outcomes(f"selftest --size 1M --output {path}", *in_one_job(ranks))
    assert [each.returncode for each in ended] == [0] * 3, ended
    assert ended[0].stdout.count("ok  ") == len(checks.CHECKS) and "EMULATED" in ended[0].stdout
    report = json.loads(text := path.read_text())
    assert (report["version"], report["passed"], report["emulated"]) == (1, True, True)
    assert "<host 0>" in text and "busbw" in text
    for private in (TOKEN, "private-", "127.0.0.1", f'"{socket.gethostname()}"'):
        assert private not in text


def _break_the_hardware():
    def leak(rank):
        """Leaks"""
        raise OSError(f"{TOKEN} was refused by 10.1.2.3:80")

    def stick(rank):
        """Sticks"""
        time.sleep(600)

    patch(checks, "CHECKS", [checks.ordering, leak, stick, checks.compression, checks.training])
    real = Communicator.all_reduce
    patch(
        Communicator,
        "all_reduce",
        lambda comm, x, *a, **k: real(comm, x, *a, **k) if a or k else None,
    )


def test_a_wrong_sum_an_error_and_a_hang_each_fail_only_their_own_check(tmp_path):
    path = tmp_path / "report.json"
    command = f"selftest --vendors cpu:2 -T 5 --output {path}"
    (outcome,) = outcomes(command, {"HETCCL_TOKEN": TOKEN}, prepare=_break_the_hardware)
    assert outcome.returncode == 1 and "stale or wrong" in outcome.stdout, outcome
    found = json.loads(path.read_text())["checks"]
    assert [each["passed"] for each in found] == [False, False, False, True, True]
    assert "skip   Sums that cross" in outcome.stdout
    assert found[1]["ranks"][0]["error"] == "OSError: <secret> was refused by <address>:80"
    assert "no answer after 10 s" in found[2]["ranks"][0]["error"]


def _fail_on_rank_1():
    def fail(rank):
        """Fails"""
        if rank.number == 1:
            raise OSError("a bad cable")

    patch(checks, "CHECKS", [fail])


@pytest.mark.parametrize("launched", [False, True])
def test_only_the_rank_that_fails_a_check_is_blamed(tmp_path, launched):
    path = tmp_path / "report.json"
    ranks, vendors = (in_one_job([{}, {}]), "") if launched else ([{}], "--vendors cpu:2")
    ended = outcomes(f"selftest {vendors} -T 10 --output {path}", *ranks, prepare=_fail_on_rank_1)
    assert [(each.returncode, each.stderr) for each in ended] == [(1, "")] * len(ranks)
    (found,) = json.loads(path.read_text())["checks"]
    assert found["ranks"] == [{"rank": 1, "error": "OSError: a bad cable"}]


def _log_new_threads_at_each_fork(path):
    def log():
        with path.open("a") as file:
            print(psutil.Process().num_threads() - before, file=file)

    before = psutil.Process().num_threads()
    os.register_at_fork(before=log)
    patch(checks, "CHECKS", [checks.ordering])


@pytest.mark.parametrize("launched", [False, True])
def test_no_thread_runs_while_the_ranks_are_forked(tmp_path, launched):
    """A store's thread takes glibc's resolver lock, and a child that inherits it held hangs."""
    log = tmp_path / "threads"
    ranks, vendors = (in_one_job([{}, {}]), "") if launched else ([{}], "--vendors cpu:2")
    command = f"selftest {vendors} --output {tmp_path / 'report.json'}"
    ended = outcomes(command, *ranks, prepare=partial(_log_new_threads_at_each_fork, log))
    assert [each.returncode for each in ended] == [0] * len(ranks), ended
    assert max(map(int, log.read_text().split())) <= 0


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        rank = in_one_job([{}, {}])[0] | {"MASTER_PORT": port}
        (outcome,) = outcomes(f"selftest -T 5 --output {tmp_path / 'report.json'}", rank)
    assert outcome.returncode and f"cannot serve the store at 127.0.0.1:{port}" in outcome.stderr


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("n1 and n10.corp.example.com, n2.", "<host 0> and <host 1>, <host 2>."),
        ("[fe80::1]:5 or fd00::12:29500", "[<address>]:5 or <address>"),
        ("eth0:10.1.2.3 or 2001:db8:0:1:2:3:4:5.", "eth0:<address> or <address>."),
        ("0000:3b:00.0, mlx5_0:1, std::bad_alloc", "0000:3b:00.0, mlx5_0:1, std::bad_alloc"),
    ],
)
def test_hosts_and_addresses_are_hidden_and_nothing_else(text, want):
    assert without_hosts([text], ["n1", "n10", "n2.example.com"]) == [want]
