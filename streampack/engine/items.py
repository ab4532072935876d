"""The tensors of a build, with what is known of their sources from this build or an earlier one."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from streampack.core.blobs import InputFile
from streampack.core.tensors import SCALE_SUFFIX, Scales, Tensor
from streampack.engine.fingerprints import DIGEST_SIZE, key_of
from streampack.pack.stamps import Memo
from streampack.storage.records import as_json

TOPIC = "tensors"


@dataclass(slots=True)
class Known:
    """The digests of a place in a source file. Empty until it is read."""

    sample: bytes = b""
    fingerprint: bytes = b""
    is_remembered: bool = False


@dataclass(slots=True)
class Item:
    """A tensor on its way into the pack."""

    name: str
    tensor: Tensor
    known: Known
    extent: int = -1
    converted: bool = False
    _probe: bytes = b""
    _key: bytes | None = None

    @property
    def label(self) -> str:
        """The name that the user knows."""
        return self.name.removesuffix(SCALE_SUFFIX) if isinstance(self.tensor, Scales) else self.name

    @property
    def is_derived(self) -> bool:
        """Then converting it does not show its fingerprint."""
        return self.tensor.source.origin is not self.tensor.source

    @property
    def probe(self) -> bytes:
        if not self._probe:
            self._probe = key_of(self.tensor, self.known.sample)
        return self._probe

    @property
    def fingerprint(self) -> bytes:
        return self.known.fingerprint

    @property
    def key(self) -> bytes | None:
        if self._key is None and self.known.fingerprint:
            self._key = key_of(self.tensor, self.known.fingerprint)
        return self._key


def recall(tensors: Mapping[str, Tensor], memo_of: Callable[[InputFile], Memo]) -> list[Item]:
    """Names that share their bytes in the source share a `Known`."""
    items, file = [], None
    by_file: dict[InputFile, dict[str, Known]] = {}
    for name, tensor in tensors.items():
        view = tensor.source.origin
        if view.file is not file:
            file = view.file
            if file not in by_file:
                by_file[file] = _decoded(memo_of(file).get(TOPIC, "{}"))
            places = by_file[file]
        known = places.get(place := view.place) or places.setdefault(place, Known())
        items.append(Item(name, tensor, known))
    return items


def _decoded(text: str) -> dict[str, Known]:
    stored = json.loads(text)
    return {
        place: Known(digests[:DIGEST_SIZE], digests[DIGEST_SIZE:], True)
        for place, digests in zip(stored, map(bytes.fromhex, stored.values()), strict=True)
    }


def remember(items: Iterable[Item], memo_of: Callable[[InputFile], Memo]) -> None:
    """Add what was learnt to the memos, once every fingerprint is known."""
    by_file: dict[InputFile, list[Item]] = {}
    for item in items:
        if not item.known.is_remembered:
            by_file.setdefault(item.tensor.source.origin.file, []).append(item)
    for file, learnt in by_file.items():
        places = json.loads(memo_of(file).get(TOPIC, "{}"))
        for item in learnt:
            places[item.tensor.source.origin.place] = (item.known.sample + item.fingerprint).hex()
        memo_of(file)[TOPIC] = as_json(places)
