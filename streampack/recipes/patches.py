"""Cutting a range of a stack of matrices into rectangles."""

from collections.abc import Iterator
from typing import NamedTuple


class Patch(NamedTuple):
    """Whole rows of one matrix, or a part of one row."""

    part: slice  # of the range
    rows: range  # counted through all matrices
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)


def patches(height: int, width: int, start: int, stop: int) -> Iterator[Patch]:
    position = start
    while left := stop - position:
        row, column = divmod(position, width)
        rows = 1 if column or left < width else min(left // width, height - row % height)
        columns = min(width - column, left)
        part = slice(position - start, position - start + rows * columns)
        yield Patch(part, range(row, row + rows), range(column, column + columns))
        position += rows * columns


def touched(size: int, start: int, stop: int) -> range:
    """The numbers of the rows of this size that a range lies in."""
    return range(start // size, -(-stop // size))
