"""The pickle that lists a distributed checkpoint's tensors, and where each of their pieces lies."""

import io
from typing import Any, NamedTuple, TypedDict

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, size_text
from streampack.core.limits import check_count
from streampack.core.tensors import shape_fault
from streampack.formats.pytorch.containers import MAX_PICKLE
from streampack.storage import inert_pickle
from streampack.storage.inert_pickle import Global, OpaqueKey, PickleError, Record


class Piece(NamedTuple):
    corner: list[int]  # the index of its first element in the whole tensor
    shape: list[int]
    file: str
    # Of the archive in that file which holds the piece, as torch.save writes it.
    offset: int
    length: int
    is_encoded: bool


class Described(TypedDict):
    shape: list[int]
    pieces: list[Piece]


def read_metadata(file: Blob) -> dict[str, Described | None]:
    """By name, as JSON values. An entry that is no tensor has None."""
    if file.size > MAX_PICKLE:
        raise SourceError(f"{file.path} is above the limit of {size_text(MAX_PICKLE)}")
    try:
        metadata = _fields(inert_pickle.load(io.BytesIO(file.head(file.size)), file.size).value, "Metadata")
        check_count(file.path, len(metadata["state_dict_metadata"]))
        places = {
            _index(key): _fields(info, "_StorageInfo") for key, info in metadata["storage_data"].items()
        }
        return {
            _text(name): _described(name, entry, places)
            for name, entry in metadata["state_dict_metadata"].items()
        }
    except PickleError as error:
        raise SourceError(f"{file.path}: cannot read the checkpoint's pickle: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SourceError(
            f"{file.path} is damaged, or is not the metadata of a distributed checkpoint"
        ) from None


def _described(name: str, entry: Any, places: dict[Any, dict[str, Any]]) -> Described | None:
    if entry.maker.name == "BytesStorageMetadata":
        return None
    fields, pieces = _fields(entry, "TensorStorageMetadata"), []
    for chunk in (_fields(chunk, "ChunkStorageMetadata") for chunk in fields["chunks"]):
        corner = _sizes(chunk["offsets"])
        # Without collectives, a process also lists the pieces that it left to another.
        if place := places.get((name, tuple(corner))):
            offset, length = _sizes((place["offset"],)) + _sizes((place["length"],))
            is_encoded = bool(place.get("transform_descriptors"))
            pieces.append(
                Piece(
                    corner, _sizes(chunk["sizes"]), _text(place["relative_path"]), offset, length, is_encoded
                )
            )
    return Described(shape=_sizes(fields["size"]), pieces=pieces)


def _index(key: OpaqueKey) -> tuple[str, tuple[int, ...] | None]:
    fields = _fields(key.value, "MetadataIndex")
    return _text(fields["fqn"]), None if fields.get("offset") is None else tuple(_sizes(fields["offset"]))


def _fields(value: Any, kind: str) -> dict[str, Any]:
    match value:
        case Record(maker=Global(name=name), state=dict(fields)) if name == kind:
            return fields
    raise TypeError


def _sizes(value: Any) -> list[int]:
    """A torch.Size is pickled as a call."""
    (sizes,) = value.arguments if isinstance(value, Record) else (value,)
    if not isinstance(sizes, tuple | list) or shape_fault(sizes):
        raise ValueError
    return list(sizes)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value
