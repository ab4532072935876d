"""What workers are asked to do, and what they answer. Plain, picklable values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from streampack.core.statistics import Figures
from streampack.core.tensors import Tensor, View

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Job(NamedTuple):
    name: str  # for messages
    tensor: Tensor
    offset: int | None = None  # in the data file; None only hashes
    first: int | None = None  # only this many elements
    is_sample: bool = False
    measure: bool = False
    maxima_axis: int | None = None  # also find the largest magnitude at each index of this axis
    pick_stride: int = 0  # also return each source element whose index is a multiple of this

    @property
    def count_due(self) -> int:
        return self.tensor.count if self.first is None else min(self.first, self.tensor.count)


class Access(NamedTuple):
    """How a job's source is read."""

    view: View  # the source, or its copy in a scratch file
    slab: tuple[int, ...] | None = None  # see decoding/gathering.py
    floor: int = 0  # the bytes that reading any part of it takes
    scales: View | None = None  # for a quantized tensor


class Span(NamedTuple):
    """Elements `start` to `stop` of a job. `start` is on a chunk boundary."""

    job: Job
    access: Access
    start: int
    stop: int


class ChunkDigests(NamedTuple):
    source: bytes
    output: bytes


class Outcome(NamedTuple):
    digests: ChunkDigests
    figures: Sequence[Figures] = ()  # of each chunk, so that their sum does not depend on the spans
    maxima: "Sequence[tuple[int, NDArray[Any]]]" = ()  # runs of channels, each with its first
    picked: bytes = b""
