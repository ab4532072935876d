"""zarr stores, v2 and v3. Each array is one input, whose stamp is made of those of its chunk files."""

from dataclasses import astuple
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, os_errors_as
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import View
from streampack.formats.numpy.reader import UnreadableError
from streampack.formats.zarr import STRICT_CHUNKS
from streampack.formats.zarr.layout import ZarrChunks
from streampack.formats.zarr.store import metadata_of
from streampack.storage.listing import add, name_from_path, refuse, resolve_dtype
from streampack.storage.sources import SourceFiles


def read(entries: list[Path], files: SourceFiles, options: Options) -> Model:
    model = Model({})
    root, *documents = entries
    for path in documents:
        document = files.open(path)
        folder = files.open_array(
            path.parent, compressed=files.remembered(document, "compressed", _is_compressed)
        )
        name = ".".join(path.parent.relative_to(root).parts) or name_from_path(folder.path)
        inspect = partial(_inspect_array, document, options=options)
        # The folder's stamp covers only its chunks, so the topic has that of the metadata.
        topic = f"array {tuple(document.stamp)}"
        found = files.remembered(folder, topic, inspect) if files.is_trusted(document) else inspect(folder)
        if "refused" in found:
            refuse(model, folder.path, name, found["refused"])
        elif found["missing"] and options[STRICT_CHUNKS]:
            cause = (
                f"lacks {found['missing']:,} of its {found['chunks']:,} chunks, which --strict-chunks forbids"
            )
            refuse(model, folder.path, name, cause)
        elif dtype := resolve_dtype(model, folder.path, name, found["dtype"], options):
            layout = _layout(*found["layout"]) if prod(found["shape"]) else None
            add(model, name, View(dtype, tuple(found["shape"]), folder, 0, layout))
            model.missing_chunks |= {name: found["missing"]} if found["missing"] else {}
    return model


def _metadata(document: Blob) -> dict[str, Any]:
    with os_errors_as(SourceError, f"cannot read {document.path}"):
        return metadata_of(Path(document.path))


def _is_compressed(document: Blob) -> bool:
    metadata = _metadata(document)
    codecs = str([metadata.get(key) for key in ("compressor", "codecs")])
    return any(name in codecs for name in ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma"))


def _layout(
    chunk: list[int], prefix: list[str], separator: str, stored: str, fill: str, *rest: Any
) -> ZarrChunks:
    return ZarrChunks(tuple(chunk), tuple(prefix), separator, stored, bytes.fromhex(fill), *rest)


def _inspect_array(document: Blob, folder: Blob, options: Options) -> dict[str, Any]:
    from zarr.errors import UnknownCodecError

    from streampack.formats.zarr.chunked import count_stored
    from streampack.formats.zarr.metadata import describe
    from streampack.storage.boxes import grid

    metadata = _metadata(document)
    try:
        dtype, shape, layout = describe(metadata, strict=options[STRICT_CHUNKS])
    except UnreadableError as cause:
        return {"refused": str(cause)}
    except UnknownCodecError as error:
        return {"refused": f"uses a codec that zarr does not have ({error})"}
    except Exception as error:  # zarr and each codec have errors of their own
        said = (
            f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        )
        raise SourceError(f"{document.path} is damaged, or not valid zarr metadata: {said:.200}") from None
    chunks = prod(grid(shape, layout.chunk)) if prod(shape) else 0
    return {
        "dtype": dtype,
        "shape": shape,
        "layout": [field.hex() if isinstance(field, bytes) else field for field in astuple(layout)],
        "chunks": chunks,
        "missing": chunks - count_stored(folder, shape, layout) if chunks else 0,
    }
