"""Every expected failure. A message names the file or tensor, the cause and the way out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class StreampackError(Exception):
    """Base class of all expected failures."""


class UsageError(StreampackError):
    """An option is unknown, malformed, or does not fit the model."""


class SourceError(StreampackError):
    """The source is missing, damaged, of an unknown format, or changed while it was read."""


class ConversionError(StreampackError):
    """A value or an op cannot be converted as asked."""


class OutputError(StreampackError):
    """The output folder cannot be written, or writing it would destroy something."""


class FolderBusyError(OutputError):
    """Another process holds the output folder's lock."""


class ClusterError(StreampackError):
    """The scheduler cannot be reached, or its workers cannot do the work."""


class PackError(StreampackError):
    """An output folder is missing, damaged, or from a newer release."""


@contextmanager
def os_errors_as(kind: type[StreampackError], action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{action}: {error.strerror or error}") from error


def name_some(names: Sequence[str]) -> str:
    """The first few names, for a message that has to stay a line or two."""
    listed = ", ".join(map(repr, names[:3]))
    return f"{listed} and {len(names) - 3} more" if len(names) > 3 else listed


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def printable(text: str) -> str:
    """Names come from model files, and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
