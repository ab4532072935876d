"""The CRC-32C that a checkpoint records for each block of its index, and for each tensor."""

from dataclasses import dataclass
from functools import lru_cache

import google_crc32c

from streampack.core import dtypes
from streampack.core.dtypes import DType
from streampack.core.recipes import Accumulator, Reduction, Space

# In these polynomials, the highest of the 32 bits is the constant term.
_POLYNOMIAL, _ONE = 0x82F63B78, 1 << 31
_MASK_OFFSET = 0xA282EAD8
# The CRC of some bytes, and their number.
_Summary = tuple[int, int]


def masked(crc: int) -> int:
    """The form in which the files hold a CRC."""
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) & 0xFFFFFFFF


def masked_crc(content: bytes) -> int:
    return masked(google_crc32c.value(content))


@dataclass(unsafe_hash=True, slots=True)
class RecordedCrc(Reduction):
    """Objects to a tensor whose bytes do not have the CRC that the index records. Its result is empty."""

    recorded: int

    @property
    def dtype(self) -> DType:
        return dtypes.BY_NAME["uint8"]

    @property
    def shape(self) -> tuple[int, ...]:
        return (0,)

    @property
    def text(self) -> str:
        return f"crc32c {self.recorded} "

    def summarize(self, summary: _Summary | None, start: int, chunk: memoryview) -> _Summary:
        crc, size = summary or (0, 0)
        return google_crc32c.extend(crc, bytes(chunk)), size + chunk.nbytes

    def accumulator(self, name: str, result: Space, offset: int) -> Accumulator:
        return _Joiner(self.recorded)


@dataclass
class _Joiner:
    """Joins the CRCs of consecutive spans, so that several threads can share a tensor."""

    recorded: int
    crc: int = 0

    def add(self, summary: _Summary) -> None:
        crc, size = summary
        self.crc = crc ^ (self.crc and _product(self.crc, _x_to_the(8 * size)))

    def finish(self) -> str | None:
        return None if masked(self.crc) == self.recorded else "does not have its CRC-32C"


def _product(left: int, right: int) -> int:
    result = 0
    for degree in range(32):
        if left & _ONE >> degree:
            result ^= right
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return result


@lru_cache(maxsize=1024)
def _x_to_the(exponent: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    return _product(_x_to_the(exponent // 2), _x_to_the(exponent - exponent // 2))
