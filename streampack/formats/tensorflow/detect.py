"""Telling a GraphDef, binary or text, from other files."""

import re

from streampack.core.blobs import Blob
from streampack.storage.wire import LENGTH, top_fields

_GRAPH_TEXT = re.compile(rb"(\xef\xbb\xbf)?(\s|#[^\n]*+)*+(node|library|versions)\s*:?\s*[{<\[]")
# A node's tag and length, and then the tag of its name.
_GRAPH_START = re.compile(rb"\n[\x80-\xff]{0,5}[\x0b-\x7f\x01-\x09]\n[^\n]")


def is_text(file: Blob) -> bool:
    return _GRAPH_TEXT.match(file.head(1 << 16)) is not None


def detect(file: Blob) -> bool:
    if is_text(file) or _GRAPH_START.match(file.head(512)):
        return True
    fields = top_fields(file)
    return (1, LENGTH) in fields and all(number <= 5 for number, _ in fields)
