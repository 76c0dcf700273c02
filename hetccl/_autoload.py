"""Registers the backend. This runs inside every `import torch`, so it loads nothing else."""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "hetccl" not in dist.Backend.backend_list:
        # The first device goes into the store's prefix, so it is the same for every vendor.
        dist.Backend.register_backend("hetccl", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _: object) -> Any:
    from hetccl.torch_backend import ProcessGroupHetccl

    return ProcessGroupHetccl(options)
