"""The control plane: the embedded store, a real etcd cluster, their commands, and their losses."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
from base64 import b64encode

import pytest
from support import jobs
from support.elastic_jobs import TIMEOUT, await_applicants, checked_sum, die, found, serving
from support.jobs import patch
from support.scripts import finish, free_port, start

import hetccl
from hetccl.elastic.heartbeat_thread import HeartbeatThread
from hetccl.elastic.protocol.records import Heartbeat, MemberInfo, Status
from hetccl.elastic.store import server as embedded
from hetccl.elastic.store.client import PATH, StoreClient
from hetccl.elastic.store.membership_store import MembershipStore


def _post(port, path, body="{}"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as server:
        server.request("POST", path, body)
        response = server.getresponse()
        return response.status, response.read()


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    """Three members. Gives the URL, and each one's process by its port."""
    ports = [int(free_port()) for _ in range(6)]
    clients, peers = ports[:3], [f"http://127.0.0.1:{port}" for port in ports[3:]]
    cluster = ",".join(f"e{index}={peer}" for index, peer in enumerate(peers))
    processes = {}
    with contextlib.ExitStack() as cleanup:
        for index, (port, peer) in enumerate(zip(clients, peers, strict=True)):
            flags = {"name": f"e{index}", "data-dir": tmp_path_factory.mktemp("etcd")}
            flags |= {"initial-cluster": cluster, "initial-advertise-peer-urls": peer}
            flags |= {"listen-peer-urls": peer, "listen-client-urls": f"http://127.0.0.1:{port}"}
            flags["advertise-client-urls"] = flags["listen-client-urls"]
            command = ["etcd", *(f"--{flag}={value}" for flag, value in flags.items())]
            environment = {"PATH": os.environ["PATH"], "ETCD_UNSUPPORTED_ARCH": "arm64"}
            process = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
            processes[port] = cleanup.enter_context(process)
            cleanup.callback(process.kill)
        _leader(clients)
        yield "etcd://" + ",".join(f"127.0.0.1:{port}" for port in clients), processes


def _leader(ports):
    """Once there is one. A busy machine may hold an election at any time."""
    leaders = []

    def find():
        for port in ports:
            with contextlib.suppress(OSError, KeyError, ValueError):
                status = json.loads(_post(port, "/v3/maintenance/status")[1])
                leaders.extend([port] * (status["leader"] == status["header"]["member_id"]))
        return leaders

    jobs.until(find)
    return leaders[0]


@pytest.mark.parametrize("kind", ["embedded", "etcd"])
def test_both_stores_answer_alike(url, etcd, kind):
    address = url if kind == "embedded" else etcd[0]
    store, neighbour = StoreClient(f"{address}/a", 30), StoreClient(f"{address}/ab", 30)
    assert neighbour.read({"x": b"other"})["x"].value == b"other" and store.read({}) == {}
    store.swap("view", 0, b"\xfffirst", [])
    store.swap("view", 0, b"too late", [])
    view = store.read({"note": b"n"})["view"]
    assert view.value == b"\xfffirst"
    store.swap("view", view.revision + 1, b"stale", ["note"])
    assert set(store.read({})) == {"view", "note"}
    store.swap("view", view.revision, b"second", ["note", "absent"])
    assert {key: entry.value for key, entry in store.read({}).items()} == {"view": b"second"}


def _lose_the_leader(job, url, leader):
    if job.rank == 3:
        job.await_signal("room")
        return [checked_sum(hetccl.ElasticGroup(url, timeout=TIMEOUT))]
    group = found(job, url, 3)
    outcomes = [checked_sum(group)]
    job.meet("summed", range(3))
    if job.rank == 0:
        os.kill(leader, signal.SIGKILL)
        die()
    outcomes.append(checked_sum(group))
    job.signal("room")
    await_applicants(job, group)
    return [*outcomes, checked_sum(group)]


