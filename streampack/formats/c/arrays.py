"""--embed array: a shard's bytes as string literals, which compile many times faster than numbers."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampack.engine.checking import read_extent
from streampack.formats.c.shards import Group

# Bytes on a line. At four characters each, a line stays within the 4,095 that C99 guarantees.
ROW = 1000
_LINE_START, _LINE_END = b'"', b'" NEXT\n'


def literal_lines(members: Group, data_file: Path) -> Iterator[bytes]:
    pending, position = b"", 0
    for _, extent, start in members:
        pending += bytes(start - position)
        for chunk in read_extent(data_file, extent):
            pending += chunk
            whole = len(pending) - len(pending) % ROW
            yield _lines(pending[:whole], ROW)
            pending = pending[whole:]
        position = start + extent.length
    # Padding before an empty tensor may be longer than a row.
    for start in range(0, len(pending), ROW):
        yield _lines(pending[start : start + ROW], min(ROW, len(pending) - start))
    if position == 0:
        yield _LINE_START + _LINE_END


def _lines(content: bytes, width: int) -> bytes:
    rows = np.frombuffer(content, np.uint8).reshape(-1, width)
    text = np.empty((len(rows), len(_LINE_START) + 4 * width + len(_LINE_END)), np.uint8)
    text[:, :1], text[:, -len(_LINE_END) :] = list(_LINE_START), list(_LINE_END)
    text[:, 1 : -len(_LINE_END)] = _escapes()[rows].view(np.uint8)
    return text.tobytes()


@cache
def _escapes() -> NDArray[Any]:
    return np.frombuffer(b"".join(b"\\%03o" % byte for byte in range(256)), np.uint32)
