"""Target `onnx`: a graph whose external data is our data file."""

from streampack.core.errors import UsageError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.graph import fitting
from streampack.pack.commit import GeneratedFile
from streampack.pack.manifest_pb2 import Manifest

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
    return fitting.lower(model.graph, model.tensors)


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    return [GeneratedFile(f"{tag}.onnx", fitting.bind(manifest, {}), is_index=True)]
