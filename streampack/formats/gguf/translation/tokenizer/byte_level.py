"""Byte-level BPE. llama.cpp has each way of splitting text compiled in, under a name."""

import json
from typing import Any

from streampack.core.errors import ConversionError, shortened
from streampack.formats.gguf.translation.tokenizer.described import merge_pairs, steps_of
from streampack.formats.gguf.translation.tokenizer.vocabulary import Vocabulary

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(digits: str) -> str:
    return "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# The patterns as tokenizer.json spells them.
PATTERNS = {
    "llama-bpe": _by_letters(_DIGITS),
    "qwen2": _by_letters(_DIGIT),
    "tekken": _by_case("", _DIGIT),
    "gpt-4o": _by_case(f"{_CONTRACTIONS}?", _DIGITS),
}


def byte_level(path: str, described: dict[str, Any], notes: list[str]) -> Vocabulary:
    model, normalizers = described["model"], steps_of(described, "normalizer")
    # llama.cpp does not normalize, which only matters for text that is not in that form already.
    if other := [step["type"] for step in normalizers if step["type"] != "NFC"]:
        raise ConversionError(f"{path}: llama.cpp has no byte-level BPE with the normalizer {other[0]}")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ConversionError(f"{path}: llama.cpp has no BPE that marks the parts of a word")
    name = _pre_tokenizer(steps := steps_of(described, "pre_tokenizer"), bool(model.get("ignore_merges")))
    if name is None:
        raise ConversionError(
            f"{path}: llama.cpp's name for this pre-tokenizer is not known: "
            f"{shortened(json.dumps(steps), 400)}. "
            f"streampack knows gpt-2, smollm, dbrx, {', '.join(PATTERNS)}"
        )
    if bool(model.get("ignore_merges")) != (name in ("llama-bpe", "tekken")):
        notes.append(
            f"warning: llama.cpp's {name} differs from this tokenizer in ignore_merges, "
            "so it may cut some words otherwise"
        )
    tokens = {number: text for text, number in model["vocab"].items()}
    return Vocabulary("gpt2", tokens, pre_tokenizer=name, merges=list(map(" ".join, merge_pairs(model))))


def _pre_tokenizer(steps: list[dict[str, Any]], ignores_merges: bool) -> str | None:
    """A name also decides whether a word that is a token is taken whole, whatever the merges would give."""
    *splits, last = steps
    if last["type"] != "ByteLevel" or last.get("add_prefix_space"):
        return None
    match splits, last.get("use_regex", True):
        case [], True:
            return "gpt-2"
        case [{"type": "Digits", "individual_digits": True}], True:
            return "smollm"
        case [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior} as split], False:
            # Every character matches these patterns, so removing all else changes nothing.
            if (behavior, bool(split.get("invert"))) in (("Isolated", False), ("Removed", True)):
                name = next((name for name, known in PATTERNS.items() if known == pattern), None)
                return "dbrx" if name == "llama-bpe" and not ignores_merges else name
    return None
