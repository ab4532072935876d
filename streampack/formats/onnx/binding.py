"""Pointing a stored graph's placeholders at the bytes of their tensors.

It edits the serialized graph, whose places for that are kept between builds. So a rebuild parses no op.
"""

from collections.abc import Mapping
from functools import cache, partial
from itertools import chain

from xxhash import xxh3_128_hexdigest

from streampack.formats.onnx.schema import CHILDREN, DATA_LOCATION, EXTERNAL_DATA
from streampack.pack.manifest_pb2 import Manifest
from streampack.storage.records import Memo, keyed
from streampack.storage.wire import LENGTH, VARINT, Scanner, length_field, varint

_KEY, _VALUE = 1, 2  # the fields of an entry of external data
_LOCATION, _OFFSET, _LENGTH = (length_field(_KEY, key) for key in (b"location", b"offset", b"length"))
_IS_EXTERNAL = b"\x01"


# The start and the stop of some bytes, and what replaces them.
Edit = tuple[int, int, bytes]


# The start and the stop of some bytes that binding replaces, and the index of the message that holds them.
# They are either the length of a message, with that number, or the entries of a placeholder, with its name.
_Site = tuple[int, int, int, int | str]


def bind(manifest: Manifest, memo: Memo) -> bytes:
    """Returns the serialized model."""
    return edited(graph := manifest.graph, edits_for(graph, manifest, {}, memo))


def edited(graph: bytes, edits: list[Edit]) -> bytes:
    starts, stops, contents = zip(*edits, (len(graph), 0, b""), strict=True)
    kept = [graph[stop:start] for stop, start in zip((0, *stops), starts, strict=False)]
    return b"".join(chain.from_iterable(zip(kept, contents, strict=True)))


def edits_for(
    graph: bytes, manifest: Manifest, places: Mapping[int, tuple[str, int]], memo: Memo
) -> list[Edit]:
    """In order. `places` has a location and an offset for each extent that is not read from the data file."""
    sites = keyed(memo, "placeholders", xxh3_128_hexdigest(graph), lambda: sites_of(graph))
    numbers = {tensor.name: tensor.extent for tensor in manifest.tensors}
    extents, data_file = manifest.extents, manifest.data_file
    located, measured = cache(partial(_entry, _LOCATION)), cache(partial(_entry, _LENGTH))
    growth, edits = [0] * (len(sites) + 1), []
    # A message comes before its parts, so going backwards finds their growth first.
    for index in reversed(range(len(sites))):
        start, stop, parent, what = sites[index]
        if isinstance(what, str):
            extent = extents[number := numbers[what]]
            location, offset = places.get(number) or (data_file, extent.offset)
            content = located(location) + _entry(_OFFSET, offset) + measured(extent.length)
        else:
            content = varint(what + growth[index])
        growth[parent] += growth[index] + len(content) - (stop - start)
        edits.append((start, stop, content))
    return edits[::-1]


def _entry(key: bytes, value: str | int) -> bytes:
    text = str(value).encode()
    return _entry_head(key, len(text)) + text


@cache
def _entry_head(key: bytes, size: int) -> bytes:
    entry = length_field(EXTERNAL_DATA, key + length_field(_VALUE, bytes(size)))
    return entry[: len(entry) - size]


def sites_of(graph: bytes) -> list[_Site]:
    scanner, sites = Scanner.of_bytes(graph), list[_Site]()

    def visit(kind: str, start: int, end: int, parent: int) -> None:
        if kind == "tensor":
            visit_tensor(start, end, parent)
            return
        for number, head, first, last in scanner.delimited(start, end, CHILDREN[kind]):
            if graph.find(_LOCATION, first, last) >= 0:
                sites.append((head + len(varint(number << 3 | LENGTH)), first, parent, last - first))
                visit(CHILDREN[kind][number], first, last, len(sites) - 1)

    def visit_tensor(start: int, end: int, parent: int) -> None:
        fields = list(scanner.fields(start, end))
        if any(
            (number, kind) == (DATA_LOCATION, VARINT) and graph[first:last] == _IS_EXTERNAL
            for number, kind, _, first, last in fields
        ):
            entries = [field for field in fields if (field.number, field.kind) == (EXTERNAL_DATA, LENGTH)]
            ((_, _, first, last),) = scanner.delimited(entries[0].start, entries[0].end, (_VALUE,))
            sites.append((entries[0].head, entries[-1].end, parent, graph[first:last].decode()))

    visit("model", 0, len(graph), -1)
    return sites
