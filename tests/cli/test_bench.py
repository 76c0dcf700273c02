import json
import os
import re
import signal

import psutil
import pytest
import torch
from support.commands import in_one_job, outcomes
from support.jobs import ranks_of
from support.scripts import finish, free_port, start, torchrun

from hetccl.cli import display, rank_layout
from hetccl.cli.bench import reference, sweep

BENCH = ["-m", "hetccl.cli", "bench"]
QUICK = "-n 2 -w 1"


def bench(arguments, **settings):
    return outcomes(f"bench {arguments}", {"HETCCL_VENDOR": "", **settings})[0]


def rows(outcome):
    assert outcome.returncode == 0, outcome.stderr
    return [line.split() for line in outcome.stdout.splitlines() if not line.startswith("#")]


def test_the_layout_of_nccl_tests():
    outcome = bench(f"--vendors nvidia,amd -b 1k -e 4M -f 64 {QUICK}")
    table = rows(outcome)
    assert [row[:5] for row in table] == [
        [str(n), str(n // 4), "float", "sum", "-1"] for n in (1024, 65536, 4194304)
    ]
    for time, algbw, busbw, wrong in (map(float, table[-1][at : at + 4]) for at in (5, 9)):
        assert algbw == pytest.approx(4194304 / time / 1e3, rel=0.01, abs=0.011)
        assert busbw == pytest.approx(1.5 * algbw, abs=0.015)
        assert wrong == 0
    for line in (
        "# EMULATED: nvidia, amd",
        "# Out of bounds values : 0 OK",
        "# Avg bus bandwidth    : ",
    ):
        assert line in outcome.stdout
    assert outcome.stderr == ""


@pytest.mark.parametrize("compress", ["bf16", "int8"])
def test_a_compressed_run_is_labelled_and_checked(compress):
    outcome = bench(f"--vendors nvidia,amd -b 4M -e 4M --compress {compress} {QUICK}")
    assert [row[8] for row in rows(outcome)] == ["0"] and "# COMPRESSED" in outcome.stdout
    assert re.search(r"# Highest algbw: [\d.]+ [MG]b/s, by all_reduce of 4 MiB", outcome.stdout)


def test_slow_links_and_large_counts_are_shown_in_units_that_can_be_read():
    rates = [display.bit_rate(each) for each in (12.5e6, 124.99e6, 50e9, 10)]
    assert rates == ["100 Mb/s", "1 Gb/s", "400 Gb/s", "0.08 kb/s"]
    assert display.byte_size(5_368_709_120) == "5 GiB"


def test_every_collective_on_every_vendor_as_json():
    vendors = "--vendors nvidia:3,amd:1,ascend:2,cpu:2 --collective all --json"
    report = json.loads(bench(f"{vendors} -b 300K -e 300K -r 5 {QUICK}").stdout)
    assert (report["format"], report["emulated"], report["wrong"]) == (1, True, 0)
    expected = ["nvidia"] * 3 + ["amd", "ascend", "ascend", "cpu", "cpu"]
    assert [rank["vendor"] for rank in report["ranks"]] == expected
    assert [*report["links"][0]] == ["rank", "peer", "transport", "reason", "memory", "sent"]
    assert [result["collective"] for result in report["results"]] == list(sweep.COLLECTIVES)
    assert all(result["out_of_place"]["wrong"] == 0 for result in report["results"])


def test_gloo_agrees_with_the_checks_for_every_collective_type_and_operation():
    every = "--collective all -d all -o all -r all --compare gloo"
    outcome = bench(f"--vendors cpu:3 {every} -b 3000 -e 3000 -n 1 -w 0 --json")
    report = json.loads(outcome.stdout)
    assert (report["emulated"], report["wrong"]) == (False, 0)
    compared = [result for result in report["results"] if result["gloo"]]
    assert {result["collective"] for result in compared} == set(sweep.COLLECTIVES)
    assert all(result["gloo"]["wrong"] == 0 for result in compared)
    first = compared[0]
    assert first["gloo"]["ratio"] == first["gloo"]["time_us"] / first["in_place"]["time_us"]


def test_the_check_counts_wrong_elements():
    case, count = sweep.Case("all_reduce", "float", "sum", None, 0), 100_000
    inputs = torch.empty(3, count)
    for rank, x in enumerate(inputs):
        reference.fill_input(x, case, rank, 3)
    total = inputs.sum(0)
    assert reference.count_wrong(total, case, 0, 3, count) == 0
    assert reference.count_wrong(total.roll(1), case, 0, 3, count) > 0.9 * count
    assert reference.count_wrong(inputs[0] * 3, case, 0, 3, count) > 0.9 * count
    total[-1] = torch.nan
    assert reference.count_wrong(total, case, 0, 3, count) == 1


def test_under_torchrun_it_is_one_rank():
    outcome = torchrun(2, [*BENCH, "--vendors", "nvidia,amd", "-e", "8", "--iters", "2"])
    assert len(rows(outcome)) == 1
    assert "nRanks 2" in outcome.stdout
    assert "Rank  1 on" in outcome.stdout.partition("nvidia (emulated)")[2]


def test_in_slurms_interactive_shell_it_starts_the_ranks():
    assert "nRanks 2" in bench("-e 8", SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="1").stdout


@pytest.mark.parametrize("size", ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"])
def test_under_srun_it_is_one_rank(size):
    ranks = in_one_job(ranks_of("ascend,cpu"), ("SLURM_PROCID", size))
    first, second = outcomes(f"bench -e 8 --compare gloo {QUICK}", *ranks)
    assert [len(row) for row in rows(first)] == [15]
    assert (second.returncode, second.stdout) == (0, "")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_leaves_nothing_behind(how, tmp_path):
    before = set(os.listdir("/dev/shm"))
    arguments = [*BENCH, "--vendors", "nvidia,cpu", "-n", "100000000"]
    process = start(arguments, {"TMPDIR": str(tmp_path)}, start_new_session=True)
    while "(us)" not in process.stdout.readline():
        assert process.poll() is None
    ranks = psutil.Process(process.pid).children(recursive=True)
    assert len(ranks) == 4
    (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    (outcome,) = finish(process)  # Returns once no rank holds the pipes.
    assert outcome.returncode != 0
    assert "Traceback" not in outcome.stderr
    if how == signal.SIGINT:
        assert not any(rank.is_running() for rank in ranks)
    assert not list(tmp_path.iterdir())
    assert set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        ("--vendors nvidia,intel", {}, "no 'intel'; use some of nvidia, amd, ascend, cpu"),
        ("--vendors amd:0", {}, "write amd:2"),
        ("--vendors amd:9999", {}, "use torchrun or srun"),
        ("--vendors ascend --no-emulate", {}, "no ascend device was found"),
        ("-b 12X", {}, "give a size such as"),
        ("-b 2M -e 1M", {}, "swap them"),
        ("-e 1000G", {}, "lower -e"),
        ("-i 1", {}, "give a larger -i"),
        ("-d float7", {}, "use int8"),
        ("-r 2", {}, "ranks are 0 to 1"),
        ("-n 0", {}, "-n"),
        ("--fast", {}, "--fast"),
        ("--collective shuffle", {}, "use all_reduce"),
        ("", {"HETCCL_SOCKET_IFNAME": "mlx", "RANK": "0", "WORLD_SIZE": "1"}, "MASTER_ADDR"),
        ("", {"RANK": "2", "WORLD_SIZE": "2"}, "set it below WORLD_SIZE"),
        ("", {"HETCCL_TRANSPORT": "pigeon"}, "set it to one of auto"),
    ],
)
def test_bad_input_gets_one_line_with_the_fix(arguments, settings, words):
    outcome = bench(arguments, **settings)
    assert outcome.returncode == 2
    assert outcome.stderr.count("\n") == 1
    assert words in outcome.stderr


def test_a_missing_library_gets_one_line_with_the_fix():
    job = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    outcome = bench("", HETCCL_VENDOR="amd", **job)
    assert (outcome.returncode, outcome.stderr.count("\n")) == (1, 1)
    assert "HETCCL_RCCL_LIBRARY" in outcome.stderr


def test_sizes():
    assert sweep.parse_sizes("1k", "1.5K", None, "256") == [1024, 1280, 1536]
    assert sweep.parse_sizes("0", "5", 2, None) == [0, 1, 2, 4]
    assert sweep.parse_sizes("1GiB", None, None, None) == [1 << 30]


def test_a_rank_on_each_real_device():
    ranks = rank_layout.local_ranks(
        rank_layout.parse_vendors("nvidia, AMD"), {"nvidia": 3, "amd": 0}, None
    )
    assert [" ".join(rank.values()) for rank in ranks] == [
        "nvidia 0 0", "nvidia 0 1", "nvidia 0 2", "amd 1 0", "amd 1 1",
    ]  # fmt: skip


def test_a_whole_command_line_of_nccl_tests():
    line = (
        "--nthreads 1 --ngpus 2 --minbytes 1M --maxbytes 2M --stepbytes 1M --op sum --root 0 "
        "--datatype float --iters 2 --warmup_iters 1 --agg_iters 2 --average 3 --parallel_init 0 "
        "--check 1 --blocking 1 --cudagraph 4 -N 2 -T 0 -R0"
    )
    outcome = bench(line, HETCCL_VENDOR="cpu")
    assert [int(row[0]) >> 20 for row in rows(outcome)] == [1, 2, 1, 2]
    assert outcome.stderr == "hetccl: ignoring --cudagraph 4, which has no meaning here\n"
