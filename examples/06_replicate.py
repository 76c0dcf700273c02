"""An ordinary loop that survives lost ranks under `hetccl run --elastic`, and can resume."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import hetccl
from hetccl import training

if "HETCCL_STORE" in os.environ:  # Each member is a torch job of its own.
    dist.init_process_group("hetccl", store=dist.HashStore(), rank=0, world_size=1)
else:
    dist.init_process_group("hetccl")
device = training.local_device()

torch.manual_seed(0)
inputs = torch.randn(1000, 16)
dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = training.ElasticSampler(len(dataset), batch_size=16)
folder = sys.argv[1] if len(sys.argv) > 1 else "replicate-output"

with hetccl.replicate(
    model, optimizer, state={"sampler": sampler}, checkpoint=folder, save_every=20
) as job:
    while sampler.epoch < 3:
        for (x, y), count in sampler.load(dataset):
            loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
            job.weigh(loss, count).backward()
            optimizer.step()
            optimizer.zero_grad()
    if job.id == min(job.members):
        error = nn.functional.mse_loss(model(inputs.to(device)), dataset.tensors[1].to(device))
        print(f"after {job.steps} steps on members {job.members}, the loss is {error:.3f}")
dist.destroy_process_group()
