"""Sources find where a file's tensors lie. They read headers and graphs, never weights."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streampack.core.model import Model
    from streampack.core.options import Options
    from streampack.storage.sources import SourceFiles

# What detect() returns, and the module and function that read it.
_READERS = {
    "onnx": ("onnx.reader", "read"),
    "safetensors": ("safetensors.reader", "read"),
    "index": ("huggingface.shards", "read_index"),
    "pytorch": ("pytorch.reader", "read"),
    "graphdef": ("tensorflow.reader", "read"),
    "graphdef text": ("tensorflow.reader", "read_text"),
    "mace": ("mace.reader", "read"),
    "sloika": ("flappie.sloika", "read"),
    "barracuda": ("barracuda.reader", "read"),
    "npy": ("numpy.reader", "read"),
    "npz": ("numpy.reader", "read_archive"),
}


def read(source: Path, entries: list[Path], files: "SourceFiles", options: "Options") -> "Model":
    """`entries` are the files that the user's path `source` leads to."""
    from streampack.core.errors import SourceError, name_some
    from streampack.core.limits import check_model
    from streampack.formats.detect import detect
    from streampack.formats.huggingface.pieces import notes_on_choice
    from streampack.weights.subtree import choose_subtree

    argument: object
    if len(entries) > 1 and entries[0].is_dir():
        module, function, argument = "zarr.reader", "read", entries
    elif len(entries) > 1:
        module, function, argument = (
            "huggingface.shards",
            "read_folder",
            [files.open(path) for path in entries],
        )
    else:
        argument = file = files.open(entries[0])
        module, function = _READERS[files.remembered(file, "format", detect)]
    model: Model = getattr(import_module(f"streampack.formats.{module}"), function)(argument, files, options)
    if options.subtree:
        model = choose_subtree(model, options.subtree)
    if model.refused and not model.tensors and not model.graphdef:
        raise SourceError(next(iter(model.refused.values())))
    if model.skipped and not model.tensors and not model.graphdef:
        found = name_some([f"{name} ({what})" for name, what in model.skipped.items()])
        raise SourceError(f"{entries[0]} holds no tensor, only {found}")
    check_model(str(entries[0]), model)
    model.notes += notes_on_choice(source, files, model)
    return model