def test_the_etcd_leader_and_rank_0_die_together(etcd):
    _, processes = etcd
    leader = _leader(processes)
    ports = sorted(processes, key=lambda port: port != leader)  # So that all are using it.
    url = "etcd://" + ",".join(f"127.0.0.1:{port}" for port in ports)
    logs = jobs.run("nvidia:2,amd:2", _lose_the_leader, url, processes[leader].pid, may_die=[0])
    assert logs[1] == logs[2] == [((0, 1, 2), 0, 0), ((1, 2), 1, 1), ((1, 2, 3), 2, 2)]
    assert logs[3] == logs[1][2:] and processes[leader].wait(30) == -signal.SIGKILL


def _outlive_the_store(job, port):
    url = f"tcp://127.0.0.1:{port}"
    if job.rank == 2:  # It serves the store: late, and not for long.
        job.await_signal("knocked")
        with serving(int(port)):
            job.meet("founded")
        return die()
    exchange = HeartbeatThread._exchange
    patch(
        HeartbeatThread,
        "_exchange",
        lambda heartbeat_thread: (exchange(heartbeat_thread), job.signal("knocked")),
    )
    group = found(job, url, 2)
    job.meet("founded")
    heartbeat_thread, member = group._session._heartbeat_thread, group._session.member
    jobs.until(lambda: heartbeat_thread.problem)
    outcomes = [checked_sum(group) for _ in range(20)]
    job.meet("summed", range(2))
    if job.rank == 1:
        return group.close()
    patch(member, "timeouts", member.timeouts._replace(timeout=1))
    with pytest.raises(hetccl.DeadlineError, match=f"store was not to be had.*127.0.0.1:{port}"):
        group.barrier()
    return outcomes


def test_the_store_may_come_late_and_is_needed_only_for_a_change():
    outcomes = jobs.run("cpu:3", _outlive_the_store, free_port(), may_die=[2])[0]
    assert outcomes == [((0, 1), 0, step) for step in range(20)]


def _count_writes(job, url):
    group, read, writes = found(job, url), StoreClient.read, []
    patch(StoreClient, "read", lambda store, after: (writes.extend(after), read(store, after))[1])
    start_time = os.times().elapsed
    for _ in range(300):
        group.barrier()
    return len(writes), (
        os.times().elapsed - start_time
    ) / group._session.member.timeouts.heartbeat_interval


def test_collectives_write_nothing_to_the_store(url):
    assert all(writes <= beats + 2 for writes, beats in jobs.run("cpu:2", _count_writes, url))


def _run_and_vanish(job, url, timeout):
    group = found(job, url, timeout=timeout)
    return group.id, checked_sum(group)


def test_a_restarted_job_starts_clean_among_the_old_ones_records(url):
    for size in (3, 2):
        results = jobs.run(f"cpu:{size}", _run_and_vanish, url, 20)
        assert results == [(rank, (tuple(range(size)), 0, 0)) for rank in range(size)]


def _wait_alone(job, url):
    with pytest.raises(hetccl.DeadlineError, match=r"2 ranks did not gather|not to be had"):
        hetccl.ElasticGroup(url, initial_ranks=2, timeout=1)


def test_too_few_founders(url):
    jobs.run("cpu", _wait_alone, url)


def test_the_embedded_store_refuses_what_is_not_a_transaction(url):
    port = int(url.rpartition(":")[2])
    bodies = ("{", "[]", '{"success": [{"request_txn": {"key": ""}}]}')
    assert [_post(port, PATH, body)[0] for body in bodies] == [400] * 3
    assert _post(port, "/health")[0] == 404 and StoreClient(url, 30).read({}) == {}


def _put(url, key, value="eA=="):
    put = {"request_put": {"key": b64encode(b"hetccl/default/" + key).decode(), "value": value}}
    return _post(int(url.rpartition(":")[2]), PATH, json.dumps({"success": [put]}))[0]


