"""Training on a pool of unequal devices."""

from hetccl.training.balance import Capacity, loss_scale, measure_capacities, split_batch
from hetccl.training.sampler import Sampler

__all__ = ["Capacity", "Sampler", "loss_scale", "measure_capacities", "split_batch"]
