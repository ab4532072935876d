"""Barracuda's layers as the graph of a Model.

A dataset is a weight of a layer. Its field `tensor` is an index into the model's tensors.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from streampack.core.model import Graph, Model, Outline, Port
from streampack.core.obfuscation import Obfuscator
from streampack.formats.barracuda.barracuda_pb2 import Network
from streampack.formats.barracuda.schema import FIXED_BATCH, TYPE_NAMES, TYPES


@dataclass
class BarracudaGraph(Graph):
    TITLE = "Barracuda"
    IS_PORTABLE = False
    TARGETS = "barracuda"

    network: Network

    def serialized(self) -> bytes:
        return self.network.SerializeToString(deterministic=True)

    def outline(self) -> Outline:
        ops = Counter(TYPE_NAMES.get(layer.type, f"type {layer.type}") for layer in self.network.layers)
        inputs = [
            Port(given.name, shape=[size if size > 0 else None for size in given.shape])
            for given in self.network.inputs
        ]
        return Outline(dict(ops.most_common()), inputs, list(map(Port, self.network.outputs)))

    def users(self, tensors: Sequence[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for layer in self.network.layers:
            for index in {dataset.tensor for dataset in layer.datasets}:
                found.setdefault(tensors[index], []).append(layer.name)
        return found

    def obfuscated(self, obfuscator: Obfuscator) -> bytes:
        network = self.network
        ours = [warning for warning in network.warnings if warning.value == FIXED_BATCH]
        del network.warnings[:], network.metadata[:]
        network.warnings.extend(ours)
        read = {name for layer in network.layers for name in layer.inputs}
        obfuscator.kept.update(network.outputs, (given.name for given in network.inputs))
        obfuscator.kept.update(name for memory in network.memories for name in (memory.input, memory.output))
        for layer in network.layers:
            # Programs look up unread constants by name, and Barracuda does so with an LSTM's states.
            if layer.type == TYPES["Load"] and layer.name not in read:
                obfuscator.kept.update([layer.name], (dataset.name for dataset in layer.datasets))
            elif layer.type == TYPES["LSTM"]:
                obfuscator.kept.update(layer.inputs[-2:])
        for layer in network.layers:
            layer.name, layer.inputs[:] = (
                obfuscator.name(layer.name),
                list(map(obfuscator.name, layer.inputs)),
            )
            for dataset in layer.datasets:
                dataset.name = obfuscator.name(dataset.name)
        return self.serialized()


def network_of(model: Model) -> Network:
    """The network of a model whose graph is known to be a BarracudaGraph."""
    assert isinstance(model.graph, BarracudaGraph)
    return model.graph.network
