"""A model: named lazy tensors and, when the source has one, a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from streampack.core.tensors import Tensor

if TYPE_CHECKING:
    from onnx import ModelProto

    from streampack.formats.barracuda.barracuda_pb2 import Network
    from streampack.formats.mace.mace_pb2 import MultiNet
    from streampack.formats.tensorflow.graphdef_pb2 import Graph


@dataclass
class Model:
    tensors: dict[str, Tensor]
    # Each of `tensors` stands in the graph as a placeholder: see model/graph.py.
    graph: ModelProto | None = None
    # A TensorFlow graph that is not yet translated. Each Const node's tensor has the node's name.
    graphdef: Graph | None = None
    # A MACE graph. The offset of each of its tensors is an index into `tensors`: see model/mace.py.
    nets: MultiNet | None = None
    # Barracuda's layers. Each dataset has an index into `tensors`.
    network: Network | None = None
    # Of a graph's 4-D inputs and outputs.
    is_channels_last: bool = False
    # For values of the graph, the least and the largest number that a fake quantization leaves them.
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    # For values of a graph that was translated from TensorFlow, the node whose translation made them.
    # A value that has the name of that node is left out.
    origins: dict[str, str] = field(default_factory=dict)
    # What the user should know about how the options applied.
    notes: list[str] = field(default_factory=list)
    # The source's free text, for the targets that can keep it.
    metadata: dict[str, str] = field(default_factory=dict)
    # What the source holds besides tensors: each name, and what it is.
    skipped: dict[str, str] = field(default_factory=dict)
    # Tensors that cannot be read, each with its error. A build has to leave them out.
    refused: dict[str, str] = field(default_factory=dict)
    # For each zarr array that lacks chunks, how many. They read as its fill value.
    missing_chunks: dict[str, int] = field(default_factory=dict)

    @property
    def any_graph(self) -> ModelProto | Graph | MultiNet | Network | None:
        return self.graph or self.graphdef or self.nets or self.network
