"""Every expected failure. A message names the file or tensor, the cause and the way out."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# In characters.
_SCREEN, _LONGEST_NAME = 20 * 80, 300
_LONG_WORD = rf"(?<!\S)\S{{{_LONGEST_NAME + 1},}}"


class StreampackError(Exception):
    """Base class of all expected failures."""

    def __str__(self) -> str:
        # Names and values come from files and callers, and can have any length.
        text = without_credentials(super().__str__())
        return shortened(re.sub(_LONG_WORD, lambda word: shortened(word[0], _LONGEST_NAME), text))


class UsageError(StreampackError):
    """An option is unknown, malformed, or does not fit the model."""


class SourceError(StreampackError):
    """The source is missing, damaged, of an unknown format, or changed while it was read."""


class NoModelError(SourceError):
    """A folder holds no model."""


class NoCheckpointError(SourceError):
    """No checkpoint is complete. Watch mode waits for one."""


class UnreachableError(SourceError):
    """A server keeps failing. What was finished is kept, as after an interruption."""


class DeniedError(UnreachableError):
    """Credentials are missing or have expired. Some servers also answer so for a file that does not exist."""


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


class DeltaError(StreampackError):
    """A delta is missing, damaged, from a newer release, or not for this build."""


def is_resumable(kind: type[BaseException] | None) -> bool:
    """Whether a build that ends with this keeps its finished work for the next."""
    return kind in (KeyboardInterrupt, UnreachableError, DeniedError)


@contextmanager
def os_errors_as(kind: type[StreampackError], action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{action}: {error.strerror or error}") from error


def name_some(names: Sequence[str], most: int = 3) -> str:
    """The first few names, for a message that has to stay a line or two."""
    listed = ", ".join(shortened(repr(name), _LONGEST_NAME) for name in names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def shortened(text: str, limit: int = _SCREEN) -> str:
    """Without its middle: a message starts with what is at fault, and ends with the cause or the way out."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-(limit // 2 - 5) :]}"


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def printable(text: str) -> str:
    """Names come from model files, and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def without_credentials(text: str) -> str:
    """A message may quote a URL that was typed in the wrong place, with its password or its signature."""
    # A path has the two slashes of a URL as one.
    return re.sub(
        r"\b((?:https?|s3|hf)://?)(?:[^\s/@]*:[^\s/]*@)?([^\s?]*)(?:\?\w[\w-]*=[^\s']*)?",
        r"\1\2",
        text,
        flags=re.I,
    )
