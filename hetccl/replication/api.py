"""`hetccl.replicate`."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hetccl.replication.job import Job
from hetccl.replication.local_steps.job import LocalStepsJob
from hetccl.replication.options import (
    DEFAULT_BUCKET_MB,
    DEFAULT_OUTER_LR,
    DEFAULT_OUTER_MOMENTUM,
    DEFAULT_RESYNC_EVERY,
    Options,
)


def replicate(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    store: str | None = None,
    state: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    compress: str | None = None,
    sync_every: int = 1,
    outer_lr: float = DEFAULT_OUTER_LR,
    outer_momentum: float = DEFAULT_OUTER_MOMENTUM,
    resync_every: int | None = DEFAULT_RESYNC_EVERY,
    bucket_cap_mb: float = DEFAULT_BUCKET_MB,
    **policies: Any,
) -> Job:
    """From now on, `backward()` leaves in each `grad` the mean over all replicas of the model.

    Call it in place of the DDP wrapper, or after `fully_shard`. It returns once the model, the
    optimizer and the objects in `state` hold the job's values. With a `store`, or HETCCL_STORE, the
    job is elastic and `policies` are those of `ElasticGroup`. Otherwise its members are the ranks
    of torch's default group.

    `compress` rounds what crosses a border. With `sync_every` above 1, the mean is over the island
    alone, and the islands merge their weights in the background, once in so many steps.
    """
    options = Options.parse(
        store=store,
        checkpoint=checkpoint,
        save_every=save_every,
        compress=compress,
        sync_every=sync_every,
        outer_lr=outer_lr,
        outer_momentum=outer_momentum,
        resync_every=resync_every,
        bucket_cap_mb=bucket_cap_mb,
        **policies,
    )
    kind = Job if sync_every == 1 else LocalStepsJob
    return kind(model, optimizer, state or {}, options)
