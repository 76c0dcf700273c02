"""The same fine-tune as a pipeline, in which only activations cross between the islands."""

from pathlib import Path
from typing import Annotated, Any

import checkpoints
import command
import corpus
import llama
import torch
import torch.distributed as dist
from stages import Stage
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from train import report, require_same
from typer import Option

from hetccl import training

_STATE_BYTES = 16
"""For each parameter: its weight, its gradient and Adam's two moments."""


def main(
    text: command.Text,
    model: command.Model = command.MODEL,
    output: Annotated[
        Path, Option(help="On rank 0's host. A run goes on from the checkpoint there.")
    ] = command.OUTPUT,
    batch: command.Batch = 16,
    length: command.Length = 256,
    steps: command.Steps = None,
    lr: command.Rate = 1e-4,
    save_every: command.SaveEvery = 100,
) -> None:
    """Fine-tune a Llama on a text file, with its layers split among the islands."""
    dist.init_process_group("hetccl")
    device = training.local_device()
    torch.manual_seed(0)

    network, tokenizer = llama.load(model)
    rows = corpus.rows(corpus.read(text), tokenizer, length)
    run = {"tokens": corpus.digest(rows), "length": length}
    sampler = training.Sampler(len(rows), batch)
    steps = steps or sampler.steps_per_epoch
    require_same({**run, "batch": batch, "steps": steps, "lr": lr, "save-every": save_every})
    run["model"] = model
    training.resync(network)
    optimizer = torch.optim.AdamW(network.parameters())
    checkpoints.restore(output, run, network, optimizer, sampler)

    mesh = training.island_mesh("pipeline", data=-1)
    (stages, width), place = mesh.shape, mesh.get_local_rank("pipeline")
    stage = Stage(network, split(network, rows[:1].to(device), mesh)[place], mesh).to(device)
    optimizer.load_state_dict(optimizer.state_dict())  # Moves the stage's moments to its device.
    optimizer.param_groups[0]["lr"] = lr
    micro_batches = max(stages, -(-min(batch, len(rows)) // width))  # Of one row each.
    pipe = PipelineStage(stage, place, stages, device, group=mesh.get_group("pipeline"))
    schedule = Schedule1F1B(pipe, micro_batches, llama.summed_cross_entropy, scale_grads=False)

    while sampler.step < steps:
        whole = rows[sampler.batch(sampler.step)]
        own = whole[mesh.get_local_rank("data") :: width]
        padding = (0, 0, 0, micro_batches - len(own))
        own = torch.nn.functional.pad(own, padding, value=corpus.IGNORED).to(device)
        losses: list[Tensor] = []
        inputs = [own[:, :-1].clamp(min=0)] if stage.is_first else []
        schedule.step(*inputs, target=own[:, 1:], losses=losses, return_outputs=False)
        tokens = int(llama.count_tokens(whole))
        stage.average_and_clip_gradients(tokens, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        sampler.step += 1
        if sampler.step % save_every == 0 or sampler.step == steps:
            dist.all_reduce(loss := sum(losses, torch.zeros((), device=device)).detach())
            stage.gather(network, optimizer)
            checkpoints.save(output, run, network, optimizer, sampler)
            report(f"step {sampler.step}: loss {float(loss) / tokens:.4f}, saved a checkpoint")
    checkpoints.export(output / "model", network, tokenizer)
    report(f"the model is in {output / 'model'}")
    dist.destroy_process_group()


def split(network: Any, row: Tensor, mesh: DeviceMesh) -> list[range]:
    """Each stage's layers. A layer's time is taken to follow its number of parameters."""
    sizes = [sum(each.numel() for each in layer.parameters()) for layer in network.model.layers]
    sizes[-1] += network.lm_head.weight.numel()
    held = [_STATE_BYTES * size for size in sizes]
    held[0] += _STATE_BYTES * network.model.embed_tokens.weight.numel()
    capacities = training.measure_capacities(llama.trial_step(network, row), 1, seconds=1)
    layers = training.split_layers(sizes, capacities, mesh, layer_bytes=held)
    report(f"the stages take {[len(each) for each in layers]} layers")
    return layers


if __name__ == "__main__":
    command.run(main)
