"""Collectives that let NVIDIA, AMD and Ascend devices train one model together."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

# Run from a checkout, this folder would otherwise hide the installed subpackages.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from hetccl.communicator import Communicator
    from hetccl.core.work import Work
    from hetccl.elastic import ElasticGroup
    from hetccl.engine.errors import (
        DeadlineError,
        HetcclError,
        MismatchError,
        PeerLostError,
        UsageError,
        VendorError,
    )
    from hetccl.replication import replicate

__all__ = [
    "Communicator",
    "DeadlineError",
    "ElasticGroup",
    "HetcclError",
    "MismatchError",
    "PeerLostError",
    "UsageError",
    "VendorError",
    "Work",
    "replicate",
]
_MODULES = {
    "Communicator": "communicator",
    "ElasticGroup": "elastic",
    "Work": "core.work",
    "replicate": "replication",
}


def __getattr__(name: str) -> object:
    """Loads on first use, since every `import torch` imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'hetccl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hetccl.{_MODULES.get(name, 'engine.errors')}"), name)
