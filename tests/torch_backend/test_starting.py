"""Taking the place of NCCL, and what errors say at the start and in a subgroup."""

import os
import resource

import psutil
import pytest
import torch
import torch.distributed as dist
from support.jobs import ranks_of, run
from support.scripts import by_hand

import hetccl

EVERY_NAME = """
import torch, torch.distributed as dist
dist.init_process_group()
names = ["nccl", "hccl", "cuda:nccl,cpu:gloo"] if dist.get_backend() == "hetccl" else []
for group in (None, *(dist.new_group(backend=name) for name in (*names, "gloo"))):
    dist.all_reduce(x := torch.tensor(1 + dist.get_rank()), group=group)
    print(dist.get_backend(group), x.item())
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("setting", "backends"),
    [("1", [*["hetccl"] * 3, "cuda:hetccl,cpu:gloo", "gloo"]), ("", ["undefined", "gloo"])],
)
def test_nccl_means_hetccl_only_when_told(setting, backends):
    # Where it sees a GPU, torch's own default takes no host tensors.
    settings = {"HETCCL_REPLACE_NCCL": setting, "CUDA_VISIBLE_DEVICES": ""}
    ranks = [rank | settings for rank in ranks_of("cpu:2")]
    outcomes = by_hand(ranks, ["-c", EVERY_NAME])
    for each in outcomes:
        assert each.stdout.splitlines() == [f"{name} 3" for name in backends], each.stderr
    assert sum(each.stderr.count("HETCCL_REPLACE_NCCL") for each in outcomes) == len(setting)


def _lose_rank_3(job):
    job.init_torch()
    group, x = [dist.new_group([0, 2]), dist.new_group([1, 3])][job.rank % 2], torch.ones(4)
    dist.all_reduce(x, group=group)
    job.meet("summed")
    if job.rank == 3:
        os._exit(0)
    if job.rank == 1:
        with pytest.raises(RuntimeError, match=r"rank 3 died.*rank 3 is on b"):
            dist.all_reduce(x, group=group)


def test_an_error_in_a_subgroup_names_the_global_rank_and_its_host():
    run("cpu:2@a,cpu:2@b", _lose_rank_3, may_die=[3])


def _short_of(job, what):
    if job.rank == 1 and what == "memory":
        limit = psutil.Process().memory_info().vms + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    if job.rank == 1 and what == "file descriptors":
        taken = [os.open("/dev/null", os.O_RDONLY) for _ in range(64)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (taken[-1] + 3,) * 2)
    with pytest.raises(hetccl.HetcclError, match=f"run out of .*{what}") as caught:
        job.comm(timeout=3600).barrier()
    return str(caught.value)


@pytest.mark.parametrize("what", ["memory", "file descriptors"])
def test_a_rank_that_cannot_start_tells_the_others_why(what):
    assert "rank 1 is on b" in run("cpu@a,cpu@b", _short_of, what)[0]
