"""Target `gguf`."""

from dataclasses import replace

from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.model import Graph, Model
from streampack.core.options import Options
from streampack.formats.gguf import files
from streampack.formats.gguf.header import parse_metadata
from streampack.formats.gguf.metadata import Metadata
from streampack.formats.gguf.overrides import override_all
from streampack.formats.gguf.precision import Origins, choose_types
from streampack.formats.safetensors import MAX_SHARD_SIZE, METADATA
from streampack.formats.writing import ContainerWriter
from streampack.pack.containers import Container, Contents
from streampack.storage.remote.urls import path_of

_LONGEST_NAME = 63  # bytes


class GgufWriter(ContainerWriter):
    IS_LOWERING = True
    TAKES_BLOCKS = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.obfuscate or options.weights_only:
            raise UsageError(
                "llama.cpp needs the names and the metadata, so gguf takes no --obfuscate or --weights-only"
            )
        if "int8" in (options.dtype, *(choice for _, choice in options.rules)):
            raise UsageError("gguf has no int8; its nearest type is q8_0")

    def file_names(self) -> list[str]:
        return [f"{self.tag}.gguf"]

    def translate(self, model: Model, file: Blob) -> Model:
        origins: Origins = {}
        if isinstance(model.graph, Metadata):
            metadata = Metadata(dict(model.graph.values))
        elif model.graph:
            raise UsageError(
                f"{file.path} has a graph ({model.graph.TITLE}); gguf needs a Hugging Face folder or a GGUF"
            )
        else:
            from streampack.formats.gguf.translation import translate

            model, metadata, origins = translate(model, path_of(file.path).parent, file)
        model = choose_types(model, metadata, origins, self.options)
        override_all(metadata, self.options[METADATA], model.notes)
        return replace(model, graph=metadata, metadata={})

    def lower(self, model: Model) -> bytes:
        assert model.graph
        if long := [name for name in model.tensors if len(name.encode()) > _LONGEST_NAME]:
            raise ConversionError(
                f"llama.cpp refuses names above {_LONGEST_NAME} bytes, such as {name_some(long)}"
            )
        return model.graph.serialized()

    def parse_graph(self, serialized: bytes) -> Graph:
        return parse_metadata(serialized)

    def plan(self, contents: Contents) -> list[Container]:
        return files.plan(
            self.tag, parse_metadata(contents.graph), contents.tensors, self.options[MAX_SHARD_SIZE]
        )
