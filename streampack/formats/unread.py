"""The formats that we recognise but do not read, each with the way to one that we do."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError

_KERAS_EXPORT = 'load it in Keras, and call model.export("saved") for a SavedModel'
_ORIGINAL = "convert the model that it was made from"


class Unread(NamedTuple):
    what: str
    way_out: str
    # In a folder, only a file's name tells.
    names: str = ""
    # Its first bytes, for a file that is named as the source.
    start: bytes = b""

    def refusal(self, path: str | Path) -> SourceError:
        return SourceError(f"{path} is {self.what}; {self.way_out}")

    def has_name(self, name: str) -> bool:
        return bool(self.names and re.fullmatch(self.names, name, re.IGNORECASE))


OTHER_SAVED_MODEL = Unread(
    "a SavedModel in text or in chunks",
    "load it with TensorFlow, and save it again with the default options",
    r"saved_model\.(pbtxt|cpb)",
    rb"saved_model_schema_version",
)
ORBAX = Unread(
    "an Orbax checkpoint, whose arrays are inside an OCDBT database",
    "save it with use_ocdbt=False",
    r"manifest\.ocdbt",
    rb"\x0c\xdb(\x3a\x2a|\x20\xde)",
)
KERAS = Unread("a Keras model", _KERAS_EXPORT, r".*\.keras|model\.weights\.h5")
TENSORFLOW_CHECKPOINT = Unread(
    "part of a TensorFlow checkpoint whose .index file or data files are missing",
    "copy all files that share its prefix",
    r".*\.data-\d{5}-of-\d{5}|.*(ckpt|-\d+|variables)\.(index|meta)",
    rb"model_checkpoint_path:",
)
CORE_ML = Unread("a Core ML model", _ORIGINAL, r".*\.ml(model|package)")
ALL = (
    *(OTHER_SAVED_MODEL, ORBAX, KERAS, TENSORFLOW_CHECKPOINT, CORE_ML),
    Unread(
        "an HDF5 file",
        f"if it is a Keras model, {_KERAS_EXPORT}; otherwise read it with h5py and save it with numpy.savez",
        r".*\.(h5|hdf5)",
        rb"\x89HDF\r\n",
    ),
    Unread(
        "a TensorFlow Lite (TFLite) model",
        f"{_ORIGINAL}, or export it with 'python -m tf2onnx.convert --tflite'",
        r".*\.tflite",
        rb"....TFL3",
    ),
    Unread(
        "a Flax checkpoint",
        "load it with flax.serialization.msgpack_restore, and save its arrays with numpy.savez",
        r".*\.msgpack",
    ),
    Unread("a model in ONNX Runtime's own format", _ORIGINAL, r".*\.ort", rb"....ORTM"),
    Unread("an ExecuTorch program", _ORIGINAL, r".*\.pte", rb"....ET\d\d"),
    Unread("a compressed file", "unpack it first", start=rb"\x1f\x8b\x08|\xfd7zXZ\0|\x28\xb5\x2f\xfd"),
    Unread(
        "a web page, perhaps from a failed download",
        "download it again",
        start=rb"(?i)\s*<(!doctype|!--|html)",
    ),
)


def by_name(name: str) -> Unread | None:
    return next((kind for kind in ALL if kind.has_name(name)), None)


def refuse(path: Path, names: Collection[str], *kinds: Unread) -> None:
    """If one of the names, which are those in the folder `path` or its own, is of one of these kinds."""
    for kind in kinds:
        if any(map(kind.has_name, names)):
            raise kind.refusal(path)


def recognise(file: Blob) -> SourceError | None:
    """The refusal of a file whose content shows what it is."""
    from streampack.storage.archive import base_names

    head, name = file.head(512), os.path.basename(file.path)
    if (names := base_names(file)) is not None:
        if any(map(KERAS.has_name, names)) or {"config.json", "metadata.json"} <= set(names):
            return KERAS.refusal(file.path)
        if {"zarr.json", ".zarray"} & set(names):
            return SourceError(f"{file.path} is a zipped zarr store; unzip it")
        return SourceError(
            f"{file.path} is a zip archive that holds neither a PyTorch checkpoint nor npy arrays"
        )
    if head[257:262] == b"ustar":
        return SourceError(
            f"{file.path} is a tar archive. Unpack it; or, if it is a checkpoint from before PyTorch 0.1.10, "
            "load it with torch and save it again"
        )
    kinds = [kind for kind in ALL if kind.start and re.match(kind.start, head, re.DOTALL)]
    # These are protobuf files without a signature, which a guess could take for a graph.
    kinds += [kind for kind in (CORE_ML, TENSORFLOW_CHECKPOINT) if kind.has_name(name)]
    return kinds[0].refusal(file.path) if kinds else None
