"""Storing a weight once, however many layers read it.

Barracuda's loader reads as many numbers as the lengths of all datasets add up to. So two datasets that only
have the same offset would make it read past the end of the weights.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import NamedTuple

from streampack.core.names import Names
from streampack.formats.barracuda.barracuda_pb2 import Dataset, Layer, Network
from streampack.formats.barracuda.schema import TYPES, new_layer

# For fewer numbers, the layers that share them would take more room than their copies.
_LEAST_SHARED = 64
# How many of a layer's first datasets are kernels. Its biases follow them.
_KERNELS = {TYPES[kind]: 1 for kind in ("Conv2D", "Conv2DTrans", "DepthwiseConv2D")} | {TYPES["LSTM"]: 8}


class Place(NamedTuple):
    """Where a dataset lies among the file's weights, counted in elements."""

    offset: int
    length: int


class Layout(NamedTuple):
    layers: Sequence[Layer]
    places: list[list[Place]]  # for each layer, those of its datasets
    tensors: list[int]  # in the order of the file


def with_loads(network: Network, contents: Sequence[Hashable]) -> list[Layer]:
    """The layers, rewritten so that a matrix which several Dense or Load layers hold has one Load layer.

    `contents` has a key for each tensor, and equal keys mean equal bytes.
    """
    read = {name for layer in network.layers for name in layer.inputs}

    def key_of(layer: Layer) -> Hashable | None:
        """The key of the layer's matrix, or None if it is not to be shared.

        A Load layer that nothing reads is left alone, because programs look it up by name.
        """
        is_load = layer.type == TYPES["Load"] and len(layer.datasets) == 1 and layer.name in read
        is_dense = layer.type == TYPES["Dense"] and len(layer.datasets) == 2
        return (
            contents[layer.datasets[0].tensor]
            if (is_load or is_dense) and _is_large(layer.datasets[0])
            else None
        )

    holders = Counter(map(key_of, network.layers))
    names = Names(
        [
            *(layer.name for layer in network.layers),
            *(given.name for given in network.inputs),
            *(memory.input for memory in network.memories),
        ]
    )
    loads = _Loads(contents, names)
    for layer in network.layers:
        if (key := key_of(layer)) is None or holders[key] == 1:
            loads.layers.append(layer)
        elif layer.type == TYPES["Dense"]:
            loads.add_product(layer)
        else:
            loads.add_load(layer)
    return loads.layers


def _is_large(dataset: Dataset) -> bool:
    return prod(dataset.shape) >= _LEAST_SHARED


class _Loads:
    def __init__(self, contents: Sequence[Hashable], names: Names) -> None:
        self._contents, self._names = contents, names
        self._first: dict[Hashable, Layer] = {}
        self.layers: list[Layer] = []

    def add_load(self, layer: Layer) -> None:
        (dataset,) = layer.datasets
        first = self._first.setdefault(self._contents[dataset.tensor], layer)
        if first is layer:
            self.layers.append(layer)
        elif first.datasets[0].shape == dataset.shape:
            self.layers.append(new_layer(layer.name, "Activation", inputs=[first.name]))
        else:
            self.layers.append(new_layer(layer.name, "Reshape", inputs=[first.name], pool=dataset.shape))

    def _loaded(self, dataset: Dataset) -> str:
        first = self._first.get(self._contents[dataset.tensor])
        if first is not None and first.datasets[0].shape == dataset.shape:
            return first.name
        name = self._names.fresh(dataset.name)
        self.add_load(new_layer(name, "Load", axis=2, datasets=[dataset]))
        return name

    def add_product(self, dense: Layer) -> None:
        """A Dense layer needs its matrix as a dataset, but a MatMul can read it from another layer."""
        matrix, bias = map(self._loaded, dense.datasets)
        rows, product = (self._names.fresh(f"{dense.name}/{part}") for part in ("rows", "product"))
        total = self._names.fresh(f"{dense.name}/sum") if dense.activation else dense.name
        self.layers += [
            new_layer(rows, "Flatten", inputs=dense.inputs),
            new_layer(product, "MatMul", inputs=[rows, matrix], pool=[2, 2]),
            new_layer(total, "Add", inputs=[product, bias]),
        ]
        if dense.activation:
            self.layers.append(
                new_layer(dense.name, "Activation", inputs=[total], activation=dense.activation)
            )


def laid_out(layers: Sequence[Layer], contents: Sequence[Hashable]) -> Layout:
    """Give each dataset its place among the file's weights.

    A kernel that an earlier layer holds gets the same offset and a length of 0. That works because
    Barracuda's workers use the shape, not the length.

    For each layer, a GPU worker uploads everything from its first offset to the end of its last dataset. So
    each layer keeps its own bias, which is placed close behind the shared kernel.
    """
    layout, end = Layout(layers, [[] for _ in layers], []), 0
    for group in _groups(layers, contents):
        offsets: dict[Hashable, int] = {}
        for index in group:
            kernels, places = _kernels(layers[index], contents), layout.places[index]
            for position, dataset in enumerate(layers[index].datasets):
                if position in kernels and kernels[position] in offsets:
                    places.append(Place(offsets[kernels[position]], 0))
                else:
                    places.append(Place(end, prod(dataset.shape)))
                    layout.tensors.append(dataset.tensor)
                    end += prod(dataset.shape)
            offsets |= {key: places[position].offset for position, key in kernels.items()}
    return layout


def _kernels(layer: Layer, contents: Sequence[Hashable]) -> dict[int, Hashable]:
    """The content keys of the layer's kernels that may be shared, by position among its datasets."""
    datasets = layer.datasets[:-1][: _KERNELS.get(layer.type, 0)]
    return {
        position: contents[dataset.tensor] for position, dataset in enumerate(datasets) if _is_large(dataset)
    }


def _groups(layers: Sequence[Layer], contents: Sequence[Hashable]) -> Iterable[list[int]]:
    """Group the layers' indexes: a layer that repeats a kernel joins the first layer that has it."""
    groups: dict[int, list[int]] = {}
    leaders: dict[Hashable, int] = {}
    for index, layer in enumerate(layers):
        keys = _kernels(layer, contents).values()
        leader = next((leaders[key] for key in keys if key in leaders), index)
        groups.setdefault(leader, []).append(index)
        for key in keys:
            leaders.setdefault(key, leader)
    return groups.values()
