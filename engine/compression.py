"""The formats in which a sum can cross a border in fewer bytes.

`bf16` rounds each element to the nearest bfloat16. `int8` stores blocks of 128 elements: a byte for
each, and then the block's scale as a float32. An element is its byte times the scale, which every
vendor computes alike. Three bytes are reserved for the elements that are not finite.
"""

from enum import StrEnum
from typing import NamedTuple

from hetccl.engine.datatypes import DType
from hetccl.engine.errors import UsageError

# kernels/codec.hpp has the same figures.
INT8_BLOCK = 128
INT8_LARGEST = 125.99
"""What a block's largest finite element is scaled to. Rounding up then gives at most 126."""
INT8_SMALLEST_SCALE = 2.0**-126
"""Some devices take anything smaller for zero."""
INT8_INFINITY, INT8_NAN = 127, -128
_SCALE_BYTES = 4


class Compression(StrEnum):
    BF16 = "bf16"
    INT8 = "int8"


def parse_compression(name: object) -> Compression | None:
    if name == "none":
        return None
    if name not in [*Compression]:
        raise UsageError(f"compress is {name!r}; use 'bf16', 'int8' or 'none'")
    return Compression(str(name))


class Codec(NamedTuple):
    """A compression of one floating-point type. Any run of whole blocks can be decoded alone."""

    compression: Compression
    dtype: DType

    @property
    def block_elements(self) -> int:
        return INT8_BLOCK if self.compression is Compression.INT8 else 1

    @property
    def block_bytes(self) -> int:
        return self.block_elements * self.dtype.size

    @property
    def encoded_block_bytes(self) -> int:
        return INT8_BLOCK + _SCALE_BYTES if self.compression is Compression.INT8 else 2

    @property
    def ratio(self) -> float:
        """The encoded size over the plain one."""
        return self.encoded_block_bytes / self.block_bytes

    def blocks(self, nbytes: int) -> int:
        """The last one is padded."""
        return -(-nbytes // self.block_bytes)

    def encoded_bytes(self, nbytes: int) -> int:
        return self.blocks(nbytes) * self.encoded_block_bytes

    def work_bytes(self, nbytes: int) -> int:
        """The memory that an array library needs besides: two float32 an element, one a block."""
        if self.compression is Compression.BF16:
            return 0
        return self.blocks(nbytes) * 4 * (2 * INT8_BLOCK + 1)
