"""A model, its data, and what one process makes of them with no collective at all."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

WIDTH, BATCH, STEPS = 10, 24, 3


def model(hidden=30):
    """Two blocks, whose sizes few numbers of ranks divide."""
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))
        for _ in range(2)
    )
    return nn.Sequential(*blocks)


def sharded(net, mesh, **options):
    for module in (*net, net):
        fully_shard(module, mesh=mesh, **options)
    return net


def batch(step):
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))


def own(x):
    return x.chunk(dist.get_world_size())[dist.get_rank()]


def criterion(y, x):
    return nn.functional.mse_loss(y, x.flip(-1))


def sgd(net):
    """Unlike Adam, it shows a gradient of the wrong scale."""
    return torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.9)


def train(net, pick=lambda x: x, optimizer=None, steps=range(STEPS)):
    optimizer = optimizer or sgd(net)
    for step in steps:
        x = pick(batch(step))
        criterion(net(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


def assert_same(got, want=None, atol=2e-6):
    """Training moves weights by about 0.1."""
    want = train(model()) if want is None else want
    for ours, theirs in zip(got.parameters(), want.parameters(), strict=True):
        whole = ours.full_tensor() if isinstance(ours, DTensor) else ours
        torch.testing.assert_close(whole, theirs, rtol=0, atol=atol)
