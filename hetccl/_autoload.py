"""Registers the backend. This runs inside every `import torch`, so it loads nothing else."""

import functools
import inspect
import logging
import os
import re
from collections.abc import Callable
from typing import Any

_log = logging.getLogger("hetccl")
_REPLACED = re.compile(r"\b(nccl|hccl|undefined)\b")  # torch calls an unnamed backend `undefined`.


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "hetccl" not in dist.Backend.backend_list:
        # The first device goes into the store's prefix, so it is the same for every vendor.
        dist.Backend.register_backend("hetccl", _create, extended_api=True, devices=["cpu", "cuda"])
        if _replaces_nccl():
            # Lightning and torchtitan look the default up, and then name it.
            for device in ("cpu", "cuda", "npu"):
                dist.Backend.default_device_backend_map[device] = "hetccl"
            c10d = dist.distributed_c10d
            c10d._new_process_group_helper = _replacing(c10d._new_process_group_helper)


def _create(options: Any, _: object) -> Any:
    from hetccl.torch_backend import ProcessGroupHetccl
    from hetccl.torch_backend.reconfigure import ReconfigurableProcessGroup

    if getattr(options, "enable_reconfigure", False):
        return ReconfigurableProcessGroup(options)
    return ProcessGroupHetccl(options)


def _replaces_nccl() -> bool:
    value = os.environ.get("HETCCL_REPLACE_NCCL", "").strip().lower()
    if value not in ("", "0", "1", "false", "true"):  # An error would break `import torch`.
        _log.warning("ignoring HETCCL_REPLACE_NCCL, which is %r; set it to 0 or 1", value)
    return value in ("1", "true")


def _replacing(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function in which both `init_process_group` and `new_group` end."""
    import torch.distributed as dist

    signature = inspect.signature(create_group)
    is_first = True

    @functools.wraps(create_group)
    def create_with_hetccl(*args: Any, **named: Any) -> Any:
        nonlocal is_first
        call = signature.bind(*args, **named)
        asked = str(call.arguments["backend"])
        backend = _REPLACED.sub("hetccl", asked)
        call.arguments["backend"] = dist.Backend(backend)
        if is_first and "hetccl" in backend:
            is_first = False
            if call.arguments["group_rank"] == 0:
                _log.warning(
                    '"nccl", "hccl" and the default backend mean hetccl, since '
                    "HETCCL_REPLACE_NCCL is set"
                )
        return create_group(*call.args, **call.kwargs)

    return create_with_hetccl
