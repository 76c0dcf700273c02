"""The model, its loss, and how fast this rank runs it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from corpus import IGNORED
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

TINY = "tiny"


def load(name: str) -> tuple[Any, Any]:
    """The model and its tokenizer, by hub name or folder. `TINY` is random, and reads bytes."""
    if name != TINY:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.train(), transformers.AutoTokenizer.from_pretrained(name)
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config), tokenizer


def shard(model: Any, mesh: DeviceMesh) -> None:
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def count_tokens(rows: Tensor) -> Tensor:
    return (rows[:, 1:] != IGNORED).sum()


def summed_loss(model: nn.Module, rows: Tensor) -> Tensor:
    """A sum over tokens, and not a mean, because the ranks have different numbers of them."""
    with torch.autocast(rows.device.type, torch.bfloat16, enabled=not rows.is_cpu):
        logits = model(input_ids=rows[:, :-1].clamp(min=0), use_cache=False).logits
    return summed_cross_entropy(logits, rows[:, 1:])


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


def trial_step(model: Any, rows: Tensor) -> Callable[[], None]:
    """A step to time, on two layers of the model, since all of it may fit only when sharded."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = min(2, config.num_hidden_layers)
    with rows.device:
        trial = type(model)(config)
    return lambda: summed_loss(trial, rows).backward()
