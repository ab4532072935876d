"""The extension module. Dtypes are given by name, and kernels.h says what each kernel computes."""

from typing import Any

from numpy.typing import NDArray
from typing_extensions import Buffer

# A stretch of a tensor as (repeats, channels, elements of each channel).
_Shape = tuple[int, int, int]

def instruction_sets() -> list[str]:
    """Those that this CPU can run, from the fastest on."""

def use(instruction_set: str, /) -> None: ...
def takes(dtype: str, /) -> bool: ...
def cast(source: str, target: str, values: Buffer, output: Buffer, /) -> bool: ...
def find_largest(source: str, shape: _Shape, values: Buffer, largest: Buffer, /) -> None: ...
def quantize(source: str, shape: _Shape, values: Buffer, scales: Buffer, output: Buffer, /) -> None: ...
def scale(
    source: str, shape: _Shape, values: Buffer, factors: Buffer, offsets: Buffer, output: Buffer, /
) -> bool: ...
def add_product(
    source: str,
    sizes: tuple[int, int, int],
    column: int,
    scale: float,
    values: Buffer,
    left: Buffer,
    right: Buffer,
    output: Buffer,
    /,
) -> bool:
    """`sizes` are the rows, the rank and the columns. Those start at `column` of the right factor."""

def quantize_blocks(description: Buffer, values: Buffer, importance: Buffer, output: Buffer, /) -> bool: ...
def transpose(values: NDArray[Any], output: NDArray[Any], /) -> None:
    """Copy an array that is contiguous along its last axis to one that is along the axis before that."""

def read_runs(descriptor: int, offsets: Buffer, size: int, output: Buffer, pitch: int, /) -> int:
    """Read `size` bytes at each int64 offset, to places `pitch` bytes apart. Returns how many were whole."""

def suits_direct_writes(folder: bytes, /) -> bool: ...
def preallocate(descriptor: int, start: int, stop: int, /) -> None: ...
def copy_past_cache(content: Buffer, output: Buffer, /) -> None: ...
