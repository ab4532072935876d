"""Sources find where a file's tensors lie. They read headers and graphs, never weights."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streampack.model.model import Model
    from streampack.sources.files import SourceFiles

# What detect() returns, and the module and function that read it.
_READERS = {
    "onnx": ("onnx", "read"),
    "safetensors": ("safetensors", "read"),
    "index": ("safetensors", "read_index"),
}


def read(entries: list[Path], files: "SourceFiles") -> "Model":
    from streampack.sources import safetensors
    from streampack.sources.detect import detect

    opened = [files.open(path) for path in entries]
    if len(opened) > 1:
        return safetensors.read_folder(opened, files)
    module, function = _READERS[files.remembered(opened[0], "format", detect)]
    model: Model = getattr(import_module(f"{__name__}.{module}"), function)(opened[0], files)
    return model
