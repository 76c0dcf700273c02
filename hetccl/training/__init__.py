"""Training on a pool of unequal devices."""

from hetccl.training.balance import Capacity, loss_scale, measure_capacities, split_batch
from hetccl.training.drift import find_drift, resync
from hetccl.training.mesh import island_mesh, local_device
from hetccl.training.sampler import Sampler

__all__ = [
    "Capacity",
    "Sampler",
    "find_drift",
    "island_mesh",
    "local_device",
    "loss_scale",
    "measure_capacities",
    "resync",
    "split_batch",
]
