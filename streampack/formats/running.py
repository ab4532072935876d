"""`verify --run`: what runs a build beside its source. Importing this imports no runtime."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streampack.formats.onnx.running import Comparison as Comparison
    from streampack.pack.manifest_pb2 import Manifest

METAVAR = "INPUTS.npz"
HELP = "also run both models in ONNX Runtime, and print each output's error (default: seeded inputs)"
# The target that makes any source with a graph runnable.
REFERENCE_TARGET = "onnx"

# True stands for seeded inputs.
Feeds = bool | str | os.PathLike[str] | Mapping[str, Any]


def prepare(folder: Path, manifest: "Manifest", feeds: Feeds) -> "Comparison":
    """It refuses what cannot be run, before any weight is read."""
    from streampack.formats.onnx.running import Comparison

    return Comparison(folder, manifest, feeds)
