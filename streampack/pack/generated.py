"""The files that a target renders beside the data file."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple


class Streamed(NamedTuple):
    """Content that is only rendered if it has changed, a piece at a time, since it can be very large."""

    pieces: Callable[[Path], Iterable[bytes | memoryview]]  # It is given the data file.
    size: int  # roughly
    # Stands for the content, unless the file's name does.
    key: bytes = b""


class Link(NamedTuple):
    """A symbolic link to the data file."""

    target: str


class Written(NamedTuple):
    """Content that is complete under the file's temporary name, unless the file has it already."""

    checksum: bytes
    key: bytes


class GeneratedFile(NamedTuple):
    name: str
    content: bytes | Streamed | Link | Written
    # Index files refer to the others, so they are renamed last.
    is_index: bool
    # Its old version would give wrong numbers with the new versions of the others, so that goes first.
    misleads: bool = False
