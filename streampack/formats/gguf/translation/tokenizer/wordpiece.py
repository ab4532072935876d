"""WordPiece. It marks a word's later parts, and llama.cpp its first."""

from collections.abc import Mapping
from typing import Any

from streampack.core.errors import ConversionError
from streampack.formats.gguf.translation.tokenizer.described import steps_of
from streampack.formats.gguf.translation.tokenizer.vocabulary import SPACE, Vocabulary

_LATER = "##"


def from_description(path: str, described: dict[str, Any]) -> Vocabulary:
    model, steps = (
        described["model"],
        [*steps_of(described, "normalizer"), *steps_of(described, "pre_tokenizer")],
    )
    kinds = [step["type"] for step in steps]
    if kinds != ["BertNormalizer", "BertPreTokenizer"] or model["continuing_subword_prefix"] != _LATER:
        raise ConversionError(
            f"{path}: llama.cpp has WordPiece only with the normalizer and the splitting of BERT"
        )
    return wordpiece(
        path, model["vocab"], lowers=steps[0]["lowercase"], strips_accents=steps[0]["strip_accents"]
    )


def wordpiece(path: str, ids: Mapping[str, int], *, lowers: bool, strips_accents: bool | None) -> Vocabulary:
    if not lowers or strips_accents is False:
        raise ConversionError(
            f"{path}: llama.cpp drops case and accents for WordPiece, and this tokenizer keeps them"
        )
    tokens = {
        number: text.removeprefix(_LATER) if text.startswith(_LATER) else SPACE + text
        for text, number in ids.items()
    }
    return Vocabulary("bert", tokens)
