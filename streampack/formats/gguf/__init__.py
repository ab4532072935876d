"""GGUF, the files of llama.cpp: written from Hugging Face folders or other GGUFs, and read as a source."""

import re
from pathlib import Path

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, name_some
from streampack.core.format import Format, lazy
from streampack.core.option import Option, path_text
from streampack.core.options import Options
from streampack.formats.huggingface import trainer
from streampack.formats.safetensors import MAX_SHARD_SIZE, METADATA
from streampack.storage.remote.urls import names_in

MAGIC = b"GGUF"
SPLIT_NAME = r"(?is)(.*)-\d{5}-of-(\d{5})(\.gguf)"
TYPES = "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"
MIXTURES = "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m"
_NEVER_SPLIT = 1 << 49

IMATRIX: Option[str | None] = Option(
    "imatrix", None, path_text, "llama.cpp's importance matrix", "FILE", decides_output=False
)


def _detect(file: Blob) -> bool:
    return file.head(len(MAGIC)) == MAGIC


def _locate(path: Path) -> list[Path]:
    """A folder's only model, or the first of its split files."""
    from streampack.pack.folder import is_output

    if not path.is_dir() or is_output(present := names_in(path)):
        return []
    if trainer.checkpoints_in(path):  # A GGUF among checkpoints was made from one of them.
        return []
    firsts: dict[str, str] = {}
    for name in (name for name in present if name.lower().endswith(".gguf") and not name.startswith(".")):
        firsts.setdefault(re.sub(SPLIT_NAME, r"\1/\2", name), name)
    if len(names := list(firsts.values())) > 1:
        raise SourceError(f"{path} holds several models ({name_some(names)}); name the file that you want")
    if names and "config.json" in present:
        # A trainer may be between two saves, and the GGUF is then older than the model.
        raise SourceError(
            f"{path} has a config.json, but not its weights; to read {names[0]!r}, name that file"
        )
    return [path / name for name in names]


def _complete(options: Options) -> Options:
    return options if options.is_given(MAX_SHARD_SIZE) else options.replace(max_shard_size=_NEVER_SPLIT)


FORMAT = Format(
    "gguf",
    "GGUF",
    detect=_detect,
    read=lazy(f"{__name__}.reader:read"),
    locate=_locate,
    writer=lazy(f"{__name__}.writer:GgufWriter"),
    writing_options=[MAX_SHARD_SIZE, METADATA, IMATRIX],
    dtypes=(*TYPES, *MIXTURES),
    rule_dtypes=TYPES,
    suffix=".gguf",
    uses_lfs=True,
    complete=_complete,
    setup_files=lambda options: [Path(path)] if (path := options[IMATRIX]) else [],
    examples={"A Hugging Face folder for llama.cpp": "SmolLM2-360M-Instruct -o smol.gguf --dtype q4_k_m"},
)
