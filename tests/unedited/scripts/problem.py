"""A model and its data. Each step takes all samples, so their order makes no difference."""

import torch
from torch import nn

SAMPLES, STEPS, RATE = 12, 3, 0.5
DATA = torch.randn(SAMPLES, 10, generator=torch.Generator().manual_seed(1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(10, 31), nn.Tanh(), nn.Linear(31, 10))

    def forward(self, x):
        return {"loss": nn.functional.mse_loss(self.layers(x), x.flip(-1))}


def report(parameters, group=None):
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    print("\nRESULT", torch.distributed.get_backend(group), flat.device.type, *flat.tolist())
