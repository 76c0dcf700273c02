"""Stands in for torch's elementwise operations, which cannot reach emulated memory."""

import itertools

from hetccl.engine import datatypes as dt
from hetccl.engine.compression import Codec, Compression
from hetccl.engine.datatypes import DType, Op, Reduction
from hetccl.engine.errors import VendorError
from hetccl.vendors.base import Elementwise
from hetccl.vendors.emulation import control

# These are in the order of the reduce kernels' `Type` and `Op`.
_INTEGERS = (dtype for pair in zip(dt.SIGNED, dt.UNSIGNED, strict=True) for dtype in pair)
_TYPES = (*_INTEGERS, *dt.FLOATS, *dt.COMPLEX)
_OPS = dt.ARITHMETIC + dt.BITWISE


class EmulatedElementwise(Elementwise):
    """Runs elementwise operations on an emulated device, and refuses those that torch lacks."""

    def __init__(self, vendor: str, supported: frozenset[Reduction]) -> None:
        self._api = control.bind(vendor)
        self._supported = supported
        self._calls = itertools.count()

    def _type(self, how: Reduction) -> int:
        if how not in self._supported:
            raise VendorError(f"{self._api.name}: {how.op} of {how.dtype.name} is not supported")
        return _TYPES.index(how.dtype)

    def combine(self, dst: int, a: int, b: int, nbytes: int, how: Reduction, stream: int) -> None:
        self._api("emuCombine", dst, a, b, nbytes, self._type(how), _OPS.index(how.op), stream)

    def divide(
        self, dst: int, src: int, nbytes: int, dtype: DType, divisor: float, stream: int
    ) -> None:
        code = self._type(Reduction(dtype, Op.AVG))
        self._api("emuDivide", dst, src, nbytes, code, divisor, stream)

    def encode(
        self, dst: int, src: int, nbytes: int, codec: Codec, work: int, seed: int, stream: int
    ) -> None:
        self._convert(True, src, dst, nbytes, codec, work, seed << 40 | next(self._calls), stream)

    def decode(self, dst: int, src: int, nbytes: int, codec: Codec, work: int, stream: int) -> None:
        self._convert(False, dst, src, nbytes, codec, work, 0, stream)

    def _convert(
        self,
        encodes: bool,
        plain: int,
        encoded: int,
        nbytes: int,
        codec: Codec,
        work: int,
        seed: int,
        stream: int,
    ) -> None:
        kinds = [*Compression].index(codec.compression), self._type(Reduction(codec.dtype, Op.SUM))
        spare = work, codec.work_bytes(nbytes)
        self._api("emuConvert", encodes, plain, encoded, nbytes, *kinds, *spare, seed, stream)

    def fill(self, dst: int, nbytes: int, pattern: bytes, stream: int) -> None:
        """Repeat a pattern of 1, 2, 4 or 8 bytes. This stands for a user's kernel."""
        self._api("emuFill", dst, nbytes, pattern, len(pattern), stream)
