"""The lines of the cache files: a CRC-32, a space and JSON. A torn or damaged line shows as such."""

import json
from binascii import crc32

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
