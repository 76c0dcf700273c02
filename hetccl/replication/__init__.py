"""Training on several replicas of a model, under the user's own loop."""

from hetccl.replication.job import Job, replicate

__all__ = ["Job", "replicate"]
