"""MACE's nets as the graph of a Model. Each net tensor's `offset` is an index into the model's tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from streampack.core.model import Graph, Outline, Port
from streampack.core.obfuscation import Obfuscator
from streampack.formats.mace.mace_pb2 import MultiNet
from streampack.formats.mace.schema import DTYPE_NAMES


@dataclass
class MaceGraph(Graph):
    TITLE = "MACE"
    IS_PORTABLE = False
    TARGETS = "mace or mace-cpp"

    nets: MultiNet

    def serialized(self) -> bytes:
        return self.nets.SerializeToString(deterministic=True)

    def outline(self) -> Outline:
        inputs, outputs = (
            [
                Port(end.name, DTYPE_NAMES.get(end.data_type), list(end.dims) or None)
                for net in self.nets.net_def
                for end in getattr(net, side)
            ]
            for side in ("input_info", "output_info")
        )
        ops = Counter(op.type for net in self.nets.net_def for op in net.op)
        return Outline(dict(ops.most_common()), inputs, outputs)

    def users(self, tensors: Sequence[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for net in self.nets.net_def:
            stored = {entry.name: tensors[entry.offset] for entry in net.tensors if entry.offset >= 0}
            for op in net.op:
                for name in stored.keys() & op.input:
                    found.setdefault(stored[name], []).append(op.name)
        return found

    def obfuscated(self, obfuscator: Obfuscator) -> bytes:
        nets = self.nets
        nets.DiscardUnknownFields()
        obfuscator.kept.update(
            end.name for net in nets.net_def for end in (*net.input_info, *net.output_info)
        )
        for net in nets.net_def:
            for tensor in net.tensors:
                tensor.name = obfuscator.name(tensor.name)
            for op in net.op:
                op.name = obfuscator.hash(op.name) if op.name not in obfuscator.kept else op.name
                op.input[:], op.output[:] = (
                    list(map(obfuscator.name, op.input)),
                    list(map(obfuscator.name, op.output)),
                )
        return self.serialized()
