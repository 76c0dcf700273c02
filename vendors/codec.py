"""The compression formats of `hetccl.engine.compression`, in torch's operations on any device."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hetccl.engine import compression
from hetccl.engine.compression import INT8_BLOCK, INT8_INFINITY, INT8_NAN

if TYPE_CHECKING:
    from torch import Generator, Tensor

_SPECIALS = {INT8_INFINITY: math.inf, -INT8_INFINITY: -math.inf, INT8_NAN: math.nan}


class Int8Blocks:
    """Views of one slice, its encoded form and the memory to work in. Nothing is allocated."""

    def __init__(self, plain: Tensor, encoded: Tensor, work: Tensor) -> None:
        """`encoded` is int8, and `work` float32."""
        import torch

        self._torch, self._plain = torch, plain
        blocks = -(-len(plain) // INT8_BLOCK)
        padded = blocks * INT8_BLOCK
        self._codes = encoded.view(blocks, -1)[:, :INT8_BLOCK]
        self._stored_scales = encoded.view(torch.float32).view(blocks, -1)[:, -1:]
        self._values, self._spare = work[: 2 * padded].view(2, blocks, INT8_BLOCK)
        self._scales = work[2 * padded :].view(blocks, 1)
        self._elements, self._padding = work[: len(plain)], work[len(plain) : padded]
        self._mask = work[padded:].view(torch.bool)[:padded].view(blocks, INT8_BLOCK)

    def encode(self, generator: Generator) -> None:
        torch, values, spare, scales = self._torch, self._values, self._spare, self._scales
        self._elements.copy_(self._plain)
        self._padding.zero_()
        torch.nan_to_num(values, 0, 0, 0, out=spare)
        torch.amax(spare.abs_(), 1, keepdim=True, out=scales)
        scales.mul_(1 / compression.INT8_LARGEST).clamp_(min=compression.INT8_SMALLEST_SCALE)
        values.div_(scales).add_(spare.uniform_(generator=generator)).floor_()
        self._codes.copy_(values.nan_to_num_(INT8_NAN, INT8_INFINITY, -INT8_INFINITY))
        self._stored_scales.copy_(scales)

    def decode(self) -> None:
        """The special values are written last and as constants, since vendors' NaNs differ."""
        self._values.copy_(self._codes).mul_(self._stored_scales)
        self._plain.copy_(self._elements)
        for code, value in _SPECIALS.items():
            self._torch.eq(self._codes, code, out=self._mask)
            self._plain.masked_fill_(self._mask.view(-1)[: len(self._plain)], value)
