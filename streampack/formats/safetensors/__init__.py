"""safetensors: a JSON header, and then the tensors' bytes."""

import re
from collections.abc import Mapping

from streampack.core.blobs import Blob
from streampack.core.errors import UsageError
from streampack.core.format import Format, lazy
from streampack.core.option import Option, byte_size, texts


def _shard_size(option: str, value: object) -> int:
    if not (size := byte_size(option, value)):
        raise UsageError(f"{option}: {value!r} is not a positive size")
    return size


def _pairs(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{key}={text}" for key, text in value.items()]
    for pair in (pairs := texts(option, value)):
        if pair.find("=") < 1 or pair.encode(errors="replace").decode() != pair:
            raise UsageError(f"{option}: {pair!r} is not KEY=VALUE in valid text")
    return pairs


def detect(file: Blob) -> bool:
    # The header's length comes first. The library skips white space at the header's start.
    return re.match(rb".{4}\0{4}[ \t\r\n]*(\{|[ \t\r\n]\Z)", file.head(512), re.DOTALL) is not None


MAX_SHARD_SIZE = Option(
    "max_shard_size",
    5 << 30,
    _shard_size,
    "above this, write shards and an index (default: 5G; gguf: never)",
    "SIZE",
)
METADATA: Option[tuple[str, ...]] = Option(
    "metadata", (), _pairs, "set a key in the header", "KEY=VALUE", omits_default=True
)
# The package `huggingface` completes it with a writer that adds the rest of a model's folder.
FORMAT = Format(
    "safetensors",
    "safetensors",
    detect=detect,
    read=lazy(f"{__name__}.reader:read"),
    writing_options=[MAX_SHARD_SIZE, METADATA],
    examples={
        "A checkpoint in bf16": "last.ckpt -o out --subtree state_dict --target safetensors --dtype bf16"
    },
)
