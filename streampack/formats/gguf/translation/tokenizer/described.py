"""The parts of tokenizer.json that every kind of tokenizer has."""

from collections.abc import Iterator, Sequence
from typing import Any

_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "post_processor": "processors"}


def steps_of(described: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    """Those of a stage, with any sequence spelled out."""

    def flat(step: dict[str, Any] | None) -> list[dict[str, Any]]:
        if step and step["type"] == "Sequence":
            return [found for inner in step[_LISTS[stage]] for found in flat(inner)]
        return [step] if step else []

    return flat(described.get(stage))


def merge_pairs(model: dict[str, Any]) -> Iterator[Sequence[str]]:
    return (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])


def framing(described: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The special tokens that go before a text, and those that go after it."""
    for step in steps_of(described, "post_processor"):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            return [step["cls"][0]], [step["sep"][0]]
        if step["type"] == "TemplateProcessing":
            parts = [part.get("SpecialToken", {}).get("id") for part in step["single"]]
            return parts[: parts.index(None)], parts[parts.index(None) + 1 :]
    return [], []


def text_of(token: Any) -> Any:
    """Settings give a token as its text, or as an object."""
    return token.get("content") if isinstance(token, dict) else token
