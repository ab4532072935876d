"""Rendering the op shards."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from streampack.formats.c import text
from streampack.formats.c.cutting import cut
from streampack.formats.c.ops import Op
from streampack.formats.c.rendering import Renderer

# An op with larger attributes takes several rows, between which a shard can end.
_ROW_BYTES = 1000
_ROW_PUNCTUATION = 24
_LONGEST_COMMENT = 120
_COUNTER = re.compile(rb"(?:_\d+)+(?=/|$)")
_NUMBER = re.compile(rb"\d+")
# '*' could end the comment, '?' could start a trigraph, and a backslash could join two lines.
_UNFIT_FOR_COMMENT = re.compile(rb"[*?\\]|[^ -~]")


class Row(NamedTuple):
    comment: str
    literal: str
    size: int
    content: bytes


def op_shards(ops: list[Op], render: Renderer, *, shows_names: bool, as_one: bool) -> dict[str, bytes]:
    """Their texts in order, by name. A name is a hash of the text, and of how many equal ones came before."""
    rows = list(_rows(ops, shows_names))
    sizes = [len(row.comment) + len(row.literal) + _ROW_PUNCTUATION for row in rows]
    parts = [slice(None)] if as_one and rows else cut([row.content for row in rows], sizes)
    found, repeats = {}, Counter[str]()
    for part in parts:
        variables = {"ops": rows[part], "blocks": text.blocks(b"".join(row.content for row in rows[part]))}
        digest = xxh3_64_hexdigest(render("op.c", shard="op", **variables))
        repeat = repeats[digest]
        repeats[digest] += 1
        name = f"op_{xxh3_64_hexdigest(digest.encode(), seed=repeat) if repeat else digest}"
        found[name] = render("op.c", shard=name, **variables)
    return found


def _rows(ops: list[Op], shows_names: bool) -> Iterator[Row]:
    literal = cache(lambda content: text.string_lines(content).replace("\n", "\n     "))
    for op in ops:
        comment = _comment(op.type, op.name if shows_names else b"")
        for start in range(0, len(op.content), _ROW_BYTES):
            content = op.content[start : start + _ROW_BYTES]
            yield Row("continued" if start else comment, literal(content), len(content), content)


def _comment(op_type: bytes, name: bytes) -> str:
    """Any number in a name may move when an op is inserted, which would rewrite every later shard."""
    name = _NUMBER.sub(b"#", _COUNTER.sub(b"", name))
    is_telling = name.strip(b"#/_") not in (b"", op_type)
    comment = op_type + b" " + name if is_telling else op_type
    return _UNFIT_FOR_COMMENT.sub(b"_", comment[:_LONGEST_COMMENT]).decode()
