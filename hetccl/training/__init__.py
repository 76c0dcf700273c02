"""Training on a pool of unequal devices."""

from hetccl.training.balance import Capacity, loss_scale, measure_capacities, split_batch
from hetccl.training.drift import find_drift, resync
from hetccl.training.elastic_sampler import ElasticSampler
from hetccl.training.mesh import island_mesh, local_device, shard_mesh
from hetccl.training.pipeline import split_layers
from hetccl.training.sampler import Sampler

__all__ = [
    "Capacity",
    "ElasticSampler",
    "Sampler",
    "find_drift",
    "island_mesh",
    "local_device",
    "loss_scale",
    "measure_capacities",
    "resync",
    "shard_mesh",
    "split_batch",
    "split_layers",
]