def test_a_heartbeat_is_small_and_yet_whole_again_at_once_after_it_was_forgotten(url):
    heartbeat = Heartbeat(
        MemberInfo("a", "a", peer_info=os.urandom(4000).hex()), "terms", Status.OUT
    )
    store, own = StoreClient(url, 30), MembershipStore(StoreClient(url, 30), "")
    own.read(heartbeat)
    before = store.read({})
    own.read(heartbeat := heartbeat._replace(timestamp=1.0))
    written = [entry.value for key, entry in store.read({}).items() if entry != before[key]]
    assert 0 < sum(map(len, written)) < 300

    store.swap("other", 0, b"", list(before))
    assert own.read(heartbeat) == (None, {"a": heartbeat})


def test_malformed_entries_are_skipped(url):
    store, heartbeat = StoreClient(url, 30), Heartbeat(MemberInfo("a", "a"), "terms", Status.OUT)
    membership = MembershipStore(store, "")
    assert [_put(url, b"\xff"), _put(url, b"k", "a"), _put(url, b"k", 7)] == [200, 400, 400]
    store.read(
        {"notes/b": b"\xff", "notes/c": membership._sign([1]), "notes/d": membership._sign(1)}
    )
    assert membership.read(heartbeat) == (None, {"a": heartbeat})
    store.read({"view": membership._sign(heartbeat)})
    with pytest.raises(hetccl.MismatchError, match="damaged"):
        membership.read()


@pytest.mark.parametrize(
    ("writes", "reason"),
    [
        (dict.fromkeys(map(str, range(128)), b""), "at most 128 operations"),
        (dict.fromkeys("abcd", b""), "is full"),
        ({"a": b"new", "b": bytes(400)}, "is full"),
    ],
)
def test_a_request_past_a_limit_changes_nothing(url, monkeypatch, writes, reason):
    monkeypatch.setattr(embedded, "_MAX_KEYS", 3)
    monkeypatch.setattr(embedded, "_MAX_STORED", 1000)
    store = StoreClient(url, 30)
    before = store.read({"a": b"old", "z": bytes(400)})
    with pytest.raises(ConnectionError, match=reason):
        store.read(writes)
    assert store.read({}) == before
    store.swap("b", 0, bytes(400), ["z"])
    assert set(store.read({"c": b""})) == {"a", "b", "c"}


def test_an_answer_past_the_limit_is_a_failed_request(url, monkeypatch):
    monkeypatch.setattr("hetccl.elastic.store.client._MAX_ANSWERED", 1000)
    with pytest.raises(ConnectionError, match="keys take over"):
        StoreClient(url, 30).read({"a": bytes(1000)})


def test_connections_past_the_limit_are_refused_until_one_ends(monkeypatch):
    monkeypatch.setattr(embedded, "_MAX_CONNECTIONS", 1)

    def first_line():
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 30) as client:
            client.sendall(b"GET / HTTP/1.1\r\n\r\n")
            return client.recv(12)

    with serving() as url:
        with contextlib.closing(StoreClient(url, 30)) as store:
            store.read({})
            assert first_line() == b"HTTP/1.1 503"
            assert store.read({}) == {}
        jobs.until(lambda: first_line() != b"HTTP/1.1 503")


PROGRAM = """
import os, sys, numpy, hetccl
with hetccl.ElasticGroup(sys.argv[1]) as group:
    group.barrier()
    if group.id == 0:
        os._exit(1)
    result = group.all_reduce(numpy.array([group.id + 1.0]))
    print(result.value[0], result.contributors, flush=True)
    while True:
        group.barrier()
"""


def _command(*arguments):
    return finish(start(["-m", "hetccl.cli", *arguments]))[0]


