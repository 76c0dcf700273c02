"""Trains on real text with each way to save on a slow link.

The arguments are some of: tune, loss, noise, race.
"""

import contextlib
import logging
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch.distributed as dist
import torch.optim
import torchft
from harness.figures import row, run_parts, spread, table
from harness.hosts import hosts
from harness.long_link import LongLink, long_rails, sent_bytes
from harness.text_model import TextLearner
from harness.torch_jobs import Groups, run_job
from harness.wire import linked_pair
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

import hetccl

LAYOUT = "nvidia:2,amd:2"
LINK = LongLink(round_trip=0.05, mbit=100)
STEPS, SYNC_EVERY, LOOK_EVERY = 480, 32, 16
TARGET_LOSSES = (1.9, 1.7)
PLOT = Path(__file__).parents[1] / "docs/time-to-loss.png"


@contextlib.contextmanager
def over_gloo(learner: TextLearner, groups: Groups, rank: int = 0) -> Iterator[None]:
    """DDP. With a `rank`, PowerSGD approximates each gradient by matrices of that rank."""
    learner.wrapped = ddp = DistributedDataParallel(
        learner.model, process_group=groups["gloo"], forward_sync_buffers=False
    )
    if rank:
        logging.disable(logging.WARNING)
        state = PowerSGDState(groups["gloo"], rank, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook)
    yield


def over_hetccl(learner: TextLearner, _: Groups, **options: Any) -> Any:
    return hetccl.replicate(learner.model, learner.optimizer, resync_every=None, **options)


@contextlib.contextmanager
def over_torchft(
    learner: TextLearner, _: Groups, outer_lr: float, outer_momentum: float
) -> Iterator[None]:
    """Streaming DiLoCo with a replica an island, in four fragments like hetccl's.

    Its quantization needs CUDA, so it sends fp32.
    """
    island, rank = divmod(dist.get_rank(), 2)
    address, timeout = f"10.77.0.{island + 1}", timedelta(minutes=1)
    socket.gethostname = lambda: address  # torchft tells its peers to dial this name.
    group, _groups = dist.new_subgroups(2)
    learner.wrapped = DistributedDataParallel(
        learner.model, process_group=group, forward_sync_buffers=False
    )
    servers: list[Any] = []
    if dist.get_rank() == 0:
        servers.append(LighthouseServer("10.77.0.1:29510", 2))
    if rank == 0:
        servers.append(dist.TCPStore(address, 29511, is_master=True, wait_for_workers=False))
    dist.barrier()
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout),
        learner.model.load_state_dict,
        learner.model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        init_sync=False,
        rank=rank,
        world_size=2,
        store_addr=address,
        store_port=29511,
        lighthouse_addr="http://10.77.0.1:29510",
        replica_id=f"island{island}",
        hostname=address,
    )
    body = learner.model.model
    parts = [[layer] for layer in body.layers]
    parts[0].append(body.embed_tokens)
    parts[-1] += [body.norm, learner.model.lm_head]
    fragments = [torch.nn.ModuleList(part) for part in parts]
    outer = [
        torch.optim.SGD(each.parameters(), outer_lr, outer_momentum, nesterov=True)
        for each in fragments
    ]
    options = {"pin_memory": False, "use_bucketization": True, "fragment_sync_delay": 5}
    with DiLoCo(manager, fragments, learner.optimizer, outer, SYNC_EVERY, **options):
        yield
    dist.barrier()
    manager.shutdown(wait=False)


class Method(NamedTuple):
    wrap: Callable[..., Any]
    settings: dict[str, Any]
    """The learning rate and the arguments of `wrap`: the best that `tune` found."""


_LOCAL = partial(over_hetccl, compress="int8", sync_every=SYNC_EVERY)
_OUTER = {"lr": 3e-3, "outer_lr": 1.0, "outer_momentum": 0.3}
METHODS = {
    "DDP over Gloo": Method(over_gloo, {"lr": 3e-3}),
    "PowerSGD over Gloo": Method(over_gloo, {"lr": 3e-3, "rank": 8}),
    "torchft's DiLoCo": Method(over_torchft, _OUTER),
    "hetccl, exact": Method(over_hetccl, {"lr": 3e-3}),
    "hetccl, int8": Method(partial(over_hetccl, compress="int8"), {"lr": 3e-3}),
    "hetccl, local steps": Method(_LOCAL, _OUTER),
}
_OUTER_TRIALS = [
    {"lr": lr, "outer_lr": outer_lr, "outer_momentum": momentum}
    for lr in (1.5e-3, 3e-3)
    for outer_lr, momentum in ((0.7, 0.5), (1.0, 0.3))
]
TRIALS = {  # Gloo and int8 take the exact method's settings, since their steps are the same.
    "hetccl, exact": [{"lr": lr} for lr in (1.5e-3, 2e-3, 3e-3, 4e-3)],
    "hetccl, local steps": _OUTER_TRIALS,
    "torchft's DiLoCo": _OUTER_TRIALS,
    "PowerSGD over Gloo": [{"lr": lr, "rank": rank} for lr in (1.5e-3, 3e-3) for rank in (4, 8)],
}


