"""`hetccl run` on two machines that each have a real sshd."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import programs
from machines import NAMES, PIPES, ROOT, code_blocks
from support.example_runs import TEXT, losses
from support.jobs import DEADLINE, until

SSHD = """
HostKey {key}
AuthorizedKeysFile {key}.pub
StrictModes no
PidFile none
SetEnv HOME={home} OMP_NUM_THREADS=1
"""


@pytest.fixture(scope="module")
def cluster(machines):
    key, config = machines.folder / "key", machines.folder / "ssh_config"
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", key], check=True)
    known = machines.folder / "known_hosts"
    known.write_text(f"* {key.with_suffix('.pub').read_text()}")
    config.write_text(
        f"IdentityFile {key}\nUserKnownHostsFile {known}\nKexAlgorithms curve25519-sha256\n"
    )
    Path("/run/sshd").mkdir(exist_ok=True)
    for name in NAMES:
        home = machines.home(name)
        (home / "sshd_config").write_text(SSHD.format(key=key, home=home))
        (home / ".bashrc").write_text("printf 'a greeting with no newline'\n")
        machines.daemon(name, ["/usr/sbin/sshd", "-De", "-f", home / "sshd_config"])
        until(lambda host=machines.hosts[name]: ":22 " in host.run("ss -Hltn"))
    machines.settings["HETCCL_SSH"] = f"ssh -F {config}"
    machines.idle = {name: machines.pids(name) for name in NAMES}
    return machines


@pytest.fixture
def job(cluster, tmp_path):
    """Starts a script on both machines. After the test, nothing may be left on either."""

    def start(script, *options, arguments=(), hosts="nv01 slots=2\namd01\n"):
        (tmp_path / "script.py").write_text(f"import os, sys, time\n{PRELUDE}{script}")
        (tmp_path / "hosts").write_text(hosts)
        command = ["hetccl", "run", "--hostfile", "hosts", *options, "script.py", *arguments]
        process = cleanup.enter_context(cluster.start("login", command, cwd=tmp_path, **PIPES))
        cleanup.callback(process.kill)
        return process

    with contextlib.ExitStack() as cleanup:
        yield start
    until(lambda: is_idle(cluster))


PRELUDE = 'rank, restart = int(os.environ["RANK"]), os.environ.get("TORCHELASTIC_RESTART_COUNT")\n'


def is_idle(cluster, names=NAMES):
    return all(cluster.pids(name) <= cluster.idle[name] for name in names)


def finish(process):
    return programs.finish([process], DEADLINE)[0]


def read_until(stream, text, times=1):
    lines = []
    while sum(text in line for line in lines) < times:
        lines.append(stream.readline())
        assert lines[-1], lines
    return lines


def test_the_getting_started_page(cluster, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "book.txt").write_text(TEXT * 4)
    commands = code_blocks("guide/getting-started.md", "Run a job")
    assert len(commands) == 3
    commands[-1] = f"{commands[-1].strip()} --model tiny --length 16 --batch 4 --steps 3 --lr 0.01"
    _, doctor, training = outcomes = [
        cluster.run(["bash", "-c", command], {"HETCCL_EMULATE": "1"}, on="nv01", cwd=tmp_path)
        for command in commands
    ]
    assert [each.returncode for each in outcomes] == [0] * 3, outcomes
    assert doctor.stdout.startswith("Rank 0 on nv01\n") and "\nHealthy." in doctor.stdout
    assert "amd (emulated)" in doctor.stdout and "rail0 to rail0 on amd01" in doctor.stdout
    assert losses(training.stdout + training.stderr)
    assert (tmp_path / "llama-output/model/config.json").exists()


ARGUMENTS = ["", "a b", "$HOME", "${local_rank}", "$$", "';touch x;'", '"', "*", "\n", "--", "-h"]
ARGUMENTS += ["--nnodes=9", "--hostfile", "é\udcff", "\\"]
SHOW = """
import json, psutil
token = os.environ["HETCCL_TOKEN"]
shown = any(token in " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
names = ("WORLD_SIZE", "LOCAL_RANK", "HETCCL_REPLACE_NCCL", "HETCCL_VENDOR", "MINE", "HETCCL_TOKEN")
line = json.dumps([sys.argv[1:], shown, sys.executable, "x" * 9000, *map(os.environ.get, names)])
for part in (line[:9], line[9:]):
    print(part, end="", flush=True)
print("on stderr", file=sys.stderr)
"""


def test_arguments_and_settings_arrive_as_typed_and_lines_come_whole(cluster, job):
    hosts = "nv01 slots=2 type=A800\nroot@amd01 vendor=amd python=~/amd/env/bin/python\n"
    process = job(SHOW, "--emulate", "-x", "MINE=$x y", arguments=ARGUMENTS, hosts=hosts)
    outcome = finish(process)
    assert outcome.returncode == 0, outcome.stderr
    lines = dict(line.split("] ", 1) for line in sorted(outcome.stdout.splitlines()))
    assert list(lines) == ["[rank 0 on nv01", "[rank 1 on nv01", "[rank 2 on amd01"]
    seen = [json.loads(text) for text in lines.values()]
    pythons = [sys.executable] * 2 + [f"{cluster.home('amd01')}/amd/env/bin/python"]
    token = seen[0][-1]
    assert len(token) == 32 and seen == [
        [ARGUMENTS, False, python, "x" * 9000, "3", local, "1", vendor, "$x y", token]
        for python, local, vendor in zip(pythons, "010", ("cpu", "cpu", "amd"), strict=True)
    ]
    assert "[rank 2 on amd01] on stderr\n" in outcome.stderr


FAIL = """
import atexit, numpy, hetccl
with hetccl.Communicator.from_env() as comm:
    comm.all_reduce(x := numpy.full(1, rank + 1))
    print("attempt", restart, "sum", x[0])
    if rank == 1:
        atexit.register(time.sleep, 1)  # So those that miss it exit first.
        raise ValueError(f"bad batch {restart}")
    comm.barrier()
"""


def test_a_failed_job_restarts_and_the_first_cause_is_reported(job):
    outcome = finish(job(FAIL, "--max-restarts", "1", hosts="nv01\namd01\n"))
    said = [line for line in outcome.stderr.splitlines() if line.startswith("hetccl: rank")]
    assert outcome.returncode == 1 and said == [
        "hetccl: rank 1 on amd01 failed: ValueError: bad batch 0. Restarting the job (1 of 1)",
        "hetccl: rank 1 on amd01 failed: ValueError: bad batch 1",
    ], outcome.stderr
    assert sorted(re.findall(r"attempt (\d) sum 3", outcome.stdout)) == list("0011")


STUBBORN = """
import signal, subprocess
signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"asked to end\\n"))
subprocess.run("setsid sleep 1000 &", shell=True)
print("running")
time.sleep(1000)
"""


def test_ctrl_c_asks_and_a_second_one_kills_even_a_daemon(cluster, job):
    process = job(STUBBORN, "--grace", "1000")
    read_until(process.stdout, "running", 3)
    process.send_signal(signal.SIGINT)
    read_until(process.stdout, "asked to end", 3)
    process.send_signal(signal.SIGINT)
    assert process.wait(DEADLINE) == 130
    left = {pid for name in NAMES for pid in cluster.pids(name) - cluster.idle[name]}
    assert not {each.info["name"] for each in psutil.process_iter(["name"]) if each.pid in left} - {
        "sshd"
    }


def test_a_script_under_a_shell_gets_its_grace_even_while_nobody_reads(cluster, tmp_path):
    (tmp_path / "save.py").write_text(
        "import os, select, signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), open('saved', 'w')))\n"
        "while select.select([], [1], [], 1)[1]: os.write(1, b'x' * 999 + b'\\n')\n"
        "open('blocked', 'w')\n"
        "while True: time.sleep(0.1)\n"
    )
    command = ["hetccl", "run", "--hosts", "nv01", "--elastic", "--no-python", "bash", "-c"]
    with cluster.start("login", [*command, "python save.py; true"], cwd=tmp_path, **PIPES) as run:
        try:
            until((tmp_path / "blocked").exists)
            run.terminate()
            until((tmp_path / "saved").exists)
        finally:
            run.kill()
    until(lambda: is_idle(cluster))


def test_a_handled_exception_is_not_the_cause(job):
    script = """
