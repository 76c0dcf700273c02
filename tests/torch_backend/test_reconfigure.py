"""torch 2.14's `_reconfigure`, through a death and a join."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import jobs
from support.elastic_jobs import die

import hetccl

pytestmark = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="it needs torch 2.14")


def _sum(job):
    dist.all_reduce(x := torch.arange(1000.0) * (job.rank + 1))
    return (x[1:] / torch.arange(1.0, 1000)).unique().tolist()


def _changing(job):
    # As in torchft, each process starts alone, and knows no store of the others.
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("hetccl", enable_reconfigure=True, **alone)
    assert dist._supports_reconfigure()
    with pytest.raises(hetccl.HetcclError, match="_reconfigure first"):
        _sum(job)
    job.store.set(f"handle {job.rank}", dist._get_reconfigure_handle())

    def handles(ranks):
        return [job.store.get(f"handle {rank}").decode() for rank in ranks]

    if job.rank < 3:
        with pytest.raises(hetccl.UsageError, match="this rank's own"):
            dist._reconfigure(0, handles([3]))
        dist._reconfigure(1, set(handles([0, 1, 2]))).wait()
        assert (_sum(job), dist.get_world_size()) == ([6], 3)
        job.meet("summed", range(3))
        if job.rank == 0:
            die()
        with pytest.raises(hetccl.PeerLostError):
            _sum(job)
    dist._reconfigure(2, handles([3, 1, 2]), timeout=timedelta(seconds=60)).wait()
    dist.all_gather(ranks := [torch.zeros(1) for _ in range(3)], torch.tensor([float(job.rank)]))
    result = dist.get_rank(), torch.cat(ranks).tolist(), _sum(job)
    dist.destroy_process_group()
    return result


def test_a_group_loses_its_first_rank_and_gains_another():
    results = jobs.run("nvidia:2,amd:2", _changing, may_die=[0])
    assert results[1:] == [(rank, [3, 1, 2], [9]) for rank in (1, 2, 0)]