def test_a_job_started_as_srun_does_with_the_store_and_status_commands():
    with contextlib.ExitStack() as cleanup:

        def launch(arguments, **settings):
            process = cleanup.enter_context(start(arguments, settings))
            cleanup.callback(process.kill)
            return process

        url = (
            launch(["-m", "hetccl.cli", "store", "--bind", "127.0.0.1:0"]).stdout.readline().strip()
        )
        assert "no job has formed" in _command("status", url).stdout
        assert "give a free port" in _command("store", "--bind", url.removeprefix("tcp://")).stderr
        _, *survivors = (
            launch(["-c", PROGRAM, url], SLURM_PROCID=str(rank), SLURM_STEP_NUM_TASKS="3", **own)
            for rank, own in enumerate(jobs.ranks_of("cpu:2@[red]a,amd:1@b"))
        )
        assert [process.stdout.readline() for process in survivors] == ["5.0 (1, 2)\n"] * 2
        shown = _command("status", url).stdout
        assert "epoch 1: 2 members" in shown and "after 1 collectives: member 0 died" in shown
        assert re.search(r"^1 +cpu +\[red\]a +in +\d+ +[\d.]+ s ago", shown, re.MULTILINE), shown
        assert re.search(r"^2 +amd \(emulated\) +b +in", shown, re.MULTILINE)
        for process in survivors:
            process.terminate()
        assert [process.wait(60) for process in survivors] == [0, 0]
    refused = _command("status", url)
    assert refused.returncode == 1 and "cannot reach the store" in refused.stderr


@pytest.fixture(scope="module")
def guarded_etcd(tmp_path_factory):
    """One member with TLS and a login. Gives its URL, and the settings that a client needs."""
    folder = tmp_path_factory.mktemp("guarded")
    quietly = {"cwd": folder, "check": True, "capture_output": True, "timeout": 60}
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=test"
    certify += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(certify.split(), **quietly)
    address, peer = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    command = (
        "etcd --cert-file cert.pem --key-file key.pem --client-cert-auth"
        " --trusted-ca-file cert.pem"
        f" --listen-client-urls https://{address} --advertise-client-urls https://{address}"
        f" --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --bcrypt-cost 4"
        f" --initial-cluster default={peer}"
    )
    environment = {"PATH": os.environ["PATH"], "ETCD_UNSUPPORTED_ARCH": "arm64"}
    files = {"CACERT": "cert.pem", "CERT": "cert.pem", "KEY": "key.pem"}
    settings = {f"HETCCL_ETCD_{name}": str(folder / file) for name, file in files.items()}
    with subprocess.Popen(
        command.split(), cwd=folder, env=environment, stderr=subprocess.DEVNULL
    ) as server:
        try:
            control = f"etcdctl --endpoints https://{address} --command-timeout 50s"
            control += " --dial-timeout 50s --cacert cert.pem --cert cert.pem --key key.pem"
            for words in (
                "user add root:root",
                "user grant-role root root",
                "role add jobs",
                "role grant-permission jobs --prefix readwrite hetccl/",
                "user add trainer:sécret",
                "user grant-role trainer jobs",
                "auth enable",
            ):
                subprocess.run(f"{control} {words}".split(), **quietly)
            yield f"etcds://{address}", settings | {"HETCCL_ETCD_USER": "trainer:sécret"}
        finally:
            server.kill()


def test_a_job_on_etcd_with_tls_and_a_login(guarded_etcd):
    url, settings = guarded_etcd
    ranks = [rank | settings for rank in jobs.ranks_of("cpu:2")]
    # The certificate lacks the first name, and so that server is passed over.
    url = f"{url.replace('127.0.0.1', 'localhost')},{url.removeprefix('etcds://')}"
    assert jobs.run(ranks, _run_and_vanish, url, 30) == [(id, ((0, 1), 0, 0)) for id in (0, 1)]


@pytest.mark.parametrize(
    ("wrong", "fix"),
    [
        ({"HETCCL_ETCD_PASSWORD": "other"}, "authentication failed.*HETCCL_ETCD_PASSWORD"),
        ({"HETCCL_ETCD_USER": ""}, "set HETCCL_ETCD_USER"),
        ({"HETCCL_ETCD_CACERT": ""}, "not trusted.*HETCCL_ETCD_CACERT"),
    ],
)
def test_wrong_credentials_are_refused_at_once(guarded_etcd, monkeypatch, wrong, fix):
    url, settings = guarded_etcd
    for name, value in (settings | wrong).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hetccl.MismatchError, match=fix):
        StoreClient(url, 30).read({})
