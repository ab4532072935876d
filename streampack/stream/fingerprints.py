"""Fingerprints, keys and probes: the hashes that decide what is reused."""

from xxhash import xxh3_128, xxh3_128_digest

from streampack.model.tensors import Tensor

# Elements per chunk. Fingerprints are built from chunk digests, so this is part of the format.
CHUNK = 1 << 18
DIGEST_SIZE = 16

_SAMPLE = 64  # elements
_SAMPLED_WHOLE = 1024


def start_fingerprint(tensor: Tensor) -> xxh3_128:
    """A hasher that still needs the digest of each chunk, in order."""
    return xxh3_128(f"{tensor.dtype.name}[{','.join(map(str, tensor.shape))}]".encode())


def elements_in(chunk_digests: bytes | bytearray, tensor: Tensor) -> int:
    """How many of the tensor's first elements these digests cover."""
    return min(len(chunk_digests) // DIGEST_SIZE * CHUNK, tensor.count)


def key_of(tensor: Tensor, source_digest: bytes) -> bytes:
    """The key, given the source's fingerprint; the probe, given its sample's digest."""
    return xxh3_128_digest(tensor.recipe.encode() + source_digest)


def sample_ranges(count: int) -> list[tuple[int, int]]:
    """A few ranges of elements. Tensors that differ in them differ, whatever else they hold."""
    if count <= _SAMPLED_WHOLE:
        return [(0, count)]
    # Multiples of 8 start on a byte in every dtype.
    starts = (0, count // 16 * 8, (count - _SAMPLE) // 8 * 8)
    return [(start, start + _SAMPLE) for start in starts]
