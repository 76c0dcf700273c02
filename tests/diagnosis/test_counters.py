"""The counters: from the API, from Prometheus's endpoint and in `hetccl status`."""

import os
import re
import socket
import sys
import threading
import urllib.request

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from asked import command, diagnose, live
from prometheus_client.parser import text_string_to_metric_families
from support.jobs import CONTEXT, ranks_of, run, until
from support.scripts import LOOPBACK, free_port

import hetccl
from hetccl.elastic.store.server import Server
from hetccl.settings import Settings

MIB = 1 << 20
ODD_HOST = '[red]a"b\\c\nd'


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    (found,) = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
    return found.value


def _counts(job):
    os.environ["HETCCL_METRICS"] = port = free_port()
    comm, x = job.comm(), np.ones(MIB, "float32")
    for _ in range(3):
        comm.all_reduce(x)
    comm.all_gather(np.ones(20), np.ones(10))
    comm.all_to_all(np.ones(6), np.ones(6))
    comm.recv(x, 0) if job.rank else comm.send(x, 1)
    with comm.subgroup([1, 0]) as doomed:
        doomed.all_reduce(x[:5])
        assert doomed.counters()["rails"][0]["peer"] == job.rank
        job.meet("reduced")
        doomed.abort()
        with pytest.raises(hetccl.PeerLostError):
            doomed.all_reduce(x[:5])

    counters = comm.counters()
    assert {name: (c["calls"], c["bytes"]) for name, c in counters["collectives"].items()} == {
        "all_reduce": (3, 12 * MIB),
        "all_gather": (1, 160),
        "all_to_all": (1, 48),
        "recv" if job.rank else "send": (1, 4 * MIB),
        "barrier": (1, 0),
    }
    assert 0 < counters["collectives"]["all_reduce"]["seconds"] < 60
    (rail,) = counters["rails"]
    assert (rail["peer"], rail["transport"], rail["state"]) == (1 - job.rank, "tcp", "up")
    assert rail["sent"] == pytest.approx((16 - 4 * job.rank) * MIB, rel=0.1)

    samples, reduces = scrape(port), {"collective": "all_reduce", "rank": str(job.rank)}
    assert value(samples, "hetccl_collective_calls_total", **reduces) == 4  # A closed group's too.
    assert value(samples, "hetccl_collective_bytes_total", **reduces) == 12 * MIB + 20
    assert value(samples, "hetccl_collective_failures_total", **reduces) == (job.vendor == "cpu")
    host = "b" if job.rank == 0 else ODD_HOST
    assert value(samples, "hetccl_rail_sent_bytes_total", host=host) >= rail["sent"]
    assert [value(samples, "hetccl_rail_state", state=s) for s in ("up", "down")] == [1, 0]
    listeners = [c.laddr for c in psutil.Process().net_connections() if c.laddr.port == int(port)]
    assert {address.ip for address in listeners} == {"127.0.0.1"}

    job.meet("counted")
    if job.rank:
        status, shown = command("status", live(job))
        assert status == 0 and '[red]a"b\\c' in shown, shown
        assert re.search(r"^1 +amd \(emulated\) +b +\d+ +9 +between calls", shown, re.M), shown
        assert re.search(r"^all_reduce +8 +1 +24 MiB +[\d.]+ ms", shown, re.M), shown
        assert re.search(r"^b lo .* tcp +1[012](\.\d+)? MiB .* up", shown, re.M), shown
    job.meet("shown")


def test_counters_by_collective_and_by_rail():
    run(ranks_of(f"cpu@{ODD_HOST},amd@b"), _counts)


def _unasked(job, folder):
    os.chdir(folder)
    job.init_torch()
    dist.broadcast(torch.ones(7), 0)
    assert dist.group.WORLD.counters()["collectives"]["broadcast"]["bytes"] == 28
    assert not [name for name in sys.modules if name == "hetccl.diagnosis.metrics"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        os.environ["HETCCL_METRICS"] = str(taken.getsockname()[1])
        with pytest.raises(hetccl.UsageError, match="cannot serve metrics on port"):
            job.comm()


def test_torch_has_counters_and_nothing_is_served_or_written_unasked(tmp_path):
    run("cpu", _unasked, tmp_path)
    assert not [*tmp_path.iterdir()]


def test_where_metrics_are_served(monkeypatch):
    monkeypatch.setenv("HETCCL_VENDOR", "cpu")
    monkeypatch.setenv("LOCAL_RANK", "3")
    for text, place in [("9400", ("127.0.0.1", 9403)), ("[::1]:80", ("::1", 83)), ("", None)]:
        monkeypatch.setenv("HETCCL_METRICS", text)
        assert Settings.from_env().metrics == place
    for text in ("yes", "0", "host:", "70000"):
        monkeypatch.setenv("HETCCL_METRICS", text)
        with pytest.raises(hetccl.UsageError, match="set it to PORT"):
            Settings.from_env()


def _elastic(job, url):
    with hetccl.ElasticGroup(url, initial_ranks=2) as group:
        group.all_reduce(np.ones(5))
        assert group.counters()["collectives"]["all_reduce"]["bytes"] == 40
        job.meet("reduced")
        if group.id == 1:
            assert re.search(r"^all_reduce +2 +0 +80 B\b", command("status", url)[1], re.M)
            while (found := diagnose(url, "--patience", 0))[0] == "healthy":
                pass  # Until the other has come to its call.
            assert found[:2] == ("absent", [1]) and "MainThread:" in found[2], found
        group.barrier()


def test_an_elastic_job():
    with Server("127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            run("cpu:2", _elastic, f"tcp://127.0.0.1:{server.server_address[1]}")
        finally:
            server.shutdown()


STUCK = """
import pathlib, time, torch, torch.distributed as dist
dist.init_process_group("hetccl")
def read_the_data():
    pathlib.Path(__file__).with_name("stuck").touch(), time.sleep(3600)
read_the_data() if dist.get_rank() else dist.all_reduce(torch.ones(3))
"""


def _torchrun(port, script):
    from torch.distributed.run import main

    os.environ.update(LOOPBACK, HETCCL_VENDOR="cpu")
    main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", str(script)])


def test_a_job_under_torchrun_is_found_by_its_pid_or_its_store(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (script := tmp_path / "stuck.py").write_text(STUCK)
    (torchrun := CONTEXT.Process(target=_torchrun, args=(port := free_port(), script))).start()
    try:
        until(lambda: (tmp_path / "stuck").exists() or not torchrun.is_alive())
        while "all_reduce" not in command("status", f"127.0.0.1:{port}")[1]:
            assert torchrun.is_alive()
        finding, ranks, said = diagnose(torchrun.pid, "--patience", 0)
    finally:
        torchrun.terminate()
        torchrun.join()
    assert (finding, ranks) == ("absent", [1]) and "line 5, in read_the_data" in said, said
    status, said = command("diagnose", f"127.0.0.1:{port}")
    assert status == 1 and "cannot reach the store" in said, said
