"""A folder's tokenizer as GGUF keys: its tokens, the special ones, and the chat template."""

import re
from collections import Counter
from itertools import repeat
from typing import Any

from streampack.core.errors import ConversionError, SourceError, name_some
from streampack.formats.gguf.metadata import F32, I32, Metadata
from streampack.formats.gguf.translation.assets import Assets, Config
from streampack.formats.gguf.translation.tokenizer import sentencepiece, wordpiece
from streampack.formats.gguf.translation.tokenizer.byte_level import byte_level
from streampack.formats.gguf.translation.tokenizer.described import steps_of, text_of
from streampack.formats.gguf.translation.tokenizer.roles import write_endings, write_roles
from streampack.formats.gguf.translation.tokenizer.vocabulary import KEY, TokenType, Vocabulary

_MOST_TOKENS = 2_000_000
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")}
_SCORE_OF_OTHERS = -10_000.0


def add_tokenizer(metadata: Metadata, assets: Assets, config: Config, notes: list[str]) -> None:
    settings = (assets.json("special_tokens_map.json") or {}) | (assets.json("tokenizer_config.json") or {})
    described = assets.json("tokenizer.json") or {}
    try:
        vocabulary = _vocabulary(assets, described, settings, notes)
        if vocabulary.model == "bert":
            settings = _BERT_TOKENS | settings
        _add_tokens(vocabulary, assets, described, settings)
        _write_tokens(metadata, vocabulary, config, notes)
        write_roles(metadata, vocabulary, described, settings, config)
        write_endings(metadata, vocabulary, assets.json("generation_config.json") or config.values, notes)
        _write_chat_templates(metadata, assets, settings)
        # llama.cpp has no key for Phi-3's tokens that swallow the space after them, and goes by this name.
        strips = any(token.get("rstrip") for token in described.get("added_tokens", ()))
        if strips and {"<s>", "</s>", "<unk>", "<|endoftext|>"} <= vocabulary.added.keys():
            metadata.set("general.name", "Phi-3")
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise SourceError(
            f"{assets.path('tokenizer.json').parent}: its tokenizer's files do not have the form "
            f"that transformers gives them ({error!r})"
        ) from None


def _vocabulary(
    assets: Assets, described: dict[str, Any], settings: dict[str, Any], notes: list[str]
) -> Vocabulary:
    path = str(assets.path("tokenizer.json"))
    if described:
        # Old files leave the model's type out.
        kind = described["model"].get("type") or ("BPE" if "merges" in described["model"] else "WordPiece")
        if kind == "WordPiece":
            return wordpiece.from_description(path, described)
        if kind != "BPE":
            raise ConversionError(f"{path}: the tokenizer is {kind}, and gguf needs BPE or WordPiece")
        if any(step["type"] == "ByteLevel" for step in steps_of(described, "pre_tokenizer")):
            return byte_level(path, described, notes)
        return sentencepiece.from_description(path, described)
    if (content := assets.content("tokenizer.model")) is not None:
        vocabulary = sentencepiece.from_model(str(assets.path("tokenizer.model")), content)
        if isinstance(settings.get("add_prefix_space"), bool):
            vocabulary.adds_space = settings["add_prefix_space"]
        return vocabulary
    if (text := assets.text("vocab.txt")) is not None:
        ids = {token: number for number, token in enumerate(text.rstrip("\n").split("\n"))}
        lowers, strips = settings.get("do_lower_case", True), settings.get("strip_accents")
        vocabulary = wordpiece.wordpiece(
            str(assets.path("vocab.txt")), ids, lowers=lowers, strips_accents=strips
        )
        for token in (text_of(settings.get(role, usual)) for role, usual in _BERT_TOKENS.items()):
            if token in ids:
                vocabulary.add(token, ids[token], is_special=True)
        return vocabulary
    raise SourceError(
        f"{assets.folder} has no tokenizer.json, tokenizer.model or vocab.txt; save the tokenizer there too"
    )


def _add_tokens(
    vocabulary: Vocabulary, assets: Assets, described: dict[str, Any], settings: dict[str, Any]
) -> None:
    """Later files know better."""
    for text, number in (assets.json("added_tokens.json") or {}).items():
        vocabulary.add(text, number, is_special=False)
    listed = [
        token | {"id": int(number)} for number, token in settings.get("added_tokens_decoder", {}).items()
    ]
    for token in (*listed, *described.get("added_tokens", ())):
        vocabulary.add(token["content"], token["id"], is_special=bool(token.get("special")))


def _write_tokens(metadata: Metadata, vocabulary: Vocabulary, config: Config, notes: list[str]) -> None:
    """One for each row of the embedding."""
    if (size := config.count("vocab_size")) > _MOST_TOKENS:
        raise config.unsupported(f"vocab_size is {size:,}", f"at most {_MOST_TOKENS:,}")
    if beyond := {number: text for number, text in vocabulary.tokens.items() if not 0 <= number < size}:
        if not beyond.keys() <= set(vocabulary.added.values()):
            raise ConversionError(
                f"the tokenizer is of another model: it has more than the config's {size:,} tokens"
            )
        notes.append(f"left out the added tokens {name_some(list(beyond.values()))}, which have no embedding")
    tokens = [vocabulary.tokens.get(number) or f"[PAD{number}]" for number in range(size)]
    if len(set(tokens)) < size:
        raise ConversionError(
            f"llama.cpp cannot tell the two tokens {Counter(tokens).most_common(1)[0][0]!r} apart"
        )
    known = dict.fromkeys(vocabulary.tokens, TokenType.NORMAL) | vocabulary.types
    types = list(map(known.get, range(size), repeat(TokenType.UNUSED)))
    metadata.set(f"{KEY}model", vocabulary.model)
    metadata.set(f"{KEY}pre", vocabulary.pre_tokenizer)
    metadata.set_strings(f"{KEY}tokens", tokens)
    metadata.set_numbers(f"{KEY}token_type", types, I32)
    if (scores := vocabulary.scores) is not None:
        metadata.set_numbers(
            f"{KEY}scores", [scores.get(number, _SCORE_OF_OTHERS) for number in range(size)], F32
        )
    if vocabulary.model == "gpt2":
        metadata.set_strings(f"{KEY}merges", vocabulary.merges)
    if vocabulary.adds_space is not None:
        metadata.set(f"{KEY}add_space_prefix", vocabulary.adds_space)


def _write_chat_templates(metadata: Metadata, assets: Assets, settings: dict[str, Any]) -> None:
    """As in transformers, a file of its own beats the tokenizer's settings."""
    given = settings.get("chat_template") or (assets.json("chat_template.json") or {}).get("chat_template")
    templates = (
        {entry["name"]: entry["template"] for entry in given}
        if isinstance(given, list)
        else {"default": given}
    )
    for name, file in {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }.items():
        templates[name] = assets.text(file) or templates.get(name)
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): str(text) for name, text in templates.items() if text}
    if "default" in named:
        metadata.set("tokenizer.chat_template", named.pop("default"))
    for name, text in named.items():
        metadata.set(f"tokenizer.chat_template.{name}", text)
    if named:
        metadata.set_strings("tokenizer.chat_templates", list(named))
