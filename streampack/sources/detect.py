"""Telling a file's format by its content."""

import json
import re
from functools import partial
from itertools import islice

from streampack.errors import SourceError
from streampack.formats.wire import LENGTH, VARINT, Scanner, WireError
from streampack.model.files import InputFile
from streampack.sources.locate import saved_model_refusal

_UNSUPPORTED = {
    b"\x80": "a plain pickle, which torch.save did not write",
    b"GGUF": "a GGUF model",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip archive",
    b"<!": "a web page, perhaps from a failed download",
    b"<html": "a web page, perhaps from a failed download",
}
# The number that a legacy checkpoint's first pickle holds, in binary and in text.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little"), b"L119547037146038801333356L"

_GRAPH_TEXT = re.compile(rb"(\xef\xbb\xbf)?(\s|#[^\n]*+)*+(node|library|versions)\s*:?\s*[{<\[]")
# A node's tag and length, and then the tag of its name.
_GRAPH_START = re.compile(rb"\n[\x80-\xff]{0,5}[\x0b-\x7f\x01-\x09]\n[^\n]")


def detect(file: InputFile) -> str:
    head = file.head(512)
    if not head:
        raise SourceError(f"{file.path} is empty")
    # The header's length can start with any byte, so this comes first.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _archive_format(file)
    if _is_legacy_checkpoint(head):
        return "pytorch"
    if head[257:262] == b"ustar":
        raise SourceError(
            f"{file.path} is a tar archive. Unpack it; or, if it is a checkpoint from before PyTorch 0.1.10, "
            "load it with torch and save it again"
        )
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{"):
        return "index"
    if head.startswith((b"\x08\x01\x12", b"saved_model_schema_version")):
        raise saved_model_refusal(file.path)
    if _GRAPH_TEXT.match(file.head(1 << 16)):
        return "graphdef text"
    fields = set() if head[0] == 0x08 else _top_fields(file)
    if head[0] == 0x08 or fields >= {(1, VARINT), (7, LENGTH)}:
        return "onnx"
    if _GRAPH_START.match(head) or ((1, LENGTH) in fields and all(number <= 5 for number, _ in fields)):
        return "graphdef"
    looks = "".join(
        f", which looks like {what}" for magic, what in _UNSUPPORTED.items() if head.startswith(magic)
    )
    if len(head) < 9:
        looks = f", and with {len(head)} bytes perhaps truncated"
    raise SourceError(
        f"{file.path}: unknown format{looks}; streampack reads ONNX, GraphDef, safetensors, PyTorch, "
        "npy, npz, zarr, and a sharded checkpoint's index or folder"
    )


def shard_format(file: InputFile) -> str:
    head = file.head(64)
    is_pytorch = head.startswith(b"PK\x03\x04") or _is_legacy_checkpoint(head)
    return "pytorch" if is_pytorch and head[4:9] != b"\0\0\0\0{" else "safetensors"


def _is_legacy_checkpoint(head: bytes) -> bool:
    return any(magic in head[:32] for magic in _LEGACY_MAGIC)


def _archive_format(file: InputFile) -> str:
    from streampack.formats.archive import members

    names = [name.rpartition("/")[2] for name in members(file)]
    if "data.pkl" in names:
        return "pytorch"
    if not names or any(name.lower().endswith(".npy") for name in names):
        return "npz"
    what = "a zipped zarr store; unzip it" if {"zarr.json", ".zarray"} & set(names) else None
    raise SourceError(
        f"{file.path} is {what or 'a zip archive that holds neither a PyTorch checkpoint nor npy arrays'}"
    )


def _top_fields(file: InputFile) -> set[tuple[int, int]]:
    """Writers keep to the order of the fields' numbers, but protobuf allows any."""
    with file.open() as descriptor:
        fields = Scanner(partial(file.read_at, descriptor), file.size).fields(0, file.size)
        try:
            return {(field.number, field.kind) for field in islice(fields, 10_000)}
        except WireError:
            return set()
