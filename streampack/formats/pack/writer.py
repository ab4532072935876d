"""Target `pack`: the data file and its manifest, and nothing else."""

from streampack.core.model import Model
from streampack.core.options import Options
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
    from streampack.graph import fitting

    return fitting.lower(model.graph, model.tensors)


def emit(manifest: Manifest, tag: str) -> list[GeneratedFile]:
    return []
