"""What the public operations return. `--json` prints the same fields."""

from types import SimpleNamespace
from typing import dataclass_transform


@dataclass_transform(kw_only_default=True)
class _Record(SimpleNamespace):
    """Not a dataclass: importing those would add a third to a build with nothing to do."""


class Reason(_Record):
    kind: str  # "tensor" or "file"
    name: str
    reason: str


class Rename(_Record):
    old: str
    new: str


class Change(_Record):
    name: str
    reason: str
    # Only `diff` with `values` measures these: the largest difference of two values, and the L2 norm of all
    # differences over that of the old values. None where there is no finite number.
    largest_difference: float | None
    relative_difference: float | None


class Difference(_Record):
    equal: bool
    added: list[str]
    removed: list[str]
    renamed: list[Rename]
    changed: list[Change]
    unchanged: int
    # False unless both models have a graph.
    graph_changed: bool


class TensorStatistics(_Record):
    name: str
    nodes: list[str]  # that use it
    shape: list[int]
    source_dtype: str
    dtype: str
    source_nbytes: int
    nbytes: int  # with its scales
    # Of the source's finite values. None if it has none, or is complex or packed.
    minimum: float | None
    maximum: float | None
    # The L2 norm of the error over that of the values. None if a value became infinite.
    relative_error: float | None
    clamped: int
    overflowed: int  # became infinite
    flushed: int  # became zero
    not_finite: int  # in the source


class ExtentState(_Record):
    offset: int
    length: int
    state: str  # "live", "new" (live, and written by this build) or "dead"
    name: str | None  # of a tensor in it


class Statistics(_Record):
    source_nbytes: int
    nbytes: int
    data_file_bytes: int
    live_bytes: int  # with the new ones
    new_bytes: int
    dead_bytes: int
    tensors: list[TensorStatistics]
    extents: list[ExtentState]


class BuildReport(_Record):
    """After a dry run, what a build would have done."""

    tensors: int
    converted: int
    reused: int
    bytes_read: int
    bytes_resumed: int
    bytes_appended: int
    data_file: str
    files_written: list[str]
    files_removed: list[str]
    seconds: float
    dry_run: bool
    # True if the folder differed from what the source and the options call for.
    stale: bool
    # From the build that was reused. None without one, or if nothing was written.
    difference: Difference | None
    reasons: list[Reason]
    # Empty if nothing had changed, and so no source was opened.
    skipped: dict[str, str]
    missing_chunks: int
    # Only with `report`.
    statistics: Statistics | None
    notes: list[str]


class Compaction(_Record):
    tensors: int
    bytes_freed: int
    data_file: str
    files_written: list[str]
    files_removed: list[str]
    notes: list[str]
    seconds: float


class Delta(_Record):
    tensors: int  # of the new build
    stored: int  # The old build has the others, or they equal one of these.
    stored_bytes: int  # before they were coded, with any dead ones
    nbytes: int  # of the file
    notes: list[str]
    seconds: float


class Update(_Record):
    # False if the output was the new build already.
    changed: bool
    tensors: int
    bytes_written: int  # of weights
    data_file: str
    files_written: list[str]
    files_removed: list[str]
    notes: list[str]
    seconds: float


class TensorInfo(_Record):
    name: str
    dtype: str
    shape: list[int]
    nbytes: int
    # In an output folder, relative to it; in a source, the file that holds the tensor.
    file: str
    offset: int
    # For a tensor that the build quantized: the tensor of its scales, and the axis that they run along.
    scales: str | None
    scale_axis: int | None


class End(_Record):
    """An input or an output of a graph. What is unknown is None."""

    name: str
    dtype: str | None
    shape: list[int | None] | None


class Inspection(_Record):
    kind: str  # "source" or "output"
    tensors: list[TensorInfo]
    nbytes: int
    ops: dict[str, int]
    # For a graph that declares none, the likely ones.
    inputs: list[End]
    outputs: list[End]
    # What a source holds besides readable tensors: each name, and what it is.
    skipped: dict[str, str]
    missing_chunks: int
    # These are None for a source.
    options: dict[str, object] | None
    data_file: str | None
    live_bytes: int | None
    dead_bytes: int | None
    source_checksum: str | None
    notes: list[str]


class OutputDeviation(_Record):
    """How one output of a build differs from the source's. The figures are None if the shapes differ."""

    name: str
    dtype: str
    shape: list[int]
    differing: int | None  # values
    # Of floats only: the largest difference of two values, and the L2 norm of all differences over that of
    # the source's values. None where there is no finite number.
    largest_error: float | None
    relative_error: float | None


class Verification(_Record):
    ok: bool
    problems: list[str]
    notes: list[str]
    tensors: int
    files: int
    bytes_read: int
    # None unless the models were run.
    outputs: list[OutputDeviation] | None
