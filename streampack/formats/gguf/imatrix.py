"""llama.cpp's importance matrices: for each weight, the sums of its squared inputs.

Only their ratios matter to the search, so the sums need no dividing by their counts.
"""

import struct
from math import prod
from pathlib import Path

from xxhash import xxh3_128

from streampack.core.blobs import Blob
from streampack.core.dtypes import F32
from streampack.core.errors import SourceError, UsageError
from streampack.core.tensors import View
from streampack.engine.evaluation import computed_chunks
from streampack.formats.gguf import MAGIC
from streampack.formats.gguf.header import read_header
from streampack.storage.sources import SourceFiles

_SUMS = ".in_sum2"
_MOST_ENTRIES, _LONGEST_NAME = 100_000, 1024


class ImportanceMatrix:
    def __init__(self, path: str) -> None:
        self.path, file = path, SourceFiles().open(Path(path).absolute(), "the importance matrix")
        self.entries = _from_gguf(file) if file.head(len(MAGIC)) == MAGIC else _from_old_form(file)

    def entry(self, name: str, shape: tuple[int, ...]) -> tuple[View | None, str]:
        """The importance of the tensor's columns, and a digest of that."""
        import numpy as np

        if (view := self.entries.get(name)) is None:
            return None, ""
        if view.count != (needed := prod(shape[:-2]) * shape[-1]):
            if name == "token_embd.weight":  # Some matrices have an entry for it that means nothing.
                return None, ""
            raise UsageError(
                f"{self.path} is for another model: it has {view.count} numbers for {name!r}, not {needed}"
            )
        digest = xxh3_128()
        for chunk in computed_chunks(name, view):
            # The bits of any other number are above these, with the sign.
            if (np.frombuffer(chunk, np.uint32) >= np.float32(np.inf).view(np.uint32)).any():
                raise SourceError(
                    f"{self.path}: the entry {name!r} has a number that is negative or not finite"
                )
            digest.update(chunk)
        return view, digest.hexdigest()


def _from_gguf(file: Blob) -> dict[str, View]:
    tensors = read_header(file).tensors
    entries = {name.removesuffix(_SUMS): view for name, view in tensors.items() if name.endswith(_SUMS)}
    if not entries or any(view.dtype != F32 for view in entries.values()):
        raise SourceError(f"{file.path} is a GGUF file, but no importance matrix")
    return entries


def _from_old_form(file: Blob) -> dict[str, View]:
    """A count; and for each entry its name, a count of calls, and its numbers."""
    entries, position = {}, 0

    def skip(size: int) -> int:
        nonlocal position
        if (position := position + size) > file.size:
            raise SourceError(f"{file.path} is truncated, or no importance matrix")
        return position - size

    def count(most: int) -> int:
        (found,) = struct.unpack("<i", file.read(skip(4), 4))
        if not 0 < found <= most:
            raise SourceError(f"{file.path} is damaged, or no importance matrix")
        return int(found)

    for _ in range(count(_MOST_ENTRIES)):
        name = file.read(skip(length := count(_LONGEST_NAME)), length).decode(errors="replace")
        skip(4)
        entries[name] = View(F32, (length := count(file.size),), file, skip(F32.nbytes(length)))
    return entries
