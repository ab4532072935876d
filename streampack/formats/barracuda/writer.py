"""Target `barracuda`: a .nn file of version 20."""

import struct
from collections.abc import Hashable, Iterable, Sequence

from xxhash import xxh3_128_digest

from streampack.core.errors import ConversionError, UsageError, size_text
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats import exports
from streampack.formats.barracuda import schema
from streampack.formats.barracuda.barracuda_pb2 import Dataset, Layer, Network, Pair
from streampack.formats.barracuda.sharing import Layout, Place, laid_out, with_loads
from streampack.pack.commit import GeneratedFile
from streampack.pack.manifest_pb2 import Manifest

RENDERS_GRAPH = True
COPIES_WEIGHTS = True
OPTIONS = ()

MAX_BYTES = (2 << 30) - 1


def index_files(options: Options) -> list[str]:
    if options.weights_only:
        raise UsageError("--weights-only drops the graph that a .nn file needs; use --target safetensors")
    if options.rule or options.dtype not in ("keep", "f32", "f16"):
        raise UsageError("all weights of a .nn file have one type, f32 or f16, so it takes no --rule")
    return [f"{options.tag}.nn"]


def lower(model: Model, options: Options) -> bytes:
    assert model.network
    tensors = list(model.tensors.values())
    # Tensors that are not alike here can still turn out equal, so the file may be smaller.
    layout = _layout(model.network, tensors, len(tensors))
    size = sum(tensors[index].nbytes for index in layout.tensors)
    if size > MAX_BYTES:
        raise ConversionError(
            f"the weights would take {size_text(size)}, and Barracuda loads less than 2 GiB; "
            "narrow them with --dtype f16, or cut the graph with --output-node"
        )
    return model.network.SerializeToString(deterministic=True)


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    network = Network.FromString(manifest.graph)
    extents = [manifest.extents[tensor.extent] for tensor in manifest.tensors]
    keys = None if _is_repacked(network, manifest) else [extent.key for extent in extents]
    layout = _layout(network, keys, len(extents))
    head = _head(network, layout)
    tail = b"".join([*map(_text, network.origin), _pairs(network.warnings), _pairs(network.metadata)])
    # The loader always skips something, even at an aligned place.
    padding = schema.ALIGN - len(head) % schema.ALIGN
    parts: list[exports.Part] = [head, padding, *(extents[index] for index in layout.tensors), tail]
    return [GeneratedFile(f"{tag}.nn", exports.copy_of(parts), is_index=True)]


def _is_repacked(network: Network, manifest: Manifest) -> bool:
    """Whether the source was a .nn file with these layers, in either type."""
    source = Network()
    source.CopyFrom(network)
    source.is_half = not network.is_half
    digests = (
        xxh3_128_digest(graph) for graph in (manifest.graph, source.SerializeToString(deterministic=True))
    )
    return manifest.source_graph_checksum in digests


def _layout(network: Network, contents: Sequence[Hashable] | None, count: int) -> Layout:
    """Without `contents` the layers are those of a .nn source, which goes on sharing only what it did."""
    if contents is None:
        return laid_out(network.layers, range(count))
    return laid_out(with_loads(network, contents), contents)


def _integers(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<i{len(numbers)}i", len(numbers), *numbers)


def _text(text: str) -> bytes:
    return struct.pack("<i", len(text.encode("utf-16-le")) // 2) + text.encode()


def _list(items: Iterable[bytes]) -> bytes:
    found = list(items)
    return struct.pack("<i", len(found)) + b"".join(found)


def _pairs(pairs: Iterable[Pair]) -> bytes:
    return _list(_text(pair.key) + _text(pair.value) for pair in pairs)


def _dataset(dataset: Dataset, place: Place) -> bytes:
    numbers = struct.pack("<qii", place.offset, dataset.item_size, place.length)
    return _text(dataset.name) + _integers(dataset.shape) + numbers


def _head(network: Network, layout: Layout) -> bytes:
    layers = (
        _layer(layer) + _list(map(_dataset, layer.datasets, places))
        for layer, places in zip(layout.layers, layout.places, strict=True)
    )
    return b"".join(
        [
            struct.pack("<q", schema.VERSION),
            _list(_text(given.name) + _integers(given.shape) for given in network.inputs),
            _list(map(_text, network.outputs)),
            _list(
                _integers(memory.shape) + _text(memory.input) + _text(memory.output)
                for memory in network.memories
            ),
            _list(layers),
            struct.pack("<i", network.is_half),
        ]
    )


def _layer(layer: Layer) -> bytes:
    unused = _integers(())
    return b"".join(
        [
            _text(layer.name) + struct.pack("<ii", layer.type, layer.activation) + 2 * unused,
            *map(_integers, (layer.pad, layer.stride, layer.pool)),
            struct.pack("<iff", layer.axis, layer.alpha, layer.beta) + unused,
            _list(map(_text, layer.inputs)),
        ]
    )
