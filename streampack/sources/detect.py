"""Telling a file's format by its content."""

import json
from functools import partial
from itertools import islice

from streampack.errors import SourceError
from streampack.formats.wire import LENGTH, VARINT, Scanner, WireError
from streampack.model.files import InputFile

_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive (PyTorch or npz)",
    b"\x80\x02\x8a\x0a": "a legacy PyTorch checkpoint",
    b"\x93NUMPY": "an npy array",
    b"GGUF": "a GGUF model",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip archive",
    b"<!": "a web page, perhaps from a failed download",
    b"<html": "a web page, perhaps from a failed download",
}


def detect(file: InputFile) -> str:
    head = file.head(256)
    if not head:
        raise SourceError(f"{file.path} is empty")
    # The header's length can start with any byte, so this comes first.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{"):
        return "index"
    if head[0] == 0x08 or _has_onnx_fields(file):
        return "onnx"
    looks = "".join(
        f", which looks like {what}" for magic, what in _UNSUPPORTED.items() if head.startswith(magic)
    )
    if len(head) < 9:
        looks = f", and with {len(head)} bytes perhaps truncated"
    raise SourceError(
        f"{file.path}: unknown format{looks}; streampack reads ONNX, safetensors, "
        "and a safetensors index or folder"
    )


def _has_onnx_fields(file: InputFile) -> bool:
    """Writers start with ir_version, but protobuf allows any order."""
    with file.open() as descriptor:
        fields = Scanner(partial(file.read_at, descriptor), file.size).fields(0, file.size)
        try:
            found = {(field.number, field.kind) for field in islice(fields, 10_000)}
        except WireError:
            return False
    return found >= {(1, VARINT), (7, LENGTH)}
