"""What `hetccl.replicate` costs. Arguments: some of step, memory, kill and shards."""

import os
import random
import signal
import statistics
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from harness.figures import MIB, REPEATS, memory, row, run_parts, seconds_of, spread, table
from harness.hosts import Host
from harness.layouts import host_by_vendor, parse_layout
from harness.llama import BUCKET_MB, Learner, sequences
from harness.switch import STORE, Switch, switch
from harness.torch_jobs import Groups, run_job, timed
from harness.wire import linked_pair
from recovery import TIMEOUT, become_rank
from torch import nn
from torch.distributed.fsdp import fully_shard

import hetccl
from hetccl.cli.processes import ForkedChild, in_children
from hetccl.training import shard_mesh

LAYOUT = "nvidia:2,amd:2"
PAUSE = 0.6
"""The seconds that a simulated device takes for a step."""


def _new_job() -> dict[str, Any]:
    url = f"{STORE}/{random.getrandbits(64)}"
    return {"store": url, "initial_ranks": len(parse_layout(LAYOUT)), "timeout": 5 * TIMEOUT}


def _replicated(**options: Any) -> tuple[Learner, Any]:
    learner = Learner(128, 4, PAUSE)
    job = hetccl.replicate(learner.model, learner.optimizer, bucket_cap_mb=BUCKET_MB, **options)
    return learner, job


def _step(network: Switch, elastic: dict[str, Any], groups: Groups) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    alone, ddp = Learner(128, 4, PAUSE), Learner(128, 4, PAUSE, groups["hetccl"])
    learners = alone, ddp, _replicated()[0], _replicated(**elastic)[0]
    flat = nn.utils.parameters_to_vector(alone.model.parameters()).detach()

    def seconds(learner: Learner) -> float:
        return timed(lambda: learner.step(sequences(1, len(learner.losses) * size + rank)), 2)

    for learner in learners:
        seconds(learner)
    for mbit in (100, 200, 1000):
        for host in network.hosts if rank == 0 else ():
            host.shape("rail0", mbit)
        wire = timed(partial(dist.all_reduce, flat), 1)
        runs = [[seconds(each) for each in learners] for _ in range(REPEATS)]
        times = [f"{1e3 * statistics.median(column):.0f}" for column in zip(*runs, strict=True)]
        ratios = (spread([run[way] / run[1] for run in runs], 3) for way in (2, 3))
        if rank == 0:
            row(mbit, f"{1e3 * wire:.0f}", *times[:2], *ratios)
    for learner in learners[2:]:
        torch.testing.assert_close(learner.losses, ddp.losses, rtol=0, atol=1e-3)


def step() -> None:
    table(
        "A Llama step with no fault, emulated nvidia + amd, 2+2, simulated devices",
        *("Link, Mb/s", "All-reduce alone, ms", "No communication, ms", "DDP, ms"),
        *("replicate / DDP", "Elastic replicate / DDP"),
    )
    with switch(2) as network, network.store():
        run_job(LAYOUT, partial(_step, network, _new_job()), network.hosts)


def _peak(way: str, elastic: dict[str, Any], groups: Groups) -> float:
    """The peak of resident memory in three steps, in copies of the gradients."""
    model: Any = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16)))
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    optimizer = torch.optim.SGD(model.parameters())
    dist.all_reduce(torch.zeros(8 * MIB))  # So that hetccl's pool is resident in every case.
    if way == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    elif way != "None":
        hetccl.replicate(model, optimizer, **(elastic if way == "Elastic replicate" else {}))
    for _ in range(3):
        model(torch.ones(1, 2048)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return float(memory("VmHWM") / nbytes)


def extra_memory() -> None:
    table(
        "Peak resident memory, with 256 MiB of gradients", "Wrapper", "More copies than with none"
    )
    with switch(2) as network, network.store():
        peaks = {
            way: max(run_job(LAYOUT, partial(_peak, way, _new_job()), network.hosts))
            for way in ("None", "DDP", "replicate", "Elastic replicate")
        }
    plain = peaks.pop("None")
    for way, peak in peaks.items():
        row(way, f"{peak - plain:.2f}")


def _killed_step(network: Switch, options: dict[str, Any], victim: int, rank: int) -> list[float]:
    """Returns the seconds of a usual step, and of the one in which the victim dies."""

    def die_in_backward(layer: nn.Module, inputs: object, out: torch.Tensor) -> None:
        out.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))

    become_rank(network, LAYOUT, rank)
    torch.set_num_threads(1)
    learner, job = _replicated(**options)
    times = []
    for number in range(4):
        if (rank, number) == (victim, 3):
            learner.model.model.layers[1].register_forward_hook(die_in_backward)
        times.append(seconds_of(partial(learner.step, sequences(1, rank))))
    if job.steps != 4 or victim in job.contributors or len(job.contributors) != 3:
        raise RuntimeError(f"step {job.steps} had the contributors {job.contributors}")
    return times[2:]


