"""The layout of a tensor that is stored as a zarr array. The decoders are imported only when needed."""

from typing import TYPE_CHECKING

from streampack.core.blobs import Blob
from streampack.core.dtypes import DType
from streampack.core.tensors import View
from streampack.formats.zarr.coding import ChunkCoding

if TYPE_CHECKING:
    from streampack.core.layouts import BoxReader


class ZarrChunks(ChunkCoding):
    def raw_strides(self) -> tuple[int, ...] | None:
        from streampack.formats.zarr.chunked import raw_layout

        return raw.strides if (raw := raw_layout(self)) else None

    def box_reader(
        self, folder: Blob, descriptor: int, dtype: DType, shape: tuple[int, ...], *, sampling: bool
    ) -> "BoxReader":
        from streampack.formats.zarr.chunked import ChunkReader

        return ChunkReader(View(dtype, shape, folder, 0), self, descriptor, sampling=sampling)
