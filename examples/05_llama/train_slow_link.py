"""The same fine-tune, with compression and local steps, for islands that a slow link joins."""

from pathlib import Path
from typing import Annotated

import checkpoints
import command
import corpus
import llama
import torch
import torch.distributed as dist
from train import measure, report
from typer import Option

import hetccl
from hetccl import training


def main(
    text: command.Text,
    compress: Annotated[
        str | None, Option(help="Round what crosses between islands: bf16 or int8.")
    ] = None,
    sync_every: Annotated[
        int, Option(min=1, help="The steps that each island takes alone between two merges.")
    ] = 1,
    shard: Annotated[bool, Option(help="Shard the model inside each island.")] = False,
    model: command.Model = command.MODEL,
    output: Annotated[
        Path, Option(help="Each host saves here. A run goes on from the newest checkpoint.")
    ] = command.OUTPUT,
    batch: command.Batch = 16,
    length: command.Length = 256,
    steps: command.Steps = None,
    lr: command.Rate = 1e-4,
    save_every: command.SaveEvery = 100,
) -> None:
    """Fine-tune a Llama on a text file, and send less between the islands."""
    dist.init_process_group("hetccl")
    device = training.local_device()
    torch.manual_seed(0)

    network, tokenizer = llama.load(model)
    rows = corpus.rows(corpus.read(text), tokenizer, length)
    sampler = training.Sampler(len(rows), batch, measure(network, rows, batch, None))
    steps = steps or sampler.steps_per_epoch
    if shard:
        llama.shard(network, training.shard_mesh())
    else:
        network.to(device)
    optimizer = torch.optim.AdamW(network.parameters())

    with hetccl.replicate(
        network,
        optimizer,
        compress=compress,
        sync_every=sync_every,
        checkpoint=output / "checkpoints",
        save_every=save_every,
        state={f"tokens {corpus.digest(rows)}": torch.empty(0)},  # Refuses another text.
    ) as job:
        optimizer.param_groups[0]["lr"] = lr
        while job.steps < steps:
            share = sampler.share(job.steps)
            own = rows[share.indices]
            tokens = llama.count_tokens(own)
            loss = llama.summed_loss(network, own.to(device)) / tokens
            job.weigh(loss, tokens if share.weight else 0).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            report(f"step {job.steps}: rank 0's loss {loss.item():.4f}")
    checkpoints.export(output / "model", network, tokenizer)
    report(f"the model is in {output / 'model'}")
    dist.destroy_process_group()


if __name__ == "__main__":
    command.run(main)
