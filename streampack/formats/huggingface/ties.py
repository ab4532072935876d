"""Tied weights: an output layer that shares its matrix with the embedding."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence

from streampack.core.tensors import Tensor
from streampack.formats.huggingface.config import Config, setting

TIE = "tie_word_embeddings"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|shared|embeddings)\.weight")
_HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|predictions\.decoder|vocab_projector|proj_out|embed_out)\.weight"
)
# In T5 and BART, these are further names of `shared`.
_OF_A_STACK = re.compile(r"(.*\.)?(en|de)coder\.embed_tokens\.weight")


def is_embedding(name: str) -> bool:
    return _EMBEDDING.fullmatch(name) is not None


def is_head(name: str) -> bool:
    return _HEAD.fullmatch(name) is not None


def tied_copies(
    config: Config, tensors: Mapping[str, Tensor], identities: Callable[[], Sequence[Hashable]]
) -> list[str]:
    """The tensors that transformers restores from the embedding. `identities` shows which ones are equal."""
    if "model_type" not in config or (is_tied := setting(config, TIE)) is False:
        return []
    embeddings = list(filter(is_embedding, tensors))
    has_shared = any(name.endswith("shared.weight") for name in embeddings)
    copies = [name for name in tensors if is_head(name) or (has_shared and _OF_A_STACK.fullmatch(name))]
    if not copies:
        return []
    # A config may leave out its class's default. Then only shared storage shows a tie.
    keys = dict(zip(tensors, identities(), strict=True)) if is_tied else tensors
    return [
        name
        for name in copies
        if any(keys[name] == keys[other] for other in embeddings if other not in copies)
    ]
