"""What workers are asked to do, and what they answer. Plain, picklable values.

A job is one tensor, and a span is the part of a job that one worker does at a stretch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from streampack.core.recipes import Reduction
from streampack.core.statistics import ValueStatistics
from streampack.core.tensors import Tensor, View


class Members(NamedTuple):
    """The tensors of a bundle, which bundles.py describes."""

    names: Sequence[str]
    shapes: Sequence[tuple[int, ...]]
    counts: Sequence[int]
    sources: Sequence[int]  # their offsets in the source's file
    outputs: Sequence[int]  # and in the output's, if they are written


class Job(NamedTuple):
    name: str  # for messages
    tensor: Tensor
    # Where the result goes in the output folder. Without an offset, it is only hashed.
    file: str = ""
    offset: int | None = None
    limit: int | None = None  # Only this many elements are wanted, from the start.
    is_sample: bool = False  # They are too few to check, or to count as progress.
    measure: bool = False
    returns_bytes: bool = False
    reduction: Reduction | None = None  # It also gets a summary of the result.
    members: Members | None = None

    @property
    def count_due(self) -> int:
        return self.tensor.count if self.limit is None else min(self.limit, self.tensor.count)

    @property
    def output_end(self) -> int:
        if self.members:
            offset, count = max(zip(self.members.outputs, self.members.counts, strict=True))
            return offset + self.tensor.dtype.nbytes(count)
        return (self.offset or 0) + self.tensor.nbytes

    def output_ranges(self, start: int, stop: int) -> list[range]:
        """The bytes of its file that these elements go to."""
        nbytes = self.tensor.dtype.nbytes
        if self.offset is None or start == stop:
            return []
        if self.members:
            places = zip(self.members.outputs, self.members.counts, strict=True)
            return [range(offset, offset + nbytes(count)) for offset, count in places]
        return [range(self.offset + nbytes(start), self.offset + nbytes(stop))]


class Access(NamedTuple):
    """How a job's inputs are read."""

    view: View | None  # the streamed leaf, or its copy in a scratch file
    slab: tuple[int, ...] | None = None  # see gathering.py
    least_memory: int = 0  # the bytes that it takes to read any part of the view
    ready: Mapping[Reduction, View] = {}  # the inputs that are needed whole
    threads: int = 1  # that read a slab together


class Span(NamedTuple):
    """Elements `start` to `stop` of a job. `start` is on a chunk boundary."""

    job: Job
    access: Access
    start: int
    stop: int


class ChunkDigests(NamedTuple):
    """A hash for each chunk. `source` repeats `output` unless the job also hashes its first leaf."""

    source: bytes
    output: bytes


class Outcome(NamedTuple):
    """Of a span."""

    digests: ChunkDigests
    # There is one for each chunk, so that their sum does not depend on how the job was cut into spans.
    statistics: Sequence[ValueStatistics] = ()
    summary: Any = None
    content: bytes = b""


class Digests(NamedTuple):
    """The result of a job."""

    fingerprint: bytes  # of its first leaf, up to the job's limit; empty if the job did not hash one
    checksum: bytes  # the fingerprint of the result
    resumed: bool  # An earlier run had done all of the job.
    statistics: ValueStatistics | None  # if the job asked for them, and all of it was done now
    members: ChunkDigests | None = None  # of a bundle
