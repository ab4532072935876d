"""The tokens that have a role, such as starting a text or ending an answer."""

from typing import Any

from streampack.core.errors import ConversionError, name_some
from streampack.formats.gguf.metadata import Metadata
from streampack.formats.gguf.translation.assets import Config
from streampack.formats.gguf.translation.tokenizer.described import framing, text_of
from streampack.formats.gguf.translation.tokenizer.vocabulary import KEY, Vocabulary

# transformers' name for each role, and llama.cpp's, in its own spelling.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# In transformers 4, the settings of these classes overrule tokenizer.json. Version 5 saves no such setting.
_FRAMED_BY_SETTINGS = "LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer"
# llama.cpp ends an answer at these, whatever the keys say.
_KNOWN_ENDINGS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)


def write_roles(
    metadata: Metadata,
    vocabulary: Vocabulary,
    described: dict[str, Any],
    settings: dict[str, Any],
    config: Config,
) -> None:
    texts = {role: text_of(settings.get(f"{role}_token")) for role in (*_ROLES, "cls")}
    before, after = framing(described)
    if len(before) > 1 or len(after) > 1:
        raise ConversionError(
            f"llama.cpp puts at most one token on each side of a text, not {before} and {after}"
        )
    adds = {"bos": bool(before) or not described, "eos": bool(after)}
    if vocabulary.model == "bert":
        texts |= {"bos": texts["cls"], "eos": texts["sep"]}
        adds = {"bos": True, "eos": True}
    elif not described or str(settings.get("tokenizer_class")).startswith(_FRAMED_BY_SETTINGS):
        adds |= {role: given for role in adds if isinstance(given := settings.get(f"add_{role}_token"), bool)}
    texts |= {role: tokens[0] for role, tokens in (("bos", before), ("eos", after)) if tokens}
    wanted = set(texts.values())
    ids = {text: number for number, text in vocabulary.tokens.items() if text in wanted} | vocabulary.added
    for role, key in _ROLES.items():
        number = ids.get(texts[role], next(iter(_listed(config.get(f"{role}_token_id"))), None))
        if type(number) is int and 0 <= number < config.count("vocab_size"):
            metadata.set(f"{KEY}{key}_token_id", number)
        elif adds.get(role):
            raise ConversionError(
                f"the tokenizer adds a {role} token to each text, and its files do not say which"
            )
    for role, is_added in adds.items():
        metadata.set(f"{KEY}add_{role}_token", is_added)


def write_endings(
    metadata: Metadata, vocabulary: Vocabulary, generation: dict[str, Any], notes: list[str]
) -> None:
    """For the further tokens at which transformers stops generating."""
    others = {
        number: text
        for number in _listed(generation.get("eos_token_id"))
        if number != metadata.get(f"{KEY}eos_token_id")
        and (text := vocabulary.tokens.get(number))
        and text not in _KNOWN_ENDINGS
    }
    for role, number in zip(("eot", "eom"), others, strict=False):
        metadata.set(f"{KEY}{role}_token_id", int(number))
    if rest := list(others.values())[2:]:
        notes.append(
            f"warning: llama.cpp has keys for only three endings, so it will not stop at {name_some(rest)}"
        )


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]
