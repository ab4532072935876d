"""A distributed checkpoint as safetensors: each process has saved its pieces, and where they belong."""

import json
import os
from collections.abc import Mapping

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.model import Model
from streampack.core.tensors import Tensor, shape_fault
from streampack.formats.huggingface.naming import SHARDING_INFO
from streampack.recipes.assembling import assembled


def join_ranks(parts: Mapping[Blob, Model]) -> Model:
    pieces: dict[str, dict[tuple[int, ...], Tensor]] = {}
    for file, part in parts.items():
        try:
            places = json.loads(part.metadata[SHARDING_INFO])
            for name, piece in part.tensors.items():
                corner = tuple(places[name]["saved_offsets"])
                if shape_fault(corner) or len(corner) != len(piece.shape):
                    raise ValueError
                pieces.setdefault(name, {}).setdefault(corner, piece)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise SourceError(
                f"{file.path}: its {SHARDING_INFO} does not place each of its tensors"
            ) from None
    model = Model({}, metadata={"format": "pt"})
    for name, found in pieces.items():
        ends = [map(sum, zip(corner, piece.shape, strict=True)) for corner, piece in found.items()]
        if (tensor := assembled(tuple(map(max, zip(*ends, strict=False))), found)) is None:
            folder = os.path.dirname(next(iter(parts)).path) or os.curdir
            raise SourceError(
                f"{folder}: the pieces of {name!r} overlap or leave a gap; a file may be missing"
            )
        model.tensors[name] = tensor
    model.notes.append(
        f"joined the pieces in {len(parts)} files, which do not say how many there are; "
        "check that none is missing"
    )
    return model
