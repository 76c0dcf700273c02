"""DDP and FSDP2 on a real GPU, each equal to one process. CI runs the same bodies on emulation."""

import functools
import os
import signal

import pytest
import torch
import torch.distributed as dist
from jobs import run
from test_nvidia import MIXED, device_of, on_gpu
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import model


def ddp(net, device):
    return DistributedDataParallel(net, bucket_cap_mb=0.1, gradient_as_bucket_view=True)


def ddp_with_a_python_hook(net, device):
    (net := ddp(net, device)).register_comm_hook(None, allreduce_hook)
    return net


def fsdp(net, device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (net[0], net[2], net):
        fully_shard(module, mesh=mesh)
    return net


def batches(step):
    random = torch.Generator().manual_seed(step)
    return torch.randn(dist.get_world_size(), 5, 32, generator=random)


def check_training(device):
    for wrap in (ddp, ddp_with_a_python_hook, fsdp):
        alone, net = model(0), wrap(model(0).to(device), device)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (alone, net)]
        for step in range(3):
            alone(batches(step)).square().mean().backward()
            net(batches(step)[dist.get_rank()].to(device)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        got = [p.full_tensor() if wrap is fsdp else p for p in net.parameters()]
        torch.testing.assert_close([p.cpu() for p in got], [*alone.parameters()])


def _device(job):
    return "cpu" if os.environ["HETCCL_EMULATE"] == "1" else device_of(job)


def _training(job):
    job.init_torch()
    check_training(_device(job))
    dist.destroy_process_group()


def _death(job, wrap):
    job.init_torch()
    net = wrap(model(0).to(device := _device(job)), device)
    loss = net(batches(0)[job.rank].to(device)).sum()
    assert loss.isfinite()
    job.meet("forward")
    if job.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 1 died"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nvidia:2", MIXED])
def test_ddp_and_fsdp_equal_one_process(layout):
    on_gpu(layout, _training)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_a_death_raises_from_backward(wrap):
    on_gpu("nvidia:1,cpu:1", functools.partial(_death, wrap=wrap), may_die=[1])


def test_the_same_on_emulation():
    run("nvidia:2,cpu:1", _training)
    for wrap in (ddp, fsdp):
        run("nvidia:1,cpu:1", _death, wrap, may_die=[1])
