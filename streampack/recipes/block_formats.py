"""The block types that can be computed and decoded: where their bits lie, and how their scales are searched.

A block has groups of codes. A code `q` stands for `d * s * q - dmin * n`, where `d` and `dmin` are the
block's f16 numbers, and `s` and `n` its group's integers. In a block of one group, `s` is 1 and `n` is -1.
"""

from collections.abc import Iterator
from typing import NamedTuple

# The numbers of a block are counted in one row: its codes come first, and then these.
SCALES, MINS, D, DMIN, NUMBERS = 256, 272, 288, 289, 290

_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


class Field(NamedTuple):
    """Some bits of consecutive numbers.

    The first `width` numbers go into the low bits of as many bytes, the next into the bits above, and so on.
    Once those bytes are full, the next ones start.
    """

    first: int
    length: int
    offset: int  # of the first byte
    bits: int
    width: int = 1
    shift: int = 0  # of these bits within each number
    at: int = 0  # the lowest bit that they take of each byte

    def places(self) -> Iterator[tuple[int, int, int]]:
        """For each number: its index, its byte, and its lowest bit there."""
        for index in range(self.length):
            stretch, within = divmod(index, self.width * (8 // self.bits))
            byte = self.offset + stretch * self.width + within % self.width
            yield self.first + index, byte, self.at + within // self.width * self.bits


class Range(NamedTuple):
    lowest: int
    highest: int
    bias: int = 0  # It is added before storing. A negative number without one is in two's complement.


class BlockFormat(NamedTuple):
    group: int  # elements
    codes: Range
    fields: tuple[Field, ...]
    # Without an offset, a trial maps the value of the largest magnitude to its first number. With one, it
    # maps the smallest value to its second number, and the largest to their sum.
    trials: tuple[tuple[float, float], ...]
    scales: Range = Range(1, 1)
    has_offset: bool = False
    levels: tuple[int, ...] = ()  # what the codes stand for, if not for themselves

    @property
    def nudges(self) -> list[tuple[int, int]]:
        """What is tried around the nearest `s` and `n`."""
        steps = (0,) if self.scales.highest == 1 else (0, -1, 1)
        return [(scale, least) for scale in steps for least in (steps if self.has_offset else (0,))]


def _half(number: int, offset: int) -> tuple[Field, Field]:
    return Field(number, 1, offset, 8), Field(number, 1, offset + 1, 8, shift=8)


def _six_bits(offset: int) -> Iterator[Field]:
    """Eight of both `s` and `n`, in twelve bytes."""
    for first, low, at in ((SCALES, offset, 0), (MINS, offset + 4, 4)):
        yield Field(first, 4, low, 6, 4)
        yield Field(first + 4, 4, offset + 8, 4, 4, at=at)
        yield Field(first + 4, 4, low, 2, 4, shift=4, at=6)


def _extremes(*stretches: tuple[float, float, int]) -> tuple[tuple[float, float], ...]:
    """For each stretch, so many trials from its first number to its second."""
    return tuple(
        (first + (last - first) * step / (count - 1), 0)
        for first, last, count in stretches
        for step in range(count)
    )


def _spans(highest: int, *excesses: float) -> tuple[tuple[float, float], ...]:
    """Each span is tried in line with the lowest code, with the highest, and between them."""
    return tuple(
        dict.fromkeys(
            (highest + excess, -excess * share + 0.0) for excess in excesses for share in (0, 0.5, 1)
        )
    )


_IQ4_TRIALS = _extremes((-140, -105, 12), (95, 130, 10))
_K_HEAD = *_half(D, 0), *_half(DMIN, 2), *_six_bits(4)

BLOCK_FORMATS = {
    "q8_0": BlockFormat(32, Range(-127, 127), (*_half(D, 0), Field(0, 32, 2, 8)), _extremes((127, 126, 2))),
    "q4_0": BlockFormat(
        32, Range(-8, 7, 8), (*_half(D, 0), Field(0, 32, 2, 4, 16)), _extremes((-9, -7, 11), (6.7, 7.6, 4))
    ),
    "q5_0": BlockFormat(
        32,
        Range(-16, 15, 16),
        (*_half(D, 0), Field(0, 32, 2, 1, shift=4), Field(0, 32, 6, 4, 16)),
        _extremes((-17, -14, 16), (14.6, 15.5, 4)),
    ),
    "q4_1": BlockFormat(
        32,
        Range(0, 15),
        (*_half(D, 0), *_half(DMIN, 2), Field(0, 32, 4, 4, 16)),
        _spans(15, -0.8, -0.4, 0, 0.3, 0.6, 0.9, 1.3),
        has_offset=True,
    ),
    "q5_1": BlockFormat(
        32,
        Range(0, 31),
        (*_half(D, 0), *_half(DMIN, 2), Field(0, 32, 4, 1, shift=4), Field(0, 32, 8, 4, 16)),
        _spans(31, -1.2, -0.8, -0.4, 0, 0.3, 0.6, 1),
        has_offset=True,
    ),
    "q2_k": BlockFormat(
        16,
        Range(0, 3),
        (
            Field(SCALES, 16, 0, 4, 16),
            Field(MINS, 16, 0, 4, 16, at=4),
            Field(0, 256, 16, 2, 32),
            *_half(D, 80),
            *_half(DMIN, 82),
        ),
        _spans(3, -0.4, 0, 0.3, 0.6, 1, 1.5),
        Range(0, 15),
        has_offset=True,
    ),
    "q3_k": BlockFormat(
        16,
        Range(-4, 3, 4),
        (
            Field(0, 256, 0, 1, 32, shift=2),
            Field(0, 256, 32, 2, 32),
            Field(SCALES, 16, 96, 4, 8),
            Field(SCALES, 16, 104, 2, 4, shift=4),
            *_half(D, 108),
        ),
        _extremes((-5, -3.2, 10), (2.8, 3.7, 4)),
        Range(-32, 31, 32),
    ),
    "q4_k": BlockFormat(
        32,
        Range(0, 15),
        (*_K_HEAD, Field(0, 256, 16, 4, 32)),
        _spans(15, -0.8, -0.4, 0, 0.3, 0.6, 0.9, 1.3),
        Range(0, 63),
        has_offset=True,
    ),
    "q5_k": BlockFormat(
        32,
        Range(0, 31),
        (*_K_HEAD, Field(0, 256, 16, 1, 32, shift=4), Field(0, 256, 48, 4, 32)),
        _spans(31, -1.2, -0.8, -0.4, 0, 0.3, 0.6, 1),
        Range(0, 63),
        has_offset=True,
    ),
    "q6_k": BlockFormat(
        16,
        Range(-32, 31, 32),
        (
            Field(0, 256, 0, 4, 64),
            Field(0, 256, 128, 2, 32, shift=4),
            Field(SCALES, 16, 192, 8),
            *_half(D, 208),
        ),
        _extremes((-32.8, -27.4, 19)),
        Range(-128, 127),
    ),
    "iq4_nl": BlockFormat(
        32, Range(0, 15), (*_half(D, 0), Field(0, 32, 2, 4, 16)), _IQ4_TRIALS, levels=_LEVELS
    ),
    "iq4_xs": BlockFormat(
        32,
        Range(0, 15),
        (*_half(D, 0), Field(SCALES, 8, 2, 2, shift=4), Field(SCALES, 8, 4, 4), Field(0, 256, 8, 4, 16)),
        _IQ4_TRIALS,
        Range(-32, 31, 32),
        levels=_LEVELS,
    ),
}
