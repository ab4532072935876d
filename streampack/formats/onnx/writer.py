"""Target `onnx`: a graph whose external data is our data file."""

from streampack.core.blobs import Blob
from streampack.core.errors import UsageError
from streampack.core.model import Graph, Model, Translation
from streampack.core.options import Options
from streampack.formats.writing import DataFileWriter
from streampack.graph.onnx_graph import OnnxGraph
from streampack.pack.generated import GeneratedFile
from streampack.pack.manifest_pb2 import Manifest


class OnnxGraphWriter(DataFileWriter):
    """The base of each writer whose manifest keeps an ONNX graph, if the source has a graph."""

    def translate(self, model: Model, file: Blob) -> Model:
        if model.graph and (model.graph.IS_PORTABLE or self.NEEDS_GRAPH):
            return model.graph.in_standard_ops(model, self.options, file, Translation())
        return model

    @property
    def embeds_weights(self) -> bool:
        """Whether the runtime gets the weights as buffers, and not as a file."""
        return False

    def lower(self, model: Model) -> bytes:
        if not isinstance(model.graph, OnnxGraph):
            return b""
        from streampack.graph import fitting

        return fitting.lower(model.graph.proto, model.tensors, from_memory=self.embeds_weights)

    def parse_graph(self, serialized: bytes) -> Graph:
        return OnnxGraph.parse(serialized)

    def upgraded(self, serialized: bytes, model: Model) -> bytes:
        """Update a graph from the first release, which widened a whole table before gathering rows."""
        from streampack.graph.restoring import restore_late

        restore_late((graph := OnnxGraph.parse(serialized)).proto, model.tensors)
        return graph.serialized()


class OnnxWriter(OnnxGraphWriter):
    NEEDS_GRAPH = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.weights_only:
            raise UsageError(
                "--weights-only drops the graph that --target onnx writes; use --target c or pack"
            )

    def file_names(self) -> list[str]:
        return [f"{self.tag}.onnx"]

    def lower(self, model: Model) -> bytes:
        if model.graph is None:
            raise UsageError(
                "--target onnx needs a graph, and this source has only weights; use --target c or pack"
            )
        return super().lower(model)

    def emit(self, manifest: Manifest) -> list[GeneratedFile]:
        from streampack.formats.onnx.binding import bind

        return [GeneratedFile(f"{self.tag}.onnx", bind(manifest, self.memo), is_index=True)]
