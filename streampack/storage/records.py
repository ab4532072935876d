"""The lines of the cache files: a CRC-32, a space and JSON. A torn or damaged line shows as such."""

import json
from binascii import crc32

# What was learnt from one source file's bytes, by topic. As JSON text, which takes a fifth of the memory.
Memo = dict[str, str]


def as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)


def encode(value: object) -> bytes:
    text = as_json(value).encode()
    return b"%08x %s\n" % (crc32(text), text)


def checked_json(line: bytes) -> bytes | None:
    checksum, _, text = line.removesuffix(b"\n").partition(b" ")
    return text if text and checksum == b"%08x" % crc32(text) else None
