"""--metadata: setting keys by hand."""

import re
import struct
from collections.abc import Iterable

from streampack.core.errors import UsageError
from streampack.formats.gguf.metadata import (
    ALIGNMENT,
    ARRAY,
    BOOL,
    F32,
    NUMBERS,
    SPLIT_KEYS,
    STRING,
    U32,
    Metadata,
)

# The prefixes are those of llama.cpp's --override-kv.
_KINDS = {"str": STRING, "int": U32, "float": F32, "bool": BOOL}


def override_all(metadata: Metadata, pairs: Iterable[str], notes: list[str]) -> None:
    def is_phi3() -> bool:
        return bool(re.search("(?i)phi-?3", str(metadata.get("general.name"))))

    was_phi3 = is_phi3()
    for pair in pairs:
        _override(metadata, pair)
    if is_phi3() != was_phi3:
        notes.append(
            "warning: llama.cpp drops the spaces after special tokens only if general.name has 'Phi-3', "
            "so the new name changes how it cuts text into tokens"
        )


def _override(metadata: Metadata, pair: str) -> None:
    """llama.cpp refuses a key of another type than it expects, so a key that exists keeps its type."""
    key, text = pair.split("=", 1)
    prefix, has_prefix, rest = text.partition(":")
    kind = metadata.kind(key)
    if has_prefix and prefix in _KINDS:
        kind, text = _KINDS[prefix] if kind is None else kind, rest
    if key in (ALIGNMENT, *SPLIT_KEYS) or kind == ARRAY:
        raise UsageError(f"--metadata cannot set {key!r}, which is an array or describes the file's layout")
    try:
        if kind in (None, STRING):
            metadata.set(key, text)
        elif kind == BOOL:
            metadata.set(key, {"true": True, "false": False}[text.strip().lower()])
        elif kind is not None:
            metadata.set(key, float(text) if NUMBERS[kind] in "fd" else int(text), kind)
    except (ValueError, KeyError, OverflowError, struct.error):
        raise UsageError(f"--metadata {pair!r}: the value does not fit the key's type") from None
