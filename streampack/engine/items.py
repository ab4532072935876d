"""The tensors of a build, with what is known of their sources from this build or an earlier one."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from xxhash import xxh3_128_digest

from streampack.core.blobs import Blob
from streampack.core.fingerprints import DIGEST_SIZE, hashed_leaf, key_of
from streampack.core.recipes import Reduction
from streampack.core.tensors import SCALE_SUFFIX, Tensor
from streampack.storage.records import Memo, as_json

# The part of a source file's memo that has the digests of its tensors.
DIGESTS_TOPIC = "tensors"
_SAMPLE_OF = attrgetter("sample")


@dataclass(slots=True, eq=False)
class Known:
    """The digests of a place in a source file. Empty until it is read."""

    sample: bytes = b""  # the fingerprint of its first few elements
    fingerprint: bytes = b""
    is_remembered: bool = False


@dataclass(slots=True)
class Item:
    """A tensor of this build, with its digests and, once it is stored, the number of its extent."""

    name: str
    tensor: Tensor
    known: tuple[Known, ...]  # one for each leaf
    extent: int = -1
    converted: bool = False
    stored_probe: bytes | None = None  # of a tensor that has no source
    _key: bytes | None = None

    @property
    def is_auxiliary(self) -> bool:
        """Whether the build added it to the model, as it does the scales of a quantized tensor."""
        return isinstance(self.tensor, Reduction)

    @property
    def label(self) -> str:
        """The name that the user knows."""
        return self.name.removesuffix(SCALE_SUFFIX) if self.is_auxiliary else self.name

    @property
    def must_be_hashed_first(self) -> bool:
        """Whether computing it would not give the fingerprint of its first leaf."""
        return hashed_leaf(self.tensor.source if self.is_auxiliary else self.tensor) is None

    @property
    def probe(self) -> bytes:
        if self.stored_probe is not None:
            return self.stored_probe
        return key_of(self.tensor, b"".join(map(_SAMPLE_OF, self.known)))

    @property
    def fingerprint(self) -> bytes:
        """That of its only leaf, or else a hash of those of all."""
        if len(self.known) == 1:
            return self.known[0].fingerprint
        return xxh3_128_digest(b"".join([known.fingerprint for known in self.known]))

    @property
    def key(self) -> bytes | None:
        """None until each leaf has been hashed."""
        if self._key is None:
            fingerprints = b""
            for known in self.known:
                if not known.fingerprint:
                    return None
                fingerprints += known.fingerprint
            self._key = key_of(self.tensor, fingerprints)
        return self._key


def recall(tensors: Mapping[str, Tensor], memo_of: Callable[[Blob], Memo]) -> list[Item]:
    """Leaves that share their bytes in the source share a `Known`."""
    items, file = [], None
    by_file: dict[Blob, dict[str, Known]] = {}
    for name, tensor in tensors.items():
        known = []
        for leaf in tensor.leaves:
            if leaf.file is not file:
                file = leaf.file
                if file not in by_file:
                    by_file[file] = _decoded(memo_of(file).get(DIGESTS_TOPIC, "{}"))
                places = by_file[file]
            known.append(places.get(place := leaf.place) or places.setdefault(place, Known()))
        items.append(Item(name, tensor, tuple(known)))
    return items


def _decoded(text: str) -> dict[str, Known]:
    stored = json.loads(text)
    return {
        place: Known(digests[:DIGEST_SIZE], digests[DIGEST_SIZE:], True)
        for place, digests in zip(stored, map(bytes.fromhex, stored.values()), strict=True)
    }


def remember(items: Iterable[Item], memo_of: Callable[[Blob], Memo]) -> None:
    """Add what was learnt to the memos, once every fingerprint is known."""
    by_file: dict[Blob, dict[str, str]] = {}
    for item in items:
        for index, known in enumerate(item.known):
            if not known.is_remembered:
                leaf = item.tensor.leaves[index]
                if (places := by_file.get(leaf.file)) is None:
                    places = by_file[leaf.file] = json.loads(memo_of(leaf.file).get(DIGESTS_TOPIC, "{}"))
                places[leaf.place] = (known.sample + known.fingerprint).hex()
    for file, places in by_file.items():
        memo_of(file)[DIGESTS_TOPIC] = as_json(places)