import logging
try:
    raise TimeoutError("download")
except TimeoutError:
    logging.exception("retrying")
if rank:
    print("the loss is NaN", file=sys.stderr)
    sys.exit(3)
time.sleep(1000)
"""
    outcome = finish(job(script, hosts="nv01\namd01\n"))
    assert outcome.returncode == 3
    assert outcome.stderr.endswith("rank 1 on amd01 exited with status 3: the loss is NaN\n")


def test_an_elastic_job_waits_for_its_only_host(job, tmp_path):
    script = 'again = os.path.exists("again")\nprint("running")\ntime.sleep(0 if again else 1000)'
    process = job(script, "--elastic", hosts="amd01\n")
    read_until(process.stdout, "running")
    (client,) = psutil.Process(process.pid).children()
    (tmp_path / "again").touch()
    client.kill()
    outcome = finish(process)
    assert outcome.returncode == 0 and "running" in outcome.stdout, outcome.stderr


def test_a_host_that_is_cut_off_ends_the_job_on_both_sides(cluster, job):
    process = job(STUBBORN, "--grace", "0", "--silence", "3")
    read_until(process.stdout, "running", 3)
    started = [psutil.Process(pid) for pid in cluster.pids("amd01") - cluster.idle["amd01"]]
    servers = [each for each in started if each.name() == "sshd"]
    cluster.network.plug(1, False)
    try:
        outcome = finish(process)
        until(lambda: cluster.pids("amd01") <= cluster.idle["amd01"] | {p.pid for p in servers})
    finally:
        cluster.network.plug(1, True)
    assert outcome.returncode == 1 and "hetccl: the connection to amd01 was lost" in outcome.stderr


def test_nothing_outlives_a_launcher_that_is_killed(job):
    process = job(STUBBORN, "--grace", "0", "--elastic")
    read_until(process.stdout, "running", 3)
    process.kill()


def test_all_hosts_that_do_not_fit_are_named_before_any_rank_starts(job, tmp_path):
    script = "open('started', 'w')"
    outcome = finish(job(script, hosts="nv01 python=/bin/nothing\namd01 port=23\n"))
    assert outcome.returncode == 1
    assert "cannot start hetccl on nv01" in outcome.stderr and "No such file" in outcome.stderr
    assert re.search("cannot log in to amd01 .*refused", outcome.stderr)

    outcome = finish(job(script, hosts="nv01\namd01 vendor=amd\n"))
    assert outcome.returncode == 1 and "sees no amd device on amd01" in outcome.stderr

    outcome = finish(job(script, "--workdir", "/"))
    assert outcome.returncode == 2 and "amd01 has no script.py, in the folder /;" in outcome.stderr

    (tmp_path / "hetccl-0.0.1.dist-info").mkdir()
    (tmp_path / "hetccl-0.0.1.dist-info/METADATA").write_text("Name: hetccl\nVersion: 0.0.1\n")
    (old := tmp_path / "old").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} {sys.executable} "$@"')
    old.chmod(0o755)
    outcome = finish(job(script, "--python", f"amd01={old}"))
    assert outcome.returncode == 1 and "amd01 has hetccl 0.0.1" in outcome.stderr
    assert not (tmp_path / "started").exists()


def test_a_first_host_that_the_others_cannot_reach(cluster, job):
    cluster.network.separate(0, 1)
    try:
        outcome = finish(job(""))
    finally:
        cluster.network.separate()
    assert outcome.returncode == 1 and "amd01 cannot reach nv01 on port" in outcome.stderr


ELASTIC = """
import numpy, hetccl
total, last = numpy.zeros(1, "int64"), None
with hetccl.ElasticGroup(state={"total": total}, timeout=60) as group:
    while True:
        with group.step():
            x = numpy.array([1 << rank, os.path.exists("stop")])
            group.all_reduce(x)
            total += 1
        if x[0] != last:
            print(f"ranks {(last := x[0]):03b} pid {os.getpid()}")
        if x[1]:
            break
        time.sleep(0.02)
