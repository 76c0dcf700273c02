"""The arguments of `replicate`, and the checks that it makes before it meets anybody."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from hetccl.engine.compression import parse_compression
from hetccl.engine.errors import UsageError
from hetccl.settings import Settings

DEFAULT_RESYNC_EVERY, DEFAULT_BUCKET_MB = 100, 25
DEFAULT_OUTER_LR, DEFAULT_OUTER_MOMENTUM = 0.7, 0.9
DEFAULT_BUCKET_BYTES = DEFAULT_BUCKET_MB << 20
_POLICIES = ("initial_ranks", "min_ranks", "max_ranks", "on_loss", "straggler_timeout", "timeout")


@dataclass(frozen=True)
class Options:
    """`replicate` describes them. Only an adapter for a framework sets the last two."""

    store: str | None
    checkpoint: Path | None
    save_every: int | None
    compress: str | None
    sync_every: int
    outer_rates: tuple[float, float]
    """The outer optimizer's learning rate and momentum."""
    resync_every: int | None
    bucket_cap_mb: float
    policies: Mapping[str, Any]
    first_step: int = 0
    """The step of the model's state, unless a checkpoint has another."""
    more_facts: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls,
        *,
        store: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
        compress: str | None = None,
        sync_every: int = 1,
        outer_lr: float = DEFAULT_OUTER_LR,
        outer_momentum: float = DEFAULT_OUTER_MOMENTUM,
        resync_every: int | None = DEFAULT_RESYNC_EVERY,
        bucket_cap_mb: float = DEFAULT_BUCKET_MB,
        needs_store: bool = False,
        **policies: Any,
    ) -> Self:
        store = store or os.environ.get("HETCCL_STORE")
        if needs_store and not store:
            raise UsageError("no store is named; give its URL, or use `hetccl run --elastic`")
        folder = None if checkpoint is None else Path(checkpoint).expanduser().absolute()
        return cls(
            store,
            folder,
            save_every,
            compress,
            sync_every,
            (outer_lr, outer_momentum),
            resync_every,
            bucket_cap_mb,
            policies,
        )

    def __post_init__(self) -> None:
        for name in ("save_every", "resync_every"):
            steps = getattr(self, name)
            if steps is not None and not (isinstance(steps, int) and steps >= 1):
                raise UsageError(f"{name} is {steps!r}; give a number of steps from 1 up, or None")
        if self.save_every and self.checkpoint is None:
            raise UsageError("save_every needs a folder to save in; give it as `checkpoint`")
        if not (isinstance(self.sync_every, int) and self.sync_every >= 1):
            raise UsageError(f"sync_every is {self.sync_every!r}; give a number of steps from 1 up")
        lr, momentum = self.outer_rates
        if not (0 < lr < math.inf and 0 <= momentum < 1):
            raise UsageError(
                f"outer_lr is {lr} and outer_momentum {momentum}; give a rate above 0, and a "
                "momentum from 0 to below 1"
            )
        if self.compress is not None:
            parse_compression(self.compress)
        if not 0 < self.bucket_cap_mb < math.inf:
            raise UsageError(f"bucket_cap_mb is {self.bucket_cap_mb}; give a size above 0")
        for name in self.policies:
            if name not in _POLICIES:
                raise UsageError(f"replicate has no argument {name}; its policies are {_POLICIES}")
            if not self.store and name != "timeout":
                raise UsageError(f"{name} is for an elastic job; give a `store`, or leave it out")
        if not self.store and not dist.is_initialized():
            raise UsageError(
                'call torch.distributed.init_process_group("hetccl") first, or give a `store`'
            )

    @property
    def timeout(self) -> float | None:
        return self.policies.get("timeout")

    @property
    def bucket_bytes(self) -> int:
        return int(self.bucket_cap_mb * (1 << 20))

    def facts(self) -> list[str]:
        """The settings in which the members must agree."""
        settings = {
            "compress": self.compress or Settings.from_env().compress or "none",
            "sync_every": self.sync_every,
            "outer_lr and outer_momentum": tuple(map(float, self.outer_rates)),
            "resync_every": self.resync_every,
            "bucket_cap_mb": float(self.bucket_cap_mb),
        }
        return [*(f"{name}={value}" for name, value in settings.items()), *self.more_facts]


def check_training(model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise UsageError("replicate takes the place of DDP; pass the model without that wrapper")
    known = set(model.parameters())
    for number, group in enumerate(optimizer.param_groups):
        if any(p.requires_grad and p not in known for p in group["params"]):
            raise UsageError(
                f"group {number} of the optimizer has a parameter that the model lacks; make the "
                "optimizer after `fully_shard`, and put all that it trains into one module"
            )
    for name in state:
        if name in ("model", "optimizer") or name.startswith("hetccl."):
            raise UsageError(f"state[{name!r}] has a name that replicate uses; choose another")
