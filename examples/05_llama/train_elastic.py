"""The same fine-tune, on ranks that may die, lag, leave and join while it runs."""

import contextlib
import socket
import zlib
from pathlib import Path
from typing import Annotated

import checkpoints
import command
import corpus
import llama
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from typer import Option

from hetccl import training
from hetccl.elastic import Drained, LeftOutError
from hetccl.elastic.training import ElasticTrainer


def main(
    text: command.Text,
    store: Annotated[
        str,
        Option(
            envvar="HETCCL_STORE", help="tcp://HOST:PORT of `hetccl store`, or etcd://HOST:PORT."
        ),
    ],
    ranks: Annotated[
        int,
        Option(min=1, envvar="HETCCL_INITIAL_RANKS", help="How many must come before it starts."),
    ] = 1,
    min_ranks: Annotated[int, Option(min=1, help="With fewer, it waits for more.")] = 1,
    shard: Annotated[bool, Option(help="Each torchrun is a replica, sharded by FSDP2.")] = False,
    model: command.Model = command.MODEL,
    output: Annotated[
        Path, Option(help="Each host saves here. A new job goes on from the newest.")
    ] = command.OUTPUT,
    batch: command.Batch = 16,
    limit: Annotated[int | None, Option(min=1, help="The most rows in one pass.")] = None,
    length: command.Length = 256,
    steps: command.Steps = None,
    lr: command.Rate = 1e-4,
    save_every: command.SaveEvery = 100,
) -> None:
    """Fine-tune a Llama on a text file. Start it once for each device, at any time."""
    if shard:  # torch's group is one replica, so that no other replica's death breaks it.
        dist.init_process_group("hetccl")
    else:
        dist.init_process_group("hetccl", store=dist.HashStore(), rank=0, world_size=1)
    device = training.local_device()
    torch.manual_seed(0)

    network, tokenizer = llama.load(model)
    rows = corpus.rows(corpus.read(text), tokenizer, length)
    tokens = corpus.digest(rows)
    run = {"tokens": tokens, "length": length, "model": model}
    if shard:
        llama.shard(network, init_device_mesh(device.type, (dist.get_world_size(),)))
    else:
        network.to(device)
    optimizer = torch.optim.AdamW(network.parameters())
    checkpoints.restore(
        output, run, network, optimizer, saved := training.Sampler(len(rows), batch)
    )
    optimizer.param_groups[0]["lr"] = lr
    steps = steps or saved.steps_per_epoch

    def loss(indices: list[int]) -> tuple[Tensor, int]:
        own = rows[indices]
        return llama.summed_loss(network, own.to(device)), int(llama.count_tokens(own))

    with ElasticTrainer(
        store,
        network,
        optimizer,
        samples=len(rows),
        global_batch=batch,
        micro_batch=limit,
        start=saved.step,
        initial_ranks=max(ranks, min_ranks),
        min_ranks=min_ranks,
        state={f"tokens {tokens}": torch.empty(0)},  # So that one with another text is refused.
    ) as trainer:
        is_first = trainer.id in trainer.members[: dist.get_world_size()]  # If no step is left.
        while trainer.steps < steps:
            try:
                step = trainer.backward(loss)
            except Drained:  # SIGTERM, as before a preemption. Every host may be getting one.
                checkpoints.save(output, run, network, optimizer, trainer.sampler)
                raise
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            if dist.get_rank() == 0:
                print(f"step {trainer.steps}: loss {step.loss:.4f}, rows {step.shares}", flush=True)
            is_first = trainer.id == min(step.shares)
            is_due = trainer.steps % save_every == 0 or trainer.steps == steps
            if is_due and is_first_to_use(output, trainer):
                checkpoints.save(output, run, network, optimizer, trainer.sampler)
    if is_first:
        checkpoints.export(output / "model", network, tokenizer)
    dist.destroy_process_group()


def is_first_to_use(folder: Path, trainer: ElasticTrainer) -> bool:
    """Whether this replica is the oldest of those that save in this folder of this host."""
    places = [f"{socket.gethostname()}:{folder.resolve()}"]
    dist.broadcast_object_list(places, src=0)  # Its shards must all answer alike.
    place = zlib.crc32(places[0].encode())
    with contextlib.suppress(LeftOutError):
        result = trainer.all_gather(torch.tensor(place))
        return bool(result.contributors[result.value.tolist().index(place)] == trainer.id)
    return False


if __name__ == "__main__":
    command.run(main)
