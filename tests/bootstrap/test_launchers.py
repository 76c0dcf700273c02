"""Finding a job's store from a launcher's variables."""

import pytest

from hetccl import UsageError
from hetccl.bootstrap import launchers


@pytest.fixture
def launched(monkeypatch):
    def with_only(**variables):
        monkeypatch.setattr(launchers.os, "environ", {k: str(v) for k, v in variables.items()})

    return with_only


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu7", "gpu7"), ("gpu[08-11,20],login", "gpu08"), ("r[2-3]n[5,1]", "r2n5"), ("b,a", "b")],
)
def test_under_srun_the_store_is_on_the_first_host_even_without_scontrol(monkeypatch, nodes, first):
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    slurm = {"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": "1", "SLURM_STEP_ID": "2", "PATH": ""}
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    assert launchers.store_address() == (first, 20033)


@pytest.mark.parametrize("name", ["PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "PMI_RANK", "RANK"])
def test_a_launcher_that_gives_no_size_is_not_taken_for_none(launched, name):
    for around in ({}, {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}):
        launched(**{name: 3}, **around)
        with pytest.raises(UsageError, match=f"{name} is 3.*set RANK, WORLD_SIZE"):
            launchers.place()


def test_the_innermost_launcher_gives_the_rank(launched):
    slurm = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
    launched(**slurm, PMIX_RANK=1)
    assert launchers.place() == (1, 2)
    launched(**slurm, PMI_RANK=5, PMI_SIZE=8)
    assert launchers.place() == (5, 8)
    launched(**slurm, PMI_RANK=5, PMI_SIZE=8, RANK=9, WORLD_SIZE=64)
    assert launchers.place() == (9, 64)
