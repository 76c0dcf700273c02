"""Training on several replicas of a model, under the user's own loop."""

from hetccl.replication.api import replicate
from hetccl.replication.job import Job

__all__ = ["Job", "replicate"]
