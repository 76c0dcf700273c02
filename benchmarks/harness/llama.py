"""A small Llama and its data, for the benchmarks of training."""

import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY, LENGTH = 256, 16
BUCKET_MB = 0.5
"""Small buckets overlap with backward, as those of 25 MiB do in a model of real size."""


class Learner:
    """A Llama and its optimizer. All of one size start from the same weights."""

    def __init__(self, hidden: int, layers: int, pause: float, group: Any = None) -> None:
        """A step sleeps `pause` seconds for each row, like a device that leaves the cores free."""
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=hidden,
            intermediate_size=3 * hidden,
            num_hidden_layers=layers,
            num_attention_heads=4,
        )
        self.model = LlamaForCausalLM(config)
        for layer in self.model.model.layers if pause else ():
            layer.register_forward_hook(partial(self._pause, pause / layers))
        if group is not None:
            self.model = nn.parallel.DistributedDataParallel(
                self.model,
                process_group=group,
                bucket_cap_mb=BUCKET_MB,
                gradient_as_bucket_view=True,
                forward_sync_buffers=False,  # They are constants.
            )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)
        self.losses: list[float] = []

    @staticmethod
    def _pause(seconds: float, layer: nn.Module, inputs: object, out: Tensor) -> None:
        """Sleeps a third of the time now, and two thirds before the layer's backward."""
        third = len(out) * seconds / 3
        time.sleep(third)
        out.register_hook(lambda _: time.sleep(2 * third))

    def step(self, rows: Tensor, weight: float = 1) -> None:
        loss = self.model(input_ids=rows, labels=rows, use_cache=False).loss
        (loss * weight).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())


def sequences(count: int, seed: int) -> Tensor:
    """Makes rows that count up by 1 to 4 at random, so that there is something to learn."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 5, (count, LENGTH), generator=generator).cumsum(1) % VOCABULARY
