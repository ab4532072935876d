"""The lines of the cache files: a CRC-32, a space and JSON. A torn or damaged line shows as such."""

import json
from binascii import crc32
from collections.abc import Callable
from typing import TypeVar, cast

T = TypeVar("T")

# Cached results of reading one source file, by topic. They are kept as JSON text, which takes a fifth of the
# memory of the parsed values.
Memo = dict[str, str]


def as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)


def encode(value: object) -> bytes:
    text = as_json(value).encode()
    return b"%08x %s\n" % (crc32(text), text)


def checked_json(line: bytes) -> bytes | None:
    checksum, _, text = line.removesuffix(b"\n").partition(b" ")
    return text if text and checksum == b"%08x" % crc32(text) else None


def keyed(memo: Memo, topic: str, key: str, compute: Callable[[], T]) -> T:
    """Return `compute()`, from the memo if it is there under this key. It must consist of JSON values."""
    if topic in memo and (found := json.loads(memo[topic]))[0] == key:
        return cast(T, found[1])
    memo[topic] = as_json([key, value := compute()])
    return value
