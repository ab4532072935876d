"""ONNX models, with their weights inline or in external data files."""

from streampack.core.blobs import Blob
from streampack.core.format import Format, lazy
from streampack.core.options import Options


def _detect(file: Blob) -> bool:
    from streampack.storage.wire import LENGTH, VARINT, top_fields

    # Field 1 of a ModelProto is the IR version, and field 7 is the graph.
    return file.head(1) == b"\x08" or top_fields(file) >= {(1, VARINT), (7, LENGTH)}


FORMAT = Format(
    "onnx",
    "ONNX",
    detect=_detect,
    is_guessed=True,
    read=lazy(f"{__name__}.reader:read"),
    writer=lazy(f"{__name__}.writer:OnnxWriter"),
    writing_options=[Options.compute],
    examples={"A smaller ONNX model": "model.onnx -o out --target onnx --dtype int8"},
)
