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


class BuildReport(_Record):
    """After a dry run, what a build would have done."""

    tensors: int
    converted: int
    reused: int
    bytes_read: int
    bytes_appended: int
    data_file: str
    files_written: list[str]
    files_removed: list[str]
    seconds: float
    dry_run: bool
    # True if the folder differed from what the source and the options call for.
    stale: bool
    reasons: list[Reason]
    notes: list[str]


class TensorInfo(_Record):
    name: str
    dtype: str
    shape: list[int]
    nbytes: int
    # In an output folder, relative to it; in a source, the file that holds the tensor.
    file: str
    offset: int


class Inspection(_Record):
    kind: str  # "source" or "output"
    tensors: list[TensorInfo]
    nbytes: int
    ops: dict[str, int]
    # These are None for a source.
    options: dict[str, object] | None
    data_file: str | None
    live_bytes: int | None
    dead_bytes: int | None
    source_checksum: str | None


class Verification(_Record):
    ok: bool
    problems: list[str]
    tensors: int
    files: int
    bytes_read: int
