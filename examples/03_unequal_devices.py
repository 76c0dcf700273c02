"""Faster ranks take more of each batch, and the step stays that of one process on all of it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from hetccl import training

BATCH = 96

dist.init_process_group("hetccl")
device = training.local_device()

inputs = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0))
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
network = nn.Linear(8, 1).to(device)

# Time the model before DDP wraps it, so that no rank waits for another.
trial = inputs[:32].to(device)
capacities = training.measure_capacities(
    lambda: network(trial).sum().backward(), len(trial), limit=BATCH, seconds=0.5
)
network.zero_grad()
if dist.get_rank() == 0:
    print(f"the ranks take {training.split_batch(BATCH, capacities)} samples of a batch")

model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
sampler = training.Sampler(len(data), BATCH, capacities)
while sampler.epoch < 4:
    for (x, y), weight in sampler.load(data):
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        (loss * weight).backward()  # A rank with more samples counts for more.
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"epoch {sampler.epoch}: loss {loss.item():.6f}")

dist.destroy_process_group()
