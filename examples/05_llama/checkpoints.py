"""Saves and restores a run. Only rank 0 touches the disk, so the hosts need not share one."""

import os
import secrets
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.optim import Optimizer

from hetccl.training import Sampler

VERSION = 1
FILE = "checkpoint.pt"
# Whole tensors, so that a run can go on with other ranks, or another kind of parallelism.
_GATHERED = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
_BROADCAST = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


def save(
    folder: Path, run: dict[str, Any], model: nn.Module, optimizer: Optimizer, sampler: Sampler
) -> None:
    """A crash leaves the previous checkpoint whole."""
    weights, moments = states.get_state_dict(model, optimizer, options=_GATHERED)
    if dist.get_rank() == 0:
        header = {"run": {"version": VERSION, **run}, "sampler": sampler.state_dict()}
        partial = folder / f"{FILE}.{secrets.token_hex(4)}.partial"  # Hosts may share the folder.
        with open(partial, "wb") as file:
            torch.save({"header": header, "model": weights, "optimizer": moments}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / FILE)


def restore(
    folder: Path, run: dict[str, Any], model: nn.Module, optimizer: Optimizer, sampler: Sampler
) -> None:
    """Go on from the folder's checkpoint, if it has one. It must be of the same `run`."""
    saved: dict[str, Any] = {"header": None, "model": {}, "optimizer": {}}
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / FILE).exists():
            saved = _read(folder / FILE)
    dist.broadcast_object_list(headers := [saved["header"]], src=0)
    if (header := headers[0]) is None:
        return
    for key, value in {"version": VERSION, **run}.items():
        if header["run"].get(key) != value:
            raise ValueError(
                f"{folder / FILE} was made with {key} {header['run'].get(key)}, and this run has "
                f"{value}; use the same, or another --output"
            )
    sampler.load_state_dict(header["sampler"])
    # Not set_state_dict, which skips the model on the ranks that pass no weights.
    states.set_optimizer_state_dict(model, optimizer, saved["optimizer"], options=_BROADCAST)
    states.set_model_state_dict(model, saved["model"], options=_BROADCAST)


def _read(path: Path) -> Any:
    try:
        return torch.load(path, mmap=True, weights_only=True)
    except (RuntimeError, OSError, UnpicklingError) as error:
        raise ValueError(f"{path} cannot be read; restore it, or use another --output") from error


def export(folder: Path, model: Any, tokenizer: Any) -> None:
    """As a folder that `from_pretrained` loads."""
    weights = states.get_model_state_dict(model, options=_GATHERED)
    if dist.get_rank() == 0:
        model = getattr(model, "module", model)  # Out of DDP's wrapper.
        if model.config.tie_word_embeddings:
            del weights["lm_head.weight"]  # Gathering shards makes it a second copy.
        model.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)