class Run(NamedTuple):
    """Rank 0's times and held-out losses, and the bytes that its host sent."""

    seconds: list[float]
    losses: list[float]
    sent: int

    def seconds_to(self, loss: float) -> float | None:
        points = zip(self.seconds, self.losses, strict=True)
        return next((seconds for seconds, reached in points if reached <= loss), None)


def _train(method: Method, seed: int, look_every: int, groups: Groups) -> Run | None:
    settings = dict(method.settings)
    learner = TextLearner(seed, dist.get_rank(), settings.pop("lr"), STEPS)
    looks = []
    with method.wrap(learner, groups, **settings):
        dist.barrier()
        start, before = time.perf_counter(), sent_bytes()
        for step in range(1, STEPS + 1):
            learner.step()
            if step % look_every == 0 and step < STEPS:
                looks.append((time.perf_counter() - start, learner.weights()))
    looks.append((time.perf_counter() - start, learner.weights()))
    sent = sent_bytes() - before
    dist.barrier()
    if dist.get_rank():
        return None
    seconds, weights = zip(*looks, strict=True)
    return Run([*seconds], [*map(learner.held_out_loss, weights)], sent)


def train(method: Method, seed: int, link: LongLink | None, look_every: int = STEPS) -> Run:
    with contextlib.ExitStack() as stack:
        pair = stack.enter_context(hosts(2) if link else linked_pair())
        if link:
            stack.enter_context(long_rails(pair, link))
        run: Run = run_job(LAYOUT, partial(_train, method, seed, look_every), pair)[0]
    return run


def tune() -> None:
    table("Four trials of each method, on a fast link", "Method", "Settings", "Held-out loss")
    for name, trials in TRIALS.items():
        for settings in trials:
            run = train(METHODS[name]._replace(settings=settings), 0, None)
            row(name, settings, f"{run.losses[-1]:.4f}")


def loss() -> None:
    table(
        f"Held-out loss after {STEPS} steps, over three seeds that tuning did not use",
        *("Method", "Loss", "Above the exact run of that seed, %", "Mean, %"),
    )
    exact: list[float] = []
    for name, link in (("exact", None), ("local steps", LINK)):
        losses = [train(METHODS[f"hetccl, {name}"], seed, link).losses[-1] for seed in (1, 2, 3)]
        exact = exact or losses
        above = [100 * (own / theirs - 1) for own, theirs in zip(losses, exact, strict=True)]
        row(name, spread(losses, 4), spread(above), f"{statistics.mean(above):.2f}")


def noise() -> None:
    """Tells the cost of int8 from the chance that any small change brings to a short run."""
    exact = METHODS["hetccl, exact"]
    nudged = exact._replace(settings={"lr": 1.001 * exact.settings["lr"]})
    seeds = range(1, 10)
    table(
        f"Held-out loss above the exact run of the same seed, over {len(seeds)} seeds",
        *("Change", "Each seed, %", "Mean, %", "Standard error, %"),
    )
    references = [train(exact, seed, None).losses[-1] for seed in seeds]
    for name, method in (("int8", METHODS["hetccl, int8"]), ("Learning rate +0.1%", nudged)):
        above = [
            100 * (train(method, seed, None).losses[-1] / reference - 1)
            for seed, reference in zip(seeds, references, strict=True)
        ]
        error = statistics.stdev(above) / len(above) ** 0.5
        listed = ", ".join(f"{each:.2f}" for each in above)
        row(name, listed, f"{statistics.mean(above):.2f}", f"{error:.2f}")


def race() -> None:
    table(
        f"{STEPS} steps over {LINK.mbit} Mb/s and {1e3 * LINK.round_trip:.0f} ms, emulated 2+2",
        *("Method", *(f"To a loss of {target}, s" for target in TARGET_LOSSES)),
        *("A step, ms", "Sent, MB", "Final loss"),
    )
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, method in METHODS.items():
        run = train(method, 1, LINK, LOOK_EVERY)
        reached = (f"{s:.1f}" if s else "never" for s in map(run.seconds_to, TARGET_LOSSES))
        step, sent = f"{1e3 * run.seconds[-1] / STEPS:.0f}", f"{run.sent / 1e6:.1f}"
        row(name, *reached, step, sent, f"{run.losses[-1]:.4f}")
        axes.plot(run.seconds, run.losses, label=name)
    for target in TARGET_LOSSES:
        axes.axhline(target, color="gray", linestyle=":")
    axes.set(xlabel="Wall time, s", ylabel="Held-out loss", xscale="log", ylim=(None, 3))
    axes.set_title("A small Llama on emulated devices, over 100 Mb/s and 50 ms")
    axes.legend()
    figure.savefig(PLOT, dpi=100)


if __name__ == "__main__":
    os.environ.setdefault("RUST_LOG", "warn")  # torchft logs every round.
    run_parts({"tune": tune, "loss": loss, "noise": noise, "race": race})
