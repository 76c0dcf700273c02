"""Debian's Slurm on two machines, and Open MPI's mpirun, alone and inside it."""

import json
import re

import pytest
from machines import NAMES, ROOT, code_blocks
from support.jobs import until

CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n/spool
SlurmctldPidFile={folder}/login/pid
SlurmdPidFile={folder}/%n/pid
NodeName=nv01,amd01 CPUs=64 Gres=gpu:8
PartitionName=all Nodes=nv01,amd01 Default=YES
PartitionName=nvidia Nodes=nv01
PartitionName=amd Nodes=amd01
"""
MPIRUN = [ROOT / "build/mpi/openmpi/bin/mpirun", "--allow-run-as-root", "--oversubscribe"]
MPIRUN += ["--bind-to", "none"]
BENCH = ["hetccl", "bench", "-b", "64K", "-e", "64K", "-n", "1", "--json"]


@pytest.fixture(scope="module")
def slurm(machines):
    folder = machines.folder
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # None is mounted to detect.
    for number in range(8):
        (folder / f"gpu{number}").touch()
    machines.settings["SLURM_CONF"] = str(folder / "slurm.conf")
    machines.daemon("login", ["slurmctld", "-D"])
    for name in NAMES:
        (folder / name / "spool").mkdir()
        machines.daemon(name, ["slurmd", "-D", "-N", name])
    until(lambda: machines.run(["sinfo", "-hp", "all", "-o", "%D %T"]).stdout == "2 idle\n")
    return machines


def hosts_of(outcome):
    assert outcome.returncode == 0, outcome.stderr
    document = json.loads(outcome.stdout)
    assert document["wrong"] == 0
    return [rank["host"] for rank in document["ranks"]]


def with_fewer_ranks(block):
    return re.sub(
        r"(-per-node[ =]|-np )(\d+)", lambda match: f"{match[1]}{int(match[2]) // 8 + 1}", block
    )


def test_a_heterogeneous_step_finds_rank_0_whose_host_sorts_last(slurm):
    outcome = slurm.run(["srun", "-p", "nvidia", *BENCH, ":", "-p", "amd", *BENCH])
    assert hosts_of(outcome) == ["nv01", "amd01"]


def test_the_batch_script_of_the_docs(slurm, tmp_path):
    script, *_ = code_blocks("reference/launching.md", "Slurm")
    (tmp_path / "job.sh").write_text(with_fewer_ranks(script))
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('nccl')\n"
        "dist.all_reduce(x := torch.tensor(1 << dist.get_rank()))\n"
        "print(f'{dist.get_backend()} sums {x}', flush=True)\n"
    )
    slurm.run(["sbatch", "-o", "log", "job.sh", "train.py"], cwd=tmp_path).check_returncode()
    until(lambda: not slurm.run(["squeue", "-h"]).stdout)
    log = (tmp_path / "log").read_text()
    assert log.count("hetccl sums 7") == 3, log


ELASTIC = """
import os, numpy, hetccl
with hetccl.ElasticGroup() as group:
    group.barrier()
    if group.id == 1:
        os.kill(os.getpid(), 9)
    result = group.all_reduce(numpy.array([1 << group.id]))
    print("sum", result.value[0], "of", result.contributors)
"""


def test_an_elastic_job_outlives_a_task_with_the_flags_of_the_docs(slurm, tmp_path):
    *_, command = code_blocks("reference/launching.md", "Slurm")
    (tmp_path / "train.py").write_text(ELASTIC)
    slurm.daemon("login", ["hetccl", "store", "--bind", "login:29400"])
    settings = {"HETCCL_STORE": "tcp://login:29400"}
    outcome = slurm.run(["sh", "-c", with_fewer_ranks(command)], settings, cwd=tmp_path)
    assert outcome.stdout == "sum 13 of (0, 2, 3)\n" * 3, outcome.stderr


def test_mpirun_on_one_host_with_two_ranks_for_each_process(machines):
    assert hosts_of(machines.run([*MPIRUN, "-np", "2", *BENCH, "-g", "2"])) == ["login"] * 4


def test_mpirun_inside_slurm_gives_each_rank_its_own_place(slurm, tmp_path):
    command = " ".join(map(str, [*MPIRUN, "-np", "3", *BENCH]))
    options = ["-N", "2", "--ntasks-per-node", "2", "-o", "out", "-e", "errors"]
    slurm.run(["sbatch", *options, "--wrap", command], cwd=tmp_path).check_returncode()
    until(lambda: not slurm.run(["squeue", "-h"]).stdout)
    output = (tmp_path / "out").read_text()
    assert output, (tmp_path / "errors").read_text()
    first, second, third = (rank["host"] for rank in json.loads(output)["ranks"])
    assert first == second and {first, third} == set(NAMES)
