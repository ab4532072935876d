"""The statistics of a conversion, for a chunk or a tensor."""

from math import hypot, inf
from typing import NamedTuple


class ValueStatistics(NamedTuple):
    # Of the source's finite values.
    minimum: float = inf
    maximum: float = -inf
    # L2 norms, of those values and of their errors. Both are 0 for a copy.
    norm: float = 0
    error_norm: float = 0
    clamped: int = 0
    overflowed: int = 0  # became infinite
    flushed: int = 0  # became zero
    not_finite: int = 0  # in the source

    def plus(self, other: "ValueStatistics") -> "ValueStatistics":
        return ValueStatistics(
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            hypot(self.norm, other.norm),
            hypot(self.error_norm, other.error_norm),
            self.clamped + other.clamped,
            self.overflowed + other.overflowed,
            self.flushed + other.flushed,
            self.not_finite + other.not_finite,
        )
