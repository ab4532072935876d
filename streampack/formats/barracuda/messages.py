"""Naming the layers of a lowered net, and listing its weights."""

from collections.abc import Mapping

import numpy as np

from streampack.core.blobs import Blob
from streampack.core.dtypes import F32
from streampack.core.errors import ConversionError
from streampack.core.model import Model
from streampack.core.names import Names
from streampack.core.tensors import Tensor
from streampack.formats.barracuda.barracuda_pb2 import Dataset, Network
from streampack.formats.barracuda.graph import BarracudaGraph
from streampack.formats.barracuda.net import ALIAS, WITH_DATASETS, Net
from streampack.formats.barracuda.schema import ITEM_SIZE, new_layer, shortened, slotted
from streampack.graph.building import weights
from streampack.graph.building.finishing import tensor_of
from streampack.graph.lowering.net import Edge, needed


def write(
    net: Net,
    inputs: Mapping[str, Edge],
    outputs: Mapping[str, Edge],
    constants: Mapping[str, Edge],
    file: Blob,
) -> Model:
    """Make a Model of a lowered net. `constants` are stored although no layer reads them."""
    writer = _Writer(net, file, [*inputs, *outputs, *constants])
    network = writer.network
    for name, edge in inputs.items():
        writer.named[edge] = name
        network.inputs.add(
            name=name, shape=shortened([-1 if net.is_free(size) else size for size in slotted(edge.shape)])
        )
    network.outputs.extend(outputs)
    copies = {}
    for name, edge in {**outputs, **constants}.items():
        if edge.weight:
            writer.load(edge, name)
        elif writer.named.setdefault(writer.origin(edge), name) != name:
            copies[name] = edge

    for op in needed(net.ops, {*outputs.values(), *net.recurrent()}):
        if op.type != ALIAS:
            # The first operand is never a dataset.
            stored = [edge for edge in op.inputs[1:] if edge.weight and op.type in WITH_DATASETS]
            names = list(map(writer.name, op.inputs[: len(op.inputs) - len(stored)]))
            datasets = [writer.dataset(edge, writer.names.fresh(edge.name)) for edge in stored]
            network.layers.append(
                new_layer(writer.name(op.output), op.type, inputs=names, datasets=datasets, **op.arguments)
            )
    network.layers.extend(
        [new_layer(name, "Activation", inputs=[writer.name(edge)]) for name, edge in copies.items()]
    )
    for memory, last in net.memories:
        network.memories.add(
            shape=slotted((1, memory.shape[1])), input=writer.name(memory), output=writer.name(last)
        )
    if not network.layers:
        raise ConversionError("the graph computes nothing, and Barracuda needs a layer")
    return Model(writer.tensors, BarracudaGraph(network))


class _Writer:
    def __init__(self, net: Net, file: Blob, taken: list[str]) -> None:
        self._net, self._file, self.names = net, file, Names(taken)
        self.network = Network()
        self.tensors: dict[str, Tensor] = {}
        self.named: dict[Edge, str] = {}
        self._origins: dict[Edge, Edge] = {}

    def origin(self, edge: Edge) -> Edge:
        """Follow a chain of aliases back to the edge that has the data."""
        aliases = []
        while edge not in self._origins and edge.maker and edge.maker.type == ALIAS:
            aliases.append(edge)
            edge = edge.maker.inputs[0]
        edge = self._origins.get(edge, edge)
        self._origins.update(dict.fromkeys(aliases, edge))
        return edge

    def name(self, edge: Edge) -> str:
        if (edge := self.origin(edge)) not in self.named:
            self.named[edge] = self.names.fresh(edge.name or "layer")
            if edge.weight:
                self.load(edge, self.named[edge])
        return self.named[edge]

    def load(self, edge: Edge, name: str) -> None:
        self.named.setdefault(edge, name)
        self.network.layers.append(
            new_layer(name, "Load", axis=len(edge.shape), datasets=[self.dataset(edge, name)])
        )

    def dataset(self, edge: Edge, name: str) -> Dataset:
        wire = edge.weight
        assert wire
        if not wire.dtype.is_float and wire.array is not None:
            wire = self._net.build.constant(wire.array, F32)
        tensor = tensor_of(wire, self._file)
        stored = tensor if tensor.dtype.is_castable else weights.scaled(tensor, 0, np.ones(1))
        assert stored
        self.tensors[name] = stored
        return Dataset(
            name=name, shape=slotted(edge.shape), item_size=ITEM_SIZE, tensor=len(self.tensors) - 1
        )