print("total", total[0])
"""


def test_an_elastic_job_is_kept_staffed(cluster, job, tmp_path):
    process = job(ELASTIC, "--elastic")
    lines = read_until(process.stdout, "ranks 111", 3)
    pid = next(int(line.split()[-1]) for line in lines if line.startswith("[rank 1 "))
    assert "3 members" in cluster.start("nv01", ["hetccl", "status", pid], **PIPES).communicate()[0]
    os.kill(pid, signal.SIGKILL)
    assert "ranks 101" in "".join(read_until(process.stdout, "ranks 111", 3))

    for client in psutil.Process(process.pid).children():
        if "amd01" in client.cmdline():
            client.kill()
    assert "ranks 011" in "".join(read_until(process.stdout, "ranks 111", 3))
    (tmp_path / "stop").touch()
    totals = re.findall(r"total (\d+)", process.stdout.read())
    errors = process.stderr.read()
    assert process.wait(DEADLINE) == 0 and len(totals) == 3 and len(set(totals)) == 1, errors
    assert "rank 1 on nv01 was killed by SIGKILL" in errors and "amd01 is back" in errors


def test_a_rank_that_restarts_after_the_job_has_ended_does_not_run_it_again(job):
    script = """
import hetccl
with hetccl.ElasticGroup(timeout=60) as group:
    group.barrier()
    if rank == 2:
        os._exit(3)
    group.barrier()
