"""What an adapter does to the embedding and the output layer together: their tie, and their number of rows.

PEFT's own merge changes a tied matrix for both layers, and so gives another model than the one that was
trained. Here each gets its own result, and they only stay tied if those are equal.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from streampack.core.errors import ConversionError
from streampack.core.tensors import Tensor
from streampack.engine.planning import hashed_items
from streampack.formats.huggingface.config import Config, setting, text_parts
from streampack.formats.huggingface.ties import TIE, is_embedding, is_head
from streampack.weights.screening import Screen

_WITH_LM_HEAD = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)\b")
_WITH_ANY_HEAD = re.compile(rf"{_WITH_LM_HEAD.pattern}|ForMaskedLM|ForPreTraining")
_BESIDE_LM_HEAD = re.compile(
    r"(language_model\.(?=model\.))?(.*\.)?(embed_tokens|wte|word_embeddings)\.weight"
)


class Tie(NamedTuple):
    embedding: str
    head: str


def find_tie(config: Config, tensors: Mapping[str, Tensor]) -> Tie | None:
    """That of a language model whose config can untie it. The head need not be stored."""
    embeddings, heads = list(filter(is_embedding, tensors)), list(filter(is_head, tensors))
    can_untie = _WITH_LM_HEAD.search(str(config.get("architectures"))) and not config.get(
        "is_encoder_decoder"
    )
    if setting(config, TIE) is False or not can_untie or len(embeddings) != 1 or len(heads) > 1:
        return None
    if heads:
        is_tied = setting(config, TIE) or tensors[heads[0]] == tensors[embeddings[0]]
        return Tie(embeddings[0], heads[0]) if is_tied else None
    match = _BESIDE_LM_HEAD.fullmatch(embeddings[0])
    return Tie(embeddings[0], f"{match[1] or ''}lm_head.weight") if match else None


def are_equal(first: Tensor, second: Tensor, screen: Screen) -> bool:
    if first.formula != second.formula or first.shape != second.shape:
        return False
    pairs = [pair for pair in zip(first.leaves, second.leaves, strict=True) if pair[0] != pair[1]]
    with screen.workers() as workers:
        leaves = (leaf for pair in pairs for leaf in pair)
        items = hashed_items({str(number): leaf for number, leaf in enumerate(leaves)}, workers)
    found = [item.fingerprint for item in items]
    return found[::2] == found[1::2]


def untie(config: Config) -> None:
    for part in text_parts(config):
        part[TIE] = False


def shares_a_change(config: Config, tensors: Mapping[str, Tensor], changed: Collection[str]) -> bool:
    """Whether a changed matrix also serves a layer that is not stored, for a model without a `Tie`."""
    may_have_a_head = not (classes := config.get("architectures")) or _WITH_ANY_HEAD.search(str(classes))
    is_tied = setting(config, TIE) is not False and may_have_a_head
    lacks_one = not any(map(is_head, tensors)) or not any(map(is_embedding, tensors))
    return bool(is_tied and lacks_one and any(is_embedding(name) or is_head(name) for name in changed))


def has_a_row_for_each_token(name: str) -> bool:
    weight = f"{name.rpartition('.')[0]}.weight"
    return is_embedding(weight) or is_head(weight)


def resize(config: Config, tensors: Mapping[str, Tensor], resized: str) -> None:
    size = tensors[resized].shape[0]
    for name, tensor in tensors.items():
        if has_a_row_for_each_token(name) and tensor.shape[:1] != (size,):
            raise ConversionError(
                f"the adapter gives {resized!r} {size:,} rows, but does not resize {name!r}"
            )
    for part in [part for part in text_parts(config) if "vocab_size" in part] or text_parts(config)[-1:]:
        part["vocab_size"] = size
