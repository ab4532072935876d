"""How a zarr array's chunks are named and encoded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from streampack.core.layouts import Chunked
from streampack.core.tensors import View

if TYPE_CHECKING:
    from streampack.core.layouts import BoxReader

# One step of encoding a chunk: see codecs.py.
Step = dict[str, Any]


@dataclass(frozen=True)
class ZarrChunks(Chunked):
    """The layout of a view whose blob is the array's folder."""

    prefix: tuple[str, ...]  # of a file's key, before the coordinates
    separator: str
    stored: str  # numpy's string for the little-endian type that the codecs work on
    fill: bytes  # one element
    # A JSON list of the steps that encoded a chunk.
    coding: str
    # With sharding, the step that gathers chunks into a file, as JSON.
    shards: str | None
    strict: bool  # A missing chunk is an error.

    def raw_strides(self) -> tuple[int, ...] | None:
        from streampack.formats.zarr.chunked import raw_layout

        return raw.strides if (raw := raw_layout(self)) else None

    def box_reader(self, view: View, descriptor: int, *, sampling: bool) -> "BoxReader":
        from streampack.formats.zarr.chunked import ChunkReader

        return ChunkReader(view, self, descriptor, sampling=sampling)
