"""From a Hugging Face folder to the tensors and the keys that llama.cpp expects.

What llama.cpp would compute differently from transformers is refused: such a model loads, and talks nonsense.
"""

import struct
from dataclasses import replace
from pathlib import Path

from streampack.core.blobs import Blob
from streampack.core.dtypes import F32
from streampack.core.layouts import Literal
from streampack.core.model import Model
from streampack.core.tensors import View
from streampack.formats.gguf.metadata import ARCHITECTURE, Metadata
from streampack.formats.gguf.precision import Origins
from streampack.formats.gguf.translation.architectures import architecture_of
from streampack.formats.gguf.translation.assets import Assets
from streampack.formats.gguf.translation.pooling import pooling_type
from streampack.formats.gguf.translation.tensors import gather
from streampack.formats.gguf.translation.tokenizer import add_tokenizer


def translate(source: Model, folder: Path, file: Blob) -> tuple[Model, Metadata, Origins]:
    """A tensor that it computes from the config is a view of `file`."""
    assets, notes = Assets(folder, source.assets), list(source.notes)
    architecture, config = architecture_of(assets)
    plan = architecture.plan(config)
    if pooling := pooling_type(assets):
        plan.keys["pooling_type"] = pooling
    tensors, origins = gather(source.tensors, plan.weights, architecture, notes)
    for name, numbers in plan.tables.items():
        content = struct.pack(f"<{len(numbers)}f", *numbers)
        tensors[name] = View(F32, (len(numbers),), file, 0, Literal(content))

    metadata = Metadata()
    metadata.set(ARCHITECTURE, architecture.name)
    metadata.set("general.type", "model")
    for key, value in plan.keys.items():
        metadata.set(key if key.startswith("tokenizer.") else f"{architecture.name}.{key}", value)
    add_tokenizer(metadata, assets, config, notes)
    return replace(source, tensors=tensors, notes=notes + plan.notes), metadata, origins
