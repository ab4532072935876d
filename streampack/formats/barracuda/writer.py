"""Target `barracuda`: a .nn file of version 20."""

import struct
from collections.abc import Hashable, Iterable, Sequence

from xxhash import xxh3_128_digest

from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, UsageError, size_text
from streampack.core.model import Graph, Model
from streampack.core.options import Options
from streampack.formats.barracuda import schema
from streampack.formats.barracuda.adapting import adapt
from streampack.formats.barracuda.barracuda_pb2 import Dataset, Layer, Network, Pair
from streampack.formats.barracuda.graph import BarracudaGraph, network_of
from streampack.formats.barracuda.sharing import Layout, Place, laid_out, with_loads
from streampack.formats.writing import ContainerWriter
from streampack.pack.containers import Container, Contents

MAX_BYTES = (2 << 30) - 1


class BarracudaWriter(ContainerWriter):
    NEEDS_GRAPH = True
    IS_LOWERING = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.weights_only:
            raise UsageError("--weights-only drops the graph that a .nn file needs; use --target safetensors")
        if options.rule or options.dtype not in ("keep", "f32", "f16"):
            raise UsageError("all weights of a .nn file have one type, f32 or f16, so it takes no --rule")

    def file_names(self) -> list[str]:
        return [f"{self.tag}.nn"]

    def translate(self, model: Model, file: Blob) -> Model:
        return adapt(model, self.options, file)

    def lower(self, model: Model) -> bytes:
        network, tensors = network_of(model), list(model.tensors.values())
        # This size is an upper bound: tensors with different recipes can still turn out to have equal bytes.
        size = sum(tensors[index].nbytes for index in _layout(network, tensors, len(tensors)).tensors)
        if size > MAX_BYTES:
            raise ConversionError(
                f"the weights would take {size_text(size)}, and Barracuda loads less than 2 GiB; "
                "narrow them with --dtype f16, or cut the graph with --output-node"
            )
        return network.SerializeToString(deterministic=True)

    def parse_graph(self, serialized: bytes) -> Graph:
        return BarracudaGraph(Network.FromString(serialized))

    def plan(self, contents: Contents) -> list[Container]:
        network, names = Network.FromString(contents.graph), list(contents.tensors)
        layout = _layout(
            network, None if _is_repacked(network, contents) else contents.identities(), len(names)
        )
        head = _head(network, layout)
        tail = b"".join([*map(_text, network.origin), _pairs(network.warnings), _pairs(network.metadata)])
        # Barracuda's loader always skips some padding, even if the position is aligned already.
        padding = schema.ALIGN - len(head) % schema.ALIGN
        return [
            Container(f"{self.tag}.nn", [head, padding, *(names[index] for index in layout.tensors), tail])
        ]


def _is_repacked(network: Network, contents: Contents) -> bool:
    """Whether the source was a .nn file with these same layers, in f32 or f16."""
    source = Network()
    source.CopyFrom(network)
    source.is_half = not network.is_half
    digests = (
        xxh3_128_digest(graph) for graph in (contents.graph, source.SerializeToString(deterministic=True))
    )
    return contents.source_graph_checksum in digests


def _layout(network: Network, contents: Sequence[Hashable] | None, count: int) -> Layout:
    """Lay out the weights. `contents` is None for a .nn source, which shares only what it shared before."""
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
