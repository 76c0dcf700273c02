import pytest
import torch
import torch.distributed as dist
from alone import batch, model, own, train
from support.jobs import ranks_of, run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from hetccl import UsageError
from hetccl.training import drift, find_drift, island_mesh, resync


def contents(net, optimizer):
    """Every tensor's bytes on this rank, read without the code under test."""
    tensors = dict(net.state_dict())
    for name, parameter in net.named_parameters():
        tensors |= {f"{name}:{key}": value for key, value in optimizer.state[parameter].items()}
    local = {name: x.to_local() if isinstance(x, DTensor) else x for name, x in tensors.items()}
    return {name: x.numpy().tobytes() for name, x in local.items()}


def _vendors_drift(job):
    job.init_torch()
    mesh, outcomes = island_mesh(), []
    fully_shard((rooted := model())[0], mesh=mesh)
    fully_shard(rooted, mesh=mesh)  # The root holds the second block.
    for net, group in (
        (nn.parallel.DistributedDataParallel(model()), None),
        (rooted, mesh.get_group("replicate")),
    ):
        resync(net, group=group)
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
        train(net, own, optimizer, range(5))
        before, found = contents(net, optimizer), find_drift(net, optimizer, group)
        assert contents(net, optimizer) == before
        with torch.no_grad():  # As a validation would, this leaves the root of FSDP2 unsharded.
            net(batch(0))
        assert resync(net, optimizer, group) == found
        assert find_drift(net, optimizer, group) == {}
        outcomes.append((before, found, contents(net, optimizer)))
    with pytest.raises(UsageError, match="so those are not replicas"):
        resync(net)
    return torch.backends.cpu.get_cpu_capability(), outcomes


def test_optimizers_that_round_differently_drift_and_are_made_equal():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the two vendors' arithmetic is played by torch's plain and AVX2 kernels")
    ranks = ranks_of("nvidia:4,amd:2")
    for settings in ranks:
        settings["ATEN_CPU_CAPABILITY"] = {"nvidia": "avx2", "amd": "default"}[
            settings["HETCCL_VENDOR"]
        ]
    kernels, outcomes = zip(*run(ranks, _vendors_drift), strict=True)
    assert kernels == ("AVX2",) * 4 + ("DEFAULT",) * 2
    for kind, replicas in ((0, [0, 1, 2, 3, 4, 5]), (1, [0, 2, 4]), (1, [1, 3, 5])):
        before, found, after = zip(*(outcomes[rank][kind] for rank in replicas), strict=True)
        differing = [name for name in before[0] if before[-1][name] != before[0][name]]
        assert any(":" in name for name in differing) and any(":" not in name for name in differing)
        want = {name: [rank for rank in replicas if rank >= 4] for name in differing}
        assert list(found) == [want] * len(replicas)
        assert list(after) == [before[0]] * len(replicas)


def _one_odd_rank(job):
    job.init_torch()
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    net.register_buffer("mask", torch.zeros(5, dtype=torch.bool))
    net.register_buffer("empty", torch.zeros(0, dtype=torch.bfloat16))
    nn.init.constant_(net[0].bias, torch.nan)
    net[0].weight.data = torch.arange(24.0).view(3, 2, 2, 2)
    if job.rank == 1:  # Equal values in another layout are no drift.
        net.to(memory_format=torch.channels_last)
    assert find_drift(net) == {}

    if job.rank == 0:
        net.mask[4] = True
        net[1].num_batches_tracked += 1 << 40
    if job.rank == 1:
        net[0].weight.data[0, 1] += 1
    want = {"0.weight": [1], "mask": [0], "1.num_batches_tracked": [0]}
    assert resync(net, source=2) == want
    assert net[0].weight.flatten().tolist() == list(range(24))
    assert not net.mask.any() and net[1].num_batches_tracked == 0

    pair = dist.new_group([1, 2])
    if job.rank:
        net.mask[0] = job.rank == 2
        assert resync(net, group=pair, source=1) == {"mask": [2]}
        assert net.mask[0]

    if job.rank == 2:
        net.register_buffer("extra", torch.zeros(2))
    assert find_drift(net) == {"mask": [0], "extra": [2]}
    with pytest.raises(UsageError, match=r"extra is torch.float32\[2\] on rank 2, but absent"):
        resync(net)
    assert net.mask[0] == (job.rank > 0)
    with pytest.raises(UsageError, match="source is 3"):
        resync(net, source=3)


def test_the_odd_rank_is_named_and_any_rank_can_be_the_source():
    run("nvidia:2,amd:1", _one_odd_rank)


@pytest.mark.parametrize("other", [1, 1000, drift._CHUNK, 2 * drift._CHUNK])
def test_changes_that_cancel_in_a_sum_are_seen(other):
    x = torch.ones(2 * drift._CHUNK + 1)
    before = drift.checksum(x)
    x.view(torch.int32)[[0, other]] += torch.tensor([1, -1], dtype=torch.int32)
    assert drift.checksum(x) != before
