"""An ordinary DDP script. Where it said "nccl", it says "hetccl"."""

import torch
import torch.distributed as dist
from torch import nn

from hetccl.training import local_device

dist.init_process_group("hetccl")
device = local_device()  # "cuda" on NVIDIA and AMD, "npu" on Ascend, and otherwise "cpu".

# DDP starts every rank from rank 0's weights. A seed would not: vendors' generators differ.
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

torch.manual_seed(dist.get_rank())
for step in range(1, 41):
    x = torch.randn(32, 8, device=device)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.6f}")

dist.destroy_process_group()
