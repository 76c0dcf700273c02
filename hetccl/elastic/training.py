"""The public path of `ElasticTrainer`, which is built on `hetccl.replication`."""

from hetccl.replication.trainer import ElasticTrainer, Loss, Step

__all__ = ["ElasticTrainer", "Loss", "Step"]
