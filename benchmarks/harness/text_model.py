"""A small Llama that learns real text: the language reference that comes with Python."""

import math
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

ROWS, LENGTH = 4, 64
"""A rank's batch. A token is a byte."""
_WARM_UP_STEPS = 30
_HELD_OUT_EVERY = 40


def _rows() -> tuple[Tensor, Tensor]:
    """The rows to train on, and those held out. Paragraphs that the text repeats count once."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    tokens = torch.tensor([*"\n\n".join(paragraphs).encode()])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    is_held_out = torch.arange(len(rows)) % _HELD_OUT_EVERY == 0
    return rows[~is_held_out], rows[is_held_out]


_TRAINING, _HELD_OUT = _rows()


class TextLearner:
    """One rank's model, optimizer, schedule and data. They are the same for every method."""

    def __init__(self, seed: int, rank: int, lr: float, steps: int) -> None:
        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=64,
            intermediate_size=192,
            num_hidden_layers=4,
            num_attention_heads=4,
        )
        self.model = LlamaForCausalLM(config)
        self.wrapped: nn.Module = self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr, (0.9, 0.95), fused=True)

        def factor(step: int) -> float:
            cosine = (1 + math.cos(math.pi * step / steps)) / 2
            return min(1, (step + 1) / _WARM_UP_STEPS) * (0.1 + 0.9 * cosine)

        self._scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)
        self._order = torch.Generator().manual_seed(1000 * seed + rank)

    def step(self) -> None:
        rows = _TRAINING[torch.randint(len(_TRAINING), (ROWS,), generator=self._order)]
        self.optimizer.zero_grad()
        self.wrapped(input_ids=rows, labels=rows, use_cache=False).loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self._scheduler.step()

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    @torch.no_grad()
    def held_out_loss(self, weights: Tensor) -> float:
        """Replaces the model's weights."""
        nn.utils.vector_to_parameters(weights, self.model.parameters())
        return float(self.model(input_ids=_HELD_OUT, labels=_HELD_OUT, use_cache=False).loss)