print("done")
while not os.path.exists("gave up"):
    time.sleep(0.05)
"""
    prelude = 'import atexit\natexit.register(lambda: rank == 2 and open("gave up", "w"))'
    outcome = finish(job(prelude + script, "--elastic", "--max-restarts", "1"))
    assert outcome.returncode == 0 and outcome.stdout.count("done") == 2, outcome.stderr
    assert "the job has ended before this rank was admitted" in outcome.stderr


def test_an_elastic_job_that_always_fails_gives_up(job):
    outcome = finish(job("sys.exit(7)", "--elastic", "--max-restarts", "1"))
    assert outcome.returncode == 7 and outcome.stderr.count("Going on without it") == 3
    # A late joiner exits with this status too.
    assert finish(job("sys.exit(75)", "--elastic", "--max-restarts", "0")).returncode == 75


def test_each_host_can_be_a_replica_with_a_group_of_its_own(job):
    script = (
        'print(rank, *map(os.environ.get, ("WORLD_SIZE", "HETCCL_INITIAL_RANKS", "MASTER_ADDR")))'
    )
    outcome = finish(job(script, "--elastic", "--replica", "host", "--no-label"))
    assert sorted(outcome.stdout.splitlines()) == [
        f"{place} 3 127.0.0.1" for place in ("0 1", "0 2", "1 2")
    ], outcome.stderr


def test_the_output_of_place_with_a_range_of_ports(cluster, tmp_path):
    (tmp_path / "cluster").write_text("nv01 slots=1\namd01 slots=1\n")
    command = "hetccl place cluster -g 2 | hetccl run --hostfile - bench -b 1M -e 1M -n 1 --json"
    closed = "tcp flags syn / syn,ack tcp dport != { 22, 30000-30009 } drop"
    with contextlib.ExitStack() as firewalls:
        for name in NAMES:
            firewalls.enter_context(cluster.hosts[name].filtering("rail0", closed))
        outcome = cluster.run(["sh", "-c", command], {"HETCCL_PORTS": "30000-30009"}, cwd=tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    document = json.loads(outcome.stdout)
    assert [rank["host"] for rank in document["ranks"]] == list(NAMES) and document["wrong"] == 0
