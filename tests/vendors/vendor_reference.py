"""Test data, and what numpy makes of it."""

import functools

import numpy as np

from hetccl.engine.datatypes import BFLOAT16, INTEGERS, Op

_FUNCTIONS = {
    Op.SUM: np.add,
    Op.AVG: np.add,
    Op.PROD: np.multiply,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.BAND: np.bitwise_and,
    Op.BOR: np.bitwise_or,
    Op.BXOR: np.bitwise_xor,
}


def sample(dtype, count, seed):
    """Integers over their whole range. Other numbers are so simple that no order rounds them."""
    rng = np.random.default_rng(seed)
    if dtype in INTEGERS:
        return np.frombuffer(rng.bytes(count * dtype.size), dtype.name)
    values = rng.choice([-4, -3, -2, -1, 1, 2, 3, 4], (2, count))
    if "complex" in dtype.name:
        return (values[0] + 0.25j * values[1]).astype(dtype.name)
    return values[0].astype(np.float32 if dtype == BFLOAT16 else dtype.name)


def stored(values, dtype):
    """The values' bytes. numpy has no bfloat16, which is the top half of a float32."""
    if dtype == BFLOAT16:
        bits = values.astype(np.float32).view(np.uint32)
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return values.view(np.uint8)


def reduced(op, arrays):
    total = functools.reduce(_FUNCTIONS[op], arrays)
    return total / len(arrays) if op is Op.AVG else total


def divided(values, divisor):
    if values.dtype.kind in "iu":
        return np.array(
            [abs(x) // divisor * (-1 if x < 0 else 1) for x in values.tolist()], values.dtype
        )
    parts = values.view(values.real.dtype)
    return (parts.astype(np.float64) / divisor).astype(parts.dtype)
