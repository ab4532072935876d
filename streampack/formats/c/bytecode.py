"""Keeping compiled templates between runs. Compiling them takes longer than the rest of a small rebuild."""

from contextlib import suppress

import jinja2
from jinja2.bccache import Bucket, FileSystemBytecodeCache
from xxhash import xxh3_64_hexdigest


class _Cache(FileSystemBytecodeCache):
    """A fault only costs the time of compiling."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(Exception):  # A damaged file can raise anything.
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            super().dump_bytecode(bucket)


def bytecode_cache(settings: object) -> FileSystemBytecodeCache | None:
    """In Jinja2's private folder among the temporary files. Jinja2 itself checks each template's text."""
    identity = xxh3_64_hexdigest(repr((jinja2.__version__, settings)).encode())
    try:
        return _Cache(pattern=f"streampack-{identity}-%s.cache")
    except (OSError, RuntimeError):  # There is no such folder that only this user can write to.
        return None
