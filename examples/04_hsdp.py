"""Shards the model inside each island, replicates it across them, and keeps the replicas equal."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from hetccl import training

dist.init_process_group("hetccl")
device = training.local_device()
mesh = training.island_mesh()
if dist.get_rank() == 0:
    print(f"each row is one replica: {mesh.mesh.tolist()}")

model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 1))
training.resync(model)  # Unlike DDP, FSDP2 does not start the ranks from the same weights.
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

torch.manual_seed(dist.get_rank())
for step in range(1, 61):
    x = torch.randn(32, 8, device=device)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        # All replicas get the same gradients, but vendors' optimizers round differently.
        drift = training.resync(model, optimizer, mesh.get_group("replicate"))
        if dist.get_rank() == 0:
            print(f"step {step}: {len(drift)} tensors had drifted, loss {loss.item():.6f}")

dist.destroy_process_group()
