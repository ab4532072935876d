"""What the public operations return. `--json` prints the same fields."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Reason:
    kind: str  # "tensor" or "file"
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class BuildReport:
    """After a dry run, what a build would have done."""

    tensors: int
    converted: int = 0
    reused: int
    bytes_read: int = 0
    bytes_appended: int = 0
    data_file: str
    files_written: list[str] = field(default_factory=list)
    files_removed: list[str] = field(default_factory=list)
    seconds: float
    dry_run: bool
    # True if the folder differed from what the source and the options call for.
    stale: bool = False
    reasons: list[Reason] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    name: str
    dtype: str
    shape: list[int]
    nbytes: int
    # In an output folder, relative to it; in a source, the file that holds the tensor.
    file: str
    offset: int


@dataclass(frozen=True, kw_only=True)
class Inspection:
    kind: str  # "source" or "output"
    tensors: list[TensorInfo]
    nbytes: int
    ops: dict[str, int]
    # These are None for a source.
    options: dict[str, object] | None = None
    data_file: str | None = None
    live_bytes: int | None = None
    dead_bytes: int | None = None
    source_checksum: str | None = None


@dataclass(frozen=True, kw_only=True)
class Verification:
    ok: bool
    problems: list[str]
    tensors: int = 0
    files: int = 0
    bytes_read: int = 0
