"""Fingerprints, keys and probes: the hashes that decide what is reused."""

from functools import lru_cache

from xxhash import xxh3_128, xxh3_128_digest

from streampack.core.tensors import Tensor

# Elements per chunk. Fingerprints are built from chunk digests, so this is part of the format.
CHUNK = 1 << 18
DIGEST_SIZE = 16

# A probe takes a tensor's first elements: no others are cheap to reach in a compressed one.
SAMPLE = 256


def start_fingerprint(tensor: Tensor) -> xxh3_128:
    """A hasher that still needs the digest of each chunk, in order."""
    return xxh3_128(_heading(tensor.dtype.name, tensor.shape))


def fingerprint_of(tensor: Tensor, chunk_digests: bytes | bytearray) -> bytes:
    return xxh3_128_digest(_heading(tensor.dtype.name, tensor.shape) + chunk_digests)


@lru_cache(maxsize=1024)
def _heading(dtype: str, shape: tuple[int, ...]) -> bytes:
    return f"{dtype}[{','.join(map(str, shape))}]".encode()


def elements_in(chunk_digests: bytes | bytearray, tensor: Tensor) -> int:
    """How many of the tensor's first elements these digests cover."""
    return min(len(chunk_digests) // DIGEST_SIZE * CHUNK, tensor.count)


def key_of(tensor: Tensor, source_digest: bytes) -> bytes:
    """The key, given the source's fingerprint; the probe, given its sample's digest."""
    view = tensor.source
    derivation = f"{view.dtype.name} {view.layout} " if view.layout and view.origin is not view else ""
    return xxh3_128_digest((derivation + tensor.recipe).encode() + source_digest)
