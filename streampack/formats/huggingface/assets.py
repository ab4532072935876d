"""Finding the small files that travel with a model's weights: its config, its tokenizer and the like."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from streampack.storage.remote.urls import can_list, names_in

T = TypeVar("T")

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
MAX_ASSET_BYTES = 128 << 20
# Older quantizers keep their settings apart from the config.
QUANTIZER_CONFIGS = "quantize_config.json", "quant_config.json"
_OF_THE_MODEL = {
    CONFIG,
    ADAPTER_CONFIG,
    *QUANTIZER_CONFIGS,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    # Without these, sentence-transformers would pool in another way, and say nothing.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
}
_VOCABULARY = re.compile(
    r"(tokenizer|tekken)\.json|[\w-]*vocab[\w-]*\.(json|txt)|[\w-]+\.(spm|tiktoken)"
    r"|(tokenizer|tiktoken|spiece|spm\w*|sentencepiece[\w.]*)\.model(\.v\d+)?"
)
_OF_THE_TOKENIZER = re.compile(
    rf"{_VOCABULARY.pattern}|(tokenizer_config|special_tokens_map|added_tokens|normalizer)\.json"
    r"|merges\.txt|bpe\.codes|chat_template\.(jinja|json)|additional_chat_templates/.*"
)
# The usual ones, for a server that has to be asked for each by name.
USUAL_ASSETS = (
    *sorted(_OF_THE_MODEL),
    *(
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "tekken.json",
    ),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
_POOLING = "1_Pooling/config.json"
_CODE = re.compile(r"\w+\.py", re.ASCII)
_IN_SUBFOLDERS = {"additional_chat_templates": r"\w[\w .-]*\.jinja", "1_Pooling": r"config\.json"}


def assets_in(folder: Path) -> dict[str, Path]:
    """By the names that the libraries look for. A link that leads nowhere is listed, and fails when read."""
    found: dict[str, Path] = {}
    with suppress(OSError):
        # A name in lower case sorts last, and so wins.
        for name in names_in(folder):
            if _CODE.fullmatch(name):
                found[name] = folder / name
            elif name.lower() in _OF_THE_MODEL or _OF_THE_TOKENIZER.fullmatch(name.lower()):
                found[name.lower()] = folder / name
            elif name in _IN_SUBFOLDERS and (folder / name).is_dir():
                for inner in names_in(folder / name):
                    if re.fullmatch(_IN_SUBFOLDERS[name], inner):
                        found[f"{name}/{inner}"] = folder / name / inner
        if "modules.json" in found and not can_list(folder) and (folder / _POOLING).is_file():
            found[_POOLING] = folder / _POOLING
    # Only a model that names its own classes needs code. Other scripts may be edited while a build runs.
    has_code = any(map(is_code, found)) and any(
        _names_classes(path) for name, path in found.items() if "config" in name and not is_code(name)
    )
    return {name: path for name, path in found.items() if has_code or not is_code(name)}


def _names_classes(config: Path) -> bool:
    with suppress(OSError):
        return (
            config.is_file()
            and config.stat().st_size <= MAX_ASSET_BYTES
            and b'"auto_map"' in config.read_bytes()
        )
    return False


def is_asset(path: Path) -> bool:
    name = path.name.lower()
    return (
        name in _OF_THE_MODEL or bool(_OF_THE_TOKENIZER.fullmatch(name)) or name.endswith((".py", ".jinja"))
    )


def is_code(name: str) -> bool:
    return _CODE.fullmatch(name) is not None


def of_tokenizer(assets: Mapping[str, T]) -> dict[str, T]:
    return {name: asset for name, asset in assets.items() if _OF_THE_TOKENIZER.fullmatch(name)}


def has_vocabulary(assets: Mapping[str, object]) -> bool:
    return any(map(_VOCABULARY.fullmatch, assets))


def overlaid(lower: Mapping[str, T], upper: Mapping[str, T]) -> dict[str, T]:
    """The upper files win. A tokenizer is replaced as a whole, since the files of two would not agree."""
    replaced = of_tokenizer(lower) if has_vocabulary(upper) else {}
    return {name: asset for name, asset in lower.items() if name not in replaced} | dict(upper)
