"""How a zarr array's chunks are named and encoded."""

from dataclasses import dataclass
from typing import Any

from streampack.core.layouts import Chunked

# One step of encoding a chunk: see codecs.py.
Step = dict[str, Any]


@dataclass(frozen=True)
class ChunkCoding(Chunked):
    prefix: tuple[str, ...]  # of a file's key, before the coordinates
    separator: str
    stored: str  # numpy's string for the little-endian type that the codecs work on
    fill: bytes  # one element
    # A JSON list of the steps that encoded a chunk.
    coding: str
    # With sharding, the step that gathers chunks into a file, as JSON.
    shards: str | None
    strict: bool  # A missing chunk is an error.
