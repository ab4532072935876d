"""Opening a zip or legacy checkpoint: parsing its pickle, and finding the bytes of each storage."""

import io
from typing import Any, NamedTuple

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, size_text
from streampack.core.layouts import Member
from streampack.storage import archive, inert_pickle
from streampack.storage.inert_pickle import Global, Persistent, PickleError
from streampack.storage.members import content
from streampack.storage.streams import BlobStream

MAX_PICKLE = 256 << 20
_LEGACY_VERSION = 1001

# Each class of storage, its dtype and its element's size. Quantized ones only need to be stepped over.
_STORAGES = {
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Bool": ("bool", 1),
    "ComplexDouble": ("complex128", 16),
    "ComplexFloat": ("complex64", 8),
    "QInt32": ("qint32", 4),
    **{name: (name.lower(), 1) for name in ("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4")},
}


class Reference(NamedTuple):
    key: str
    dtype: str
    width: int
    elements: int
    # Before PyTorch 0.4.1, a storage could be part of another.
    first: int = 0


class Place(NamedTuple):
    offset: int
    size: int
    member: Member | None = None  # if it is deflated; the offset then counts within it


class Part(NamedTuple):
    """One pickle, and its storages by key."""

    value: Any
    places: dict[str, Place]


class Checkpoint(NamedTuple):
    main: Part
    big_endian: bool = False
    # A TorchScript archive has a second pickle.
    constants: Part | None = None


def reference(persistent: Any) -> Reference:
    match persistent:
        case Persistent(("storage", Global(name=kind), str(key), _, int(elements), *rest)) if elements >= 0:
            if known := _STORAGES.get(kind.removesuffix("Storage").lstrip("_")):
                match rest:
                    case [] | [None]:
                        return Reference(key, *known, elements)
                    case [(_, int(first), _)] if first >= 0:
                        return Reference(key, *known, elements, first)
    raise PickleError("it refers to something that is not a known kind of storage")


def is_storage(value: Any) -> bool:
    """Whether the value refers to a storage. Legacy files use persistent ids for module classes too."""
    match value:
        case Persistent(("module", *_)):
            return False
    return isinstance(value, Persistent)


def open_checkpoint(file: Blob) -> Checkpoint:
    return _open_archive(file) if file.head(2) == b"PK" else _open_legacy(file)


def pickle_names(members: dict[str, Member]) -> list[str]:
    """The members named data.pkl, in any folder.

    The top folder is named after the file as it was first saved, and a re-zipped file may have none.
    """
    return [name for name in members if name.rpartition("/")[2] == "data.pkl"]


def _open_archive(file: Blob) -> Checkpoint:
    members = archive.members(file)
    names = pickle_names(members)
    if len(names) != 1:
        raise SourceError(f"{file.path} holds {len(names)} checkpoints (data.pkl), not one; unzip it first")
    top = names[0].removesuffix("data.pkl")

    def whole(member: Member) -> io.BytesIO:
        if member.size > MAX_PICKLE:
            raise PickleError(f"its {size_text(member.size)} are above the limit of {size_text(MAX_PICKLE)}")
        stream = io.BytesIO()
        with file.open() as descriptor:
            stream.writelines(content(file, descriptor, _checked_if_possible(member)))
        stream.seek(0)
        return stream

    def part(name: str) -> Part:
        pickle, folder = members[f"{top}{name}.pkl"], f"{top}{name}/"
        places = {
            path.removeprefix(folder): _place(member)
            for path, member in members.items()
            if path.startswith(folder)
        }
        return Part(inert_pickle.load(whole(pickle), pickle.size).value, places)

    order = whole(members[f"{top}byteorder"]).read() if f"{top}byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise SourceError(f"{file.path} is damaged: its byte order is {order[:20]!r}")
    return Checkpoint(
        part("data"), order == b"big", part("constants") if f"{top}constants.pkl" in members else None
    )


def _checked_if_possible(member: Member) -> Member:
    """Drop a CRC of zero, which torch writes when its checksums are switched off."""
    return member._replace(crc=member.crc or None)


def _place(member: Member) -> Place:
    if member.deflated:
        return Place(0, member.size, _checked_if_possible(member))
    return Place(member.offset, member.size)


def _open_legacy(file: Blob) -> Checkpoint:
    with file.open() as descriptor:
        end = min(file.size, MAX_PICKLE)
        stream = io.BufferedReader(BlobStream(file, descriptor, 0, end))
        try:
            _, version, _, main, keys = (inert_pickle.load(stream, end) for _ in range(5))
        except PickleError as error:
            limit = f", or above the limit of {size_text(MAX_PICKLE)}" if end < file.size else ""
            raise PickleError(f"{error}{limit}") from None
        references = {found.key: found for found in map(reference, filter(is_storage, main.references))}
        if version.value != _LEGACY_VERSION or not isinstance(keys.value, list):
            raise PickleError("it has an unknown version, or no list of storages")
        position, places = stream.tell(), {}
        for key in keys.value:
            if not isinstance(key, str) or key not in references:
                raise PickleError("it lists a storage that it does not use")
            size = references[key].elements * references[key].width
            if position + 8 + size > file.size:
                raise SourceError(f"{file.path} is truncated: it ends inside a storage")
            if int.from_bytes(file.read_at(descriptor, position, 8), "little") != references[key].elements:
                raise SourceError(f"{file.path} is damaged: a storage has the wrong size at byte {position}")
            places[key] = Place(position + 8, size)
            position += 8 + size
    if position < file.size:
        raise SourceError(f"{file.path} is damaged: {file.size - position} bytes follow its last storage")
    return Checkpoint(Part(main.value, places))