def kill() -> None:
    table(
        "SIGKILL in mid-backward, of each rank in turn, at 200 Mb/s. No step is lost",
        *("Runs", "A usual step, s", "That step takes longer by, s"),
    )
    runs, ranks = [], range(len(parse_layout(LAYOUT)))
    with switch(2) as network, network.store():
        for host in network.hosts:
            host.shape("rail0", 200)
        for victim in [*ranks] * 2:
            member = partial(_killed_step, network, _new_job(), victim)
            doomed = ForkedChild(partial(member, victim))
            times = in_children([partial(member, rank) for rank in ranks if rank != victim])
            doomed.kill()
            runs.append([max(column) for column in zip(*times, strict=True)])
    row(len(runs), spread([usual for usual, _ in runs]), spread([b - a for a, b in runs]))


def _sharded(layout: str, pair: list[Host], groups: Groups) -> tuple[float, float, float]:
    """Returns this rank's share of the state, what its host has sent, and its error."""
    rank, size, steps = dist.get_rank(), dist.get_world_size(), 3
    alone, learner = Learner(256, 4, 0), Learner(256, 4, 0)
    mesh = shard_mesh()
    for module in (*learner.model.model.layers, learner.model):
        fully_shard(module, mesh=mesh)
    learner.optimizer = torch.optim.AdamW(learner.model.parameters(), lr=3e-4)
    hetccl.replicate(learner.model, learner.optimizer)
    host = pair[host_by_vendor(layout, rank)]
    dist.barrier()
    before = host.sent_bytes("rail0")
    for number in range(steps):
        learner.step(sequences(size, number)[rank : rank + 1])
    dist.barrier()
    sent = host.sent_bytes("rail0") - before
    mean_losses = torch.tensor(learner.losses)
    dist.all_reduce(mean_losses, dist.ReduceOp.AVG)
    for number in range(steps):
        alone.step(sequences(size, number))
    nbytes = sum(parameter.nbytes for parameter in alone.model.parameters())
    moments = (x for state in learner.optimizer.state.values() for x in state.values() if x.ndim)
    held = sum(x.to_local().nbytes for x in (*learner.model.parameters(), *moments))
    error = (mean_losses - torch.tensor(alone.losses)).abs().max()
    return held / (3 * nbytes), sent / steps / nbytes, float(error)


def shards() -> None:
    table(
        "A Llama, sharded over each island. S is the size of its gradients",
        *("Islands", "Share of the state, by rank", "Crosses each way", "Loss differs by"),
    )
    for name, layout in (("3+2", "nvidia:3,amd:2"), ("8+4", "nvidia:8,amd:4")):
        with linked_pair() as pair:
            held, sent, errors = zip(
                *run_job(layout, partial(_sharded, layout, pair), pair), strict=True
            )
        shares = f"{held[0]:.3f} to {held[-1]:.3f}"
        row(name, shares, f"{max(sent):.3f} S", f"{max(errors):.0e}")


if __name__ == "__main__":
    run_parts({"step": step, "memory": extra_memory, "kill": kill, "shards": shards})
