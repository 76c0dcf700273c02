"""Measures the ways to save on a slow link. Arguments: compress, local, pipeline, advise."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness.figures import MIB, REPEATS, row, run_parts, spread, table
from harness.hosts import Host, hosts
from harness.llama import BUCKET_MB, LENGTH, VOCABULARY, Learner, sequences
from harness.long_link import LongLink, long_rails, sent_bytes
from harness.torch_jobs import Groups, run_job, timed
from harness.wire import linked_pair
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import hetccl
from hetccl import training

LAYOUT = "nvidia:2,amd:2"
LINK = LongLink(round_trip=0.05, mbit=100)
SYNC_EVERY = 32


@contextlib.contextmanager
def _slow_pair(mbit: int) -> Iterator[list[Host]]:
    with linked_pair([mbit]) as pair:
        for host in pair:
            host.shape_tightly("rail0", mbit)
        yield pair


def _compress(groups: Groups) -> None:
    store = dist.PrefixStore("own", groups["hetccl"].get_group_store())
    comm = hetccl.Communicator(store, dist.get_rank(), dist.get_world_size())
    array = torch.randn(8 * MIB, generator=torch.Generator().manual_seed(comm.rank))
    exact, out = torch.empty_like(array), torch.empty_like(array)
    comm.all_reduce(array, out=exact)
    runs: dict[str, list[float]] = {"none": [], "bf16": [], "int8": []}
    errors = {}
    for name in [*runs] * REPEATS:
        runs[name].append(timed(partial(comm.all_reduce, array, out=out, compress=name), 1))
        errors[name] = float((out - exact).norm() / exact.norm())
    for name, times in runs.items() if comm.rank == 0 else ():
        gains = [theirs / own for own, theirs in zip(times, runs["none"], strict=True)]
        row(name, spread(times, 3), spread(gains), f"{errors[name]:.2%}")


def compress() -> None:
    table(
        "All-reduce of 32 MiB of fp32 over 250 Mb/s, emulated 2+2",
        *("compress", "Seconds", "Times as fast", "Error, of the sum's norm"),
    )
    with _slow_pair(250) as pair:
        run_job(LAYOUT, _compress, pair)


def _steps(learner: Learner, rows: int, count: int) -> tuple[float, float]:
    """The seconds of a step, and the bytes that this host sends in one."""
    before, start = sent_bytes(), time.perf_counter()
    for _ in range(count):
        learner.step(sequences(rows, len(learner.losses) * 4 + dist.get_rank()))
    return (time.perf_counter() - start) / count, (sent_bytes() - before) / count


def _local(pause: float, groups: Groups) -> None:
    island, _groups = dist.new_subgroups(2)
    ways: dict[str, tuple[Any, Any, int]] = {
        "DDP inside each island only": (island, None, SYNC_EVERY),
        "DDP over all": (groups["hetccl"], None, 8),
        "Local steps with int8": (
            None,
            {"compress": "int8", "sync_every": SYNC_EVERY},
            2 * SYNC_EVERY,
        ),
    }
    alone = None
    for name, (group, options, count) in ways.items():
        learner = Learner(128, 4, pause, group)
        with contextlib.ExitStack() as stack:
            if options:
                stack.enter_context(
                    hetccl.replicate(
                        learner.model, learner.optimizer, bucket_cap_mb=BUCKET_MB, **options
                    )
                )
            _steps(learner, 1, 8)
            seconds, sent = _steps(learner, 1, count)
        alone = alone or seconds
        if dist.get_rank() == 0:
            row(name, f"{1e3 * seconds:.0f}", f"{alone / seconds:.1%}", f"{sent / 1e3:.1f}")


def local() -> None:
    table(
        f"A Llama step over {LINK.mbit} Mb/s and {1e3 * LINK.round_trip:.0f} ms, simulated devices",
        *("Method", "A step, ms", "Of the time computing", "Sent a step, kB"),
    )
    with hosts(2) as pair, long_rails(pair, LINK):
        for pause in (0.1, 0.3):
            run_job(LAYOUT, partial(_local, pause), pair)


class _Stage(nn.Module):
    def __init__(self, model: Any, layers: range) -> None:
        super().__init__()
        self.model, body = model, model.model
        if layers.start > 0:
            body.embed_tokens = nn.Identity()
        if layers.stop < len(body.layers):
            body.norm = model.lm_head = nn.Identity()
        body.layers = body.layers[layers.start : layers.stop]

    def forward(self, inputs: Tensor) -> Any:
        return self.model(input_ids=inputs, use_cache=False).logits


def _capacities(learner: Learner, count: int) -> list[training.Capacity]:
    """In rows a second, with `count` at a time."""
    rows = sequences(count, 0)
    return training.measure_capacities(
        lambda: learner.model(input_ids=rows, labels=rows).loss.backward(), count, seconds=0
    )


def _pipeline_step(learner: Learner, capacities: Any, rows: int) -> Callable[[], None]:
    """Returns a step in which each pipeline takes `rows` micro-batches of one row."""
    mesh = training.island_mesh("pipeline", data=-1)
    place, costs = mesh.get_local_rank("pipeline"), [1] * len(learner.model.model.layers)
    module = _Stage(learner.model, training.split_layers(costs, capacities, mesh)[place])
    stage = PipelineStage(module, place, 2, torch.device("cpu"), group=mesh.get_group("pipeline"))
    schedule = Schedule1F1B(
        stage,
        rows,
        lambda out, want: nn.functional.cross_entropy(out.view(-1, VOCABULARY), want[0]),
    )

    def step() -> None:
        batch = sequences(rows, mesh.get_local_rank("data"))
        schedule.step(*[batch] * stage.is_first, target=batch, return_outputs=False)
        gradients: Any = [parameter.grad for parameter in module.parameters()]
        dist.all_reduce(nn.utils.parameters_to_vector(gradients), group=mesh.get_group("data"))
        learner.optimizer.step()
        learner.optimizer.zero_grad()

    step()
    return step


def _pipeline(groups: Groups) -> None:
    micro_batches = 24
    learner = Learner(64, 12, 0.3 if dist.get_rank() < 2 else 0.6)
    capacities = _capacities(learner, 1)
    summed = sum(capacity.speed for capacity in capacities)
    step = _pipeline_step(learner, capacities, micro_batches)
    rates = [2 * micro_batches / timed(step, 1) for _ in range(3)]
    if dist.get_rank() == 0:
        speeds = f"{capacities[0].speed:.2f} and {capacities[2].speed:.2f}"
        row(speeds, spread(rates), spread([100 * rate / summed for rate in rates], 1))


def pipeline() -> None:
    table(
        "12 layers and 24 micro-batches over 100 Mb/s, on two fast and two slow simulated devices",
        *("Rows a second of a device alone", "Of the pipeline", "Of the summed speeds, %"),
    )
    with _slow_pair(100) as pair:
        run_job(LAYOUT, _pipeline, pair)


_ADVISED_ROWS, _ADVISED_PAUSE = 4, 0.16
"""Each device's rows a step, and its seconds for one."""


