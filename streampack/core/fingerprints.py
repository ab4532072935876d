"""The hashes that decide what is reused.

A fingerprint stands for a tensor's values. A key stands for a recipe and the fingerprints of its leaves, so
equal keys mean equal bytes. A probe is a key made from the leaves' first few elements: it is cheap, and a
tensor whose probe is unknown is certainly new.
"""

from functools import lru_cache

from xxhash import xxh3_128, xxh3_128_digest

from streampack.core.dtypes import DType
from streampack.core.recipes import Reduction
from streampack.core.tensors import Tensor, View

# Elements per chunk. Fingerprints are built from chunk digests, so this is part of the format.
CHUNK = 1 << 18
DIGEST_SIZE = 16

# A probe takes a tensor's first elements: no others are cheap to reach in a compressed one.
SAMPLE = 256


def start_fingerprint(tensor: Tensor) -> xxh3_128:
    """A hasher that still needs the digest of each chunk, in order."""
    return xxh3_128(heading(tensor.dtype.name, tensor.shape))


def fingerprint_of(tensor: Tensor, chunk_digests: bytes | bytearray) -> bytes:
    return xxh3_128_digest(heading(tensor.dtype.name, tensor.shape) + chunk_digests)


def fingerprint_of_bytes(dtype: DType, shape: tuple[int, ...], content: memoryview) -> bytes:
    size = dtype.nbytes(CHUNK)
    digests = (xxh3_128_digest(content[start : start + size]) for start in range(0, len(content), size))
    return xxh3_128_digest(b"".join([heading(dtype.name, shape), *digests]))


@lru_cache(maxsize=1024)
def heading(dtype: str, shape: tuple[int, ...]) -> bytes:
    """What a fingerprint hashes before the digests of the chunks."""
    return f"{dtype}[{','.join(map(str, shape))}]".encode()


def elements_in(chunk_digests: bytes | bytearray, tensor: Tensor) -> int:
    """How many of the tensor's first elements these digests cover."""
    return min(len(chunk_digests) // DIGEST_SIZE * CHUNK, tensor.count)


def key_of(tensor: Tensor, leaf_digests: bytes) -> bytes:
    """The key, given the leaves' fingerprints; the probe, given the digests of their samples."""
    return xxh3_128_digest(tensor.formula.encode() + leaf_digests)


def hashed_leaf(tensor: Tensor) -> View | None:
    """The tensor's first leaf, if that is streamed, so that computing the tensor also hashes it."""
    if type(source := tensor.source) is View and not isinstance(tensor, Reduction):
        return source  # This is by far the most common case.
    first = tensor.leaves[0]
    return first if first is tensor.streamed else None
