"""The training figures in docs/benchmarks.md. Arguments: some of llama, unequal and busy."""

import itertools
import statistics
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from harness.figures import MIB, REPEATS, row, run_parts, spread, table
from harness.hosts import Host
from harness.llama import Learner, sequences
from harness.torch_jobs import Groups, checked, run_job, timed
from harness.wire import MBIT, WIRE_BYTES, linked_pair
from torch import Tensor

from hetccl import training

BACKENDS = ("hetccl", "gloo")


def _llama(pair: list[Host], rows: int, pause: float, rates: list[int], groups: Groups) -> str:
    rank, size = dist.get_rank(), dist.get_world_size()
    ours, gloo, alone = (Learner(128, 4, pause, groups.get(name)) for name in (*BACKENDS, ""))

    def seconds(learner: Learner) -> float:
        return timed(lambda: learner.step(sequences(rows, len(learner.losses) * size + rank)), 2)

    for learner in (ours, gloo, alone):
        seconds(learner)
    for mbit in rates:
        for host in pair if rank == 0 else ():
            host.shape("rail0", mbit)
        runs = [[seconds(each) for each in (alone, gloo, ours)] for _ in range(REPEATS)]
        cells = [f"{1e3 * statistics.median(times):.0f}" for times in zip(*runs, strict=True)]
        cells.append(spread([100 * (1 - none / theirs) for none, theirs, _ in runs], 0))
        cells.append(spread([100 * (1 - own / theirs) for _, theirs, own in runs], 0))
        if rank == 0:
            row("Simulated" if pause else "CPU", mbit, *cells)
    apart = torch.tensor(ours.losses).sub(torch.tensor(gloo.losses)).abs().max()
    dist.all_reduce(apart, dist.ReduceOp.MAX)
    if not apart < 1e-3:
        raise RuntimeError(f"the loss curves of hetccl and Gloo are {apart} apart")
    nbytes = sum(parameter.nbytes for parameter in alone.model.parameters())
    return (
        f"{nbytes / MIB:.1f} MiB of gradients. In {len(ours.losses)} steps the loss went from "
        f"{ours.losses[0]:.2f} to {ours.losses[-1]:.2f}, within {apart:.0e} of Gloo's on every rank"
    )


def llama() -> None:
    table(
        "A Llama step under DDP, emulated nvidia + amd, 4+4 ranks, one shaped link",
        *("Devices", "Link, Mb/s", "No communication, ms", "Gloo, ms", "hetccl, ms"),
        *("Gloo communicates, %", "hetccl is shorter by, %"),
    )
    cases = (1, 0.6, [30, 40, 50, 150]), (32, 0, [35, 70, 150])
    with linked_pair() as pair:
        notes = [run_job("nvidia:4,amd:4", partial(_llama, pair, *case), pair)[0] for case in cases]
    print("", *notes, sep="\n")


def _unequal(batch: int, pause: float, groups: Groups) -> list[list[float]]:
    data = sequences(4 * batch, 0)
    alone, ballast, together = (Learner(64, 2, pause, g) for g in (None, None, groups["hetccl"]))

    def step(learner: Learner, rows: Tensor, weight: float = 1) -> None:
        if dist.get_rank() == 1:
            ballast.step(rows)
        learner.step(rows, weight)

    def epoch(sampler: training.Sampler) -> None:
        for share in sampler:
            step(together, data[share.indices], share.weight)

    equal = training.Sampler(len(data), batch)
    epoch(equal)
    runs = []
    trial = data[: batch // 2]
    for _ in range(2 * REPEATS):
        capacities = training.measure_capacities(lambda: step(alone, trial), len(trial), seconds=1)
        ideal = len(data) / sum(capacity.speed for capacity in capacities)
        samplers = training.Sampler(len(data), batch, capacities), equal
        runs.append([100 * ideal / timed(partial(epoch, each), 1) for each in samplers])
    return runs


def unequal() -> None:
    table(
        "Throughput as a share of the sum of two ranks' own, one of them at half speed",
        *("Devices", "Split by speed, %", "Split equally, %"),
    )
    for devices, batch, pause in (("Simulated", 24, 0.02), ("CPU", 240, 0)):
        runs = run_job("nvidia:1,amd:1", partial(_unequal, batch, pause))[0]
        row(devices, *(spread(column, 0) for column in zip(*runs, strict=True)))


def _spin(is_over: Callable[[], bool]) -> None:
    while not is_over():
        for _ in range(50_000):  # About a millisecond in which Python holds the GIL.
            pass


def _poll(work: Any) -> None:
    _spin(work.is_completed)


def _await_callback(work: Any) -> None:
    done = threading.Event()
    work.get_future().add_done_callback(lambda _: done.set())
    _spin(done.is_set)


def _busy(groups: Groups) -> dict[str, list[list[float]]]:
    def all_reduce(name: str, meanwhile: Callable[[Any], None]) -> None:
        work = dist.all_reduce(x, group=groups[name], async_op=True)
        meanwhile(work)
        work.wait()

    x = torch.zeros(WIRE_BYTES // 4)
    ways = (lambda _: None, _poll, _await_callback)
    runs: dict[str, list[list[float]]] = {name: [] for name in BACKENDS}
    for name in BACKENDS:
        checked("all_reduce", WIRE_BYTES, groups[name])
    for _, name in itertools.product(range(REPEATS), BACKENDS):
        runs[name].append([timed(partial(all_reduce, name, way), 3) for way in ways])
    return runs


def busy() -> None:
    table(
        f"Async all-reduce of {WIRE_BYTES // MIB} MiB, emulated nvidia + amd, {MBIT} Mb/s",
        *("Ranks", "Backend", "Idle, ms", "Spinning, ratio", "Until a callback, ratio"),
    )
    with linked_pair() as pair:
        for shape, layout in (("1+1", "nvidia:1,amd:1"), ("2+2", "nvidia:2,amd:2")):
            for name, runs in run_job(layout, _busy, pair)[0].items():
                ratios = (spread([run[way] / run[0] for run in runs]) for way in (1, 2))
                row(shape, name, spread([1e3 * run[0] for run in runs], 0), *ratios)


if __name__ == "__main__":
    run_parts({"llama": llama, "unequal": unequal, "busy": busy})