def _advice(model: Any, mbit: int, speed: float) -> list[dict[str, Any]]:
    nics = [{"names": "rail0", "gbps": mbit / 1e3}]
    described = [{"name": v, "vendor": v, "devices": 2, "nics": nics} for v in ("nvidia", "amd")]
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        cluster = Path(folder, "cluster.json")
        cluster.write_text(json.dumps({"hetccl": 1, "hosts": described}))
        command = [
            sys.executable,
            "-m",
            "hetccl.cli",
            "advise",
            str(cluster),
            "--model",
            folder,
            "--tcp",
        ]
        command += [f"--batch={4 * _ADVISED_ROWS}", f"--length={LENGTH}", "--json"]
        command += [f"--speed=nvidia={speed},amd={speed}"]
        output = subprocess.run(command, check=True, capture_output=True, timeout=60).stdout
    layouts: list[dict[str, Any]] = json.loads(output)["layouts"]
    return layouts


def _tokens_per_second(layout: str, make: Callable[..., Learner], capacities: Any) -> float:
    rows, tokens = _ADVISED_ROWS, 4 * _ADVISED_ROWS * LENGTH
    if layout == "a pipeline":
        return tokens / timed(_pipeline_step(make(), capacities, 2 * rows), 1)
    options: dict[str, Any] = {}
    if layout.startswith("island"):  # Both islands do so, each by itself.
        learner, rows = make(dist.new_subgroups(2)[0]), 2 * rows
        return tokens / min(timed(partial(learner.step, sequences(rows, 0)), 1) for _ in range(2))
    if layout.endswith("local steps"):
        options = {"compress": "int8", "sync_every": SYNC_EVERY}
    elif layout.endswith(("bf16", "int8")):
        options = {"compress": layout[-4:]}
    learner = make()
    if layout.startswith("sharding"):
        mesh = training.shard_mesh()
        for module in (*learner.model.model.layers, learner.model):
            fully_shard(module, mesh=mesh)
        learner.optimizer = torch.optim.AdamW(learner.model.parameters(), fused=True)
    with hetccl.replicate(learner.model, learner.optimizer, **options):
        _steps(learner, rows, 1)
        return tokens / timed(partial(_steps, learner, rows, 1), 1)


_MEASURED = ("island", "DDP", "DDP, int8", "DDP, local steps", "sharding in islands", "a pipeline")


def _advise(hidden: int, mbit: int, groups: Groups) -> None:
    make = partial(Learner, hidden, 4, _ADVISED_PAUSE)
    capacities = _capacities(make(), _ADVISED_ROWS)
    shared = [
        _advice(make().model, mbit, LENGTH * capacities[0].speed) if dist.get_rank() == 0 else None
    ]
    dist.broadcast_object_list(shared)
    advised: Any = {each["layout"]: each["tokens_per_second"] for each in shared[0] or ()}
    names = [
        next(name for name in advised if name == want or name.startswith(f"{want} 0"))
        for want in _MEASURED
    ]
    first = next(iter(advised))
    rates = {
        name: _tokens_per_second(name, make, capacities) for name in dict.fromkeys([*names, first])
    }
    if dist.get_rank() == 0:
        errors = (f"{rates[name]:.0f}, {advised[name] / rates[name] - 1:+.0%}" for name in names)
        row(hidden, mbit, *errors, f"{first}: {rates[first] / max(rates.values()):.0%}")


def advise() -> None:
    table(
        "Measured tokens a second on simulated devices, and the error of `hetccl advise`",
        *("Hidden size", "Mb/s", "One island", *_MEASURED[1:], "Its first choice, of the best"),
    )
    for hidden in (96, 160):
        for mbit in (25, 100, 250, 1000):
            with _slow_pair(mbit) as pair:
                run_job(LAYOUT, partial(_advise, hidden, mbit), pair)


if __name__ == "__main__":
    run_parts({"compress": compress, "local": local, "pipeline": pipeline, "advise": advise})
