"""Laying out GGUF files. Names, shapes and types fix every offset."""

import struct
from collections.abc import Mapping

from streampack.core.errors import ConversionError
from streampack.core.tensors import Tensor
from streampack.formats.gguf import MAGIC
from streampack.formats.gguf.codes import TO_CODE
from streampack.formats.gguf.metadata import (
    ALIGNMENT,
    I32,
    SPLIT_COUNT,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    U16,
    Metadata,
    string,
)
from streampack.pack.containers import Container, Piece

_VERSION = 3
_MOST_FILES = 65_535


def plan(tag: str, metadata: Metadata, tensors: Mapping[str, Tensor], limit: int) -> list[Container]:
    groups, size = [dict[str, Tensor]()], 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    if len(groups) == 1:
        return [Container(f"{tag}.gguf", _pieces(metadata, tensors))]
    if len(groups) > _MOST_FILES:
        raise ConversionError(f"a GGUF has at most {_MOST_FILES:,} files; raise --max-shard-size")
    containers = []
    for number, group in enumerate(groups):
        # The model's keys are read from the first file.
        own = Metadata(
            {key: value for key, value in metadata.values.items() if not number or key == ALIGNMENT}
        )
        own.set(SPLIT_NUMBER, number, U16)
        own.set(SPLIT_COUNT, len(groups), U16)
        own.set(SPLIT_TENSORS, len(tensors), I32)
        containers.append(Container(f"{tag}-{number + 1:05}-of-{len(groups):05}.gguf", _pieces(own, group)))
    return containers


def _pieces(metadata: Metadata, tensors: Mapping[str, Tensor]) -> list[Piece]:
    table, data, offset = [], list[Piece](), 0
    for name, tensor in tensors.items():
        rank, padding = len(tensor.shape), -tensor.nbytes % metadata.alignment
        table += [
            string(name),
            struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], TO_CODE[tensor.dtype], offset),
        ]
        data += [name, padding]
        offset += tensor.nbytes + padding
    header = b"".join([MAGIC, struct.pack("<IQ", _VERSION, len(tensors)), metadata.serialized(), *table])
    return [header, -len(header) % metadata.alignment, *data]
