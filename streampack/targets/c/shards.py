"""Grouping tensors into shards by key."""

from streampack.pack.manifest_pb2 import Manifest

_TENSORS_PER_SHARD = 32


def group_extents(manifest: Manifest) -> list[list[int]]:
    """The live extents' indexes, by shard.

    This is linear hashing. A changed tensor leaves one shard and joins one, and when the model
    grows by a shard, only one of the others is split.
    """
    count = max(1, -(-len(manifest.tensors) // _TENSORS_PER_SHARD))
    span = 1 << (count - 1).bit_length()
    groups: list[list[int]] = [[] for _ in range(count)]
    for key, index in sorted(
        {(manifest.extents[tensor.extent].key, tensor.extent) for tensor in manifest.tensors}
    ):
        shard = int.from_bytes(key[:8], "big") % span
        groups[shard if shard < count else shard - span // 2].append(index)
    return [group for group in groups if group]
