"""A training loop under `hetccl.replicate`, and its replay in one process with no collective."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hetccl
from support.elastic_jobs import TIMEOUT

WIDTH = 5
SMALL_BUCKETS = 1e-4  # In MiB: about one parameter to a bucket.


def model(seed=0, hidden=7):
    """Its sizes are prime, and its last layer has a single row for all shards to share."""
    torch.manual_seed(seed)
    layers = [nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, 11), nn.Linear(11, 1)]
    return nn.Sequential(*layers).double()


def sharded(net, mesh):
    for module in (net[0], net[2], net):
        fully_shard(module, mesh=mesh)
    return net


def own_replica(job, sizes, net, device="cpu"):
    """Shards the model over a torch group that holds only this rank's replica."""
    replica, shard = [(n, shard) for n, size in enumerate(sizes) for shard in range(size)][job.rank]
    if sizes[replica] == 1:
        return net.to(device)
    store = dist.PrefixStore(f"replica{replica}", job.store)
    dist.init_process_group("hetccl", None, timedelta(seconds=60), sizes[replica], shard, store)
    return sharded(net, init_device_mesh(device, (sizes[replica],)))


def batch(member, step, rows=3):
    generator = torch.Generator().manual_seed(1000 * step + member)
    return torch.randn(rows, WIDTH, dtype=torch.float64, generator=generator)


def loss_of(net, x):
    return (net(x) - x[:, :1].sin()).square().mean()


def optimize(net):
    """Unlike Adam, SGD shows a gradient of the wrong scale."""
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


def weights_of(net):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in net.parameters())
    return [value for tensor in whole for value in tensor.flatten().tolist()]


def elastic(job, url, **policies):
    """The options of an elastic job in which a founder's id is its rank."""
    os.environ["RANK"] = str(job.rank)
    return {"store": url, "initial_ranks": job.size, "timeout": TIMEOUT, **policies}


def train(net, steps, script=lambda job: None, history=None, **options):
    """Returns the weights, and each step's contributors. `script` is called before each step."""
    optimizer, scheduler = optimize(net)
    device = next(net.parameters()).device
    history = {} if history is None else history
    options = {"state": {"scheduler": scheduler}, "bucket_cap_mb": SMALL_BUCKETS, **options}
    with hetccl.replicate(net, optimizer, **options) as job:
        while job.steps < steps:
            script(job)
            loss_of(net, batch(job.id, job.steps).to(device)).backward()
            history[job.steps] = job.contributors
            nn.utils.clip_grad_norm_(net.parameters(), 2.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return weights_of(net), history


def assert_equals_replay(weights, history, seed=0):
    net = model(seed)
    optimizer, scheduler = optimize(net)
    assert sorted(history) == [*range(len(history))]
    for step, contributors in sorted(history.items()):
        loss_of(net, torch.cat([batch(member, step) for member in contributors])).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 2.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_close(weights, weights_of(net))


def assert_close(got, want, rtol=1e-9):
    got, want = (torch.tensor(each, dtype=torch.float64) for each in (got, want))
    torch.testing.assert_close(got, want, rtol=rtol, atol=rtol / 100)


def in_mid_backward(net, action):
    """Runs `action` in the next backward pass, once the last two layers' buckets have gone."""

    def on_forward(module, inputs, output):
        handle.remove()
        output.register_hook(lambda _: action() and None)

    handle = net[1].register_forward_hook(on_forward)
