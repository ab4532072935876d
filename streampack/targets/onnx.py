"""Target `onnx`: a graph whose external data is our data file."""

from streampack.errors import UsageError
from streampack.model.model import Model
from streampack.options import Options
from streampack.pack.commit import GeneratedFile
from streampack.pack.manifest_pb2 import Manifest
from streampack.targets import onnx_graph

RENDERS_GRAPH = True
COPIES_WEIGHTS = False
OPTIONS = ("compute",)


def index_files(options: Options) -> list[str]:
    if options.weights_only:
        raise UsageError("--weights-only drops the graph that --target onnx writes; use --target c or pack")
    return [f"{options.tag}.onnx"]


def lower(model: Model, options: Options) -> bytes:
    if model.graph is None:
        raise UsageError(
            "--target onnx needs a graph, and this source has only weights; use --target c or pack"
        )
    return onnx_graph.lower(model.graph, model.tensors)


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    return [GeneratedFile(f"{tag}.onnx", onnx_graph.bind(manifest, {}), is_index=True)]
