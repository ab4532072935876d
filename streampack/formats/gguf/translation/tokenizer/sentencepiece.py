"""SentencePiece's BPE, from its own file or from what tokenizer.json makes of it."""

import re
import struct
from typing import Any

from streampack.core.errors import ConversionError, SourceError
from streampack.formats.gguf.translation.tokenizer.described import merge_pairs, steps_of
from streampack.formats.gguf.translation.tokenizer.vocabulary import SPACE, TokenType, Vocabulary
from streampack.storage.wire import LENGTH, Scanner, WireError

# Field numbers of the model, and of its pieces, its trainer's settings and its normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _BPE = 3, b"\x02"
_CHARACTER_MAP, _ADDS_SPACE, _REMOVES_SPACES = 2, 3, 4
_FALSE = b"\0"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def from_model(path: str, content: bytes) -> Vocabulary:
    scanner, scores = Scanner.of_bytes(content), dict[int, float]()
    vocabulary, settings = Vocabulary("llama", {}, scores=scores), dict[int, dict[int, bytes]]()
    try:
        for number, kind, _, start, end in scanner.fields(0, len(content)):
            parts = (
                {part.number: content[part.start : part.end] for part in scanner.fields(start, end)}
                if kind == LENGTH
                else {}
            )
            if number != _PIECE:
                settings[number] = parts
                continue
            vocabulary.tokens[index := len(scores)] = parts[_TEXT].decode()
            (scores[index],) = struct.unpack("<f", parts.get(_SCORE, bytes(4)))
            if _TYPE in parts:
                vocabulary.types[index] = TokenType(parts[_TYPE][0])
        trainer, normalizer = settings[_TRAINER], settings[_NORMALIZER]
    except (WireError, KeyError, ValueError, struct.error):
        raise SourceError(f"{path} is damaged, or no SentencePiece model") from None
    if (
        trainer.get(_MODEL_TYPE) != _BPE
        or normalizer.get(_CHARACTER_MAP)
        or normalizer.get(_REMOVES_SPACES) != _FALSE
    ):
        raise ConversionError(
            f"{path}: gguf needs a SentencePiece model that is BPE, and leaves the text as it is"
        )
    vocabulary.adds_space = normalizer.get(_ADDS_SPACE) != _FALSE
    return _with_all_bytes(path, vocabulary)


def from_description(path: str, described: dict[str, Any]) -> Vocabulary:
    """llama.cpp merges the pair whose result has the highest score, so the merges' order gives the scores."""
    model, scores = described["model"], dict[int, float]()
    ids = model["vocab"]
    for rank, pair in enumerate(merge_pairs(model), 1):
        scores.setdefault(ids["".join(pair)], -rank)
    tokens = {number: text for text, number in ids.items()}
    types = {number: TokenType.BYTE for number, text in tokens.items() if _BYTE.fullmatch(text)}
    if (unknown := ids.get(model.get("unk_token"))) is not None:
        types[unknown] = TokenType.UNKNOWN
    scores = dict.fromkeys(tokens, -len(model["merges"]) - 1.0) | scores
    return _with_all_bytes(
        path, Vocabulary("llama", tokens, types, scores, adds_space=adds_space(path, described))
    )


def adds_space(path: str, described: dict[str, Any]) -> bool:
    found = False
    for step in (*steps_of(described, "normalizer"), *steps_of(described, "pre_tokenizer")):
        match step:
            case {"type": "Prepend", "prepend": str(text)} if text == SPACE:
                found = True
            case {"type": "Metaspace"}:
                found |= (
                    step.get("prepend_scheme", "always" if step.get("add_prefix_space") else "never")
                    != "never"
                )
            case {"type": "Replace", "pattern": {"String": " "}, "content": str(text)} if text == SPACE:
                pass
            case {"type": "Split", "pattern": {"String": " "}}:
                pass  # No space is left by then.
            case _:
                raise ConversionError(f"{path}: llama.cpp has no SentencePiece with the step {step['type']}")
    return found


def _with_all_bytes(path: str, vocabulary: Vocabulary) -> Vocabulary:
    if TokenType.BYTE not in vocabulary.types.values():
        raise ConversionError(f"{path}: llama.cpp needs a SentencePiece model that falls back to bytes")
    return vocabulary
