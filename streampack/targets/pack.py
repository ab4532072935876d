"""Target `pack`: the data file and its manifest, and nothing else."""

from streampack.model.model import Model
from streampack.options import Options
from streampack.pack.commit import GeneratedFile
from streampack.pack.manifest_pb2 import Manifest

RENDERS_GRAPH = False
COPIES_WEIGHTS = False
OPTIONS = ("compute",)


def index_files(options: Options) -> list[str]:
    return []


def lower(model: Model, options: Options) -> bytes:
    if model.graph is None:
        return b""
    from streampack.targets import onnx_graph

    return onnx_graph.lower(model.graph, model.tensors)


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    return []
