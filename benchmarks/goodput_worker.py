"""One rank of the loop that goodput.py runs on each system. It appends its steps to a log."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchft
from harness.hosts import Host
from harness.switch import HUB, STORE, address

import hetccl

RANKS, BATCH, SAVE_EVERY = 4, 64, 25
SECONDS_A_SAMPLE = 0.0125  # A sleep stands in for the device, since the ranks outnumber the cores.
DETECTION = timedelta(seconds=2)
STRAGGLER_SECONDS = 0.3
LIGHTHOUSE_PORT = 29510

Steps = Iterator[tuple[int, int]]
"""The number of each step that was applied, and the samples in it."""


def loss(model: torch.nn.Module, samples: int) -> torch.Tensor:
    time.sleep(samples * SECONDS_A_SAMPLE)
    total: torch.Tensor = model(torch.randn(samples, 256)).square().sum()
    return total


def with_hetccl(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, *_: object, **policies: Any
) -> Steps:
    timeout = 10 * DETECTION.total_seconds()
    job = hetccl.replicate(
        model, optimizer, store=STORE, initial_ranks=RANKS, timeout=timeout, **policies
    )
    while True:
        optimizer.zero_grad()
        loss(model, BATCH // RANKS).backward()
        optimizer.step()
        yield job.steps - 1, len(job.contributors) * BATCH // RANKS


def with_torchrun(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, rank: int, folder: Path
) -> Steps:
    """DDP over Gloo. Each restart has keys of its own, or it would dial the last one's ports."""
    agent_store = dist.TCPStore(HUB, int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], agent_store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    step = 0
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        step, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    dist.barrier()
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, process_group=dist.new_group(timeout=DETECTION)
    )
    while True:
        optimizer.zero_grad()
        loss(ddp, BATCH // RANKS).backward()
        optimizer.step()
        yield step, BATCH
        step += 1
        if step % SAVE_EVERY == 0 and rank == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), folder / "partial")
            (folder / "partial").replace(checkpoint)


def with_torchft(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, rank: int, _: Path
) -> Steps:
    socket.gethostname = lambda: address(rank)  # torchft tells its peers to dial this name.

    def load(state: list[dict[str, object]]) -> None:
        model.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])

    store = dist.TCPStore(address(rank), 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(DETECTION),
        load,
        lambda: [model.state_dict(), optimizer.state_dict()],
        min_replica_size=1,
        timeout=DETECTION,
        rank=0,
        world_size=1,
        store_addr=address(rank),
        store_port=store.port,
        lighthouse_addr=f"http://{HUB}:{LIGHTHOUSE_PORT}",
        replica_id=f"rank{rank}",
        hostname=address(rank),
    )
    wrapped = torchft.Optimizer(manager, optimizer)
    parameters = [*model.parameters()]
    while True:
        before = manager.batches_committed()
        wrapped.zero_grad()
        # Not its DDP wrapper, whose hook fails an assertion once the manager has seen an error.
        grads = torch.autograd.grad(loss(model, BATCH // RANKS), parameters)
        flat = torch.nn.utils.parameters_to_vector(grads)
        manager.allreduce(flat).wait()
        for parameter, part in zip(parameters, flat.split([g.numel() for g in grads]), strict=True):
            parameter.grad = part.view_as(parameter)
        wrapped.step()
        if manager.batches_committed() > before:
            yield manager.current_step() - 1, manager.num_participants() * BATCH // RANKS


LOOPS: dict[str, Callable[..., Steps]] = {
    "hetccl": with_hetccl,
    "hetccl-stragglers": partial(with_hetccl, straggler_timeout=STRAGGLER_SECONDS),
    "torchft": with_torchft,
    "torchrun": with_torchrun,
}


def main(system: str, folder: Path, hosts: list[Host], rank: int | None = None) -> None:
    rank = int(os.environ["LOCAL_RANK"]) if rank is None else rank
    hosts[rank].enter()
    logging.disable()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    with open(folder / "log", "a", buffering=1) as log:
        for step, samples in LOOPS[system](model, optimizer, rank, folder):
            log.write(f"{time.monotonic()} {rank} {os.getpid()} {step} {samples}\n")
