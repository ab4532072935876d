"""What a build asks of a target's writer. Writers describe files, and the engine moves the weights."""

from pathlib import Path
from typing import ClassVar

from streampack.core import registry
from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, name_some
from streampack.core.model import Graph, Model
from streampack.core.option_table import parse_options, refuse_unused
from streampack.core.options import Options
from streampack.core.tensors import SCALE_SUFFIX, Tensor
from streampack.pack.containers import Container, Contents
from streampack.pack.generated import GeneratedFile
from streampack.pack.manifest import options_of
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.single_files import placed
from streampack.recipes.int8 import Quantized
from streampack.storage.records import Memo
from streampack.weights.select import drop_graph


class Writer:
    """One is made for each build. Its constructor refuses the options that it cannot honour."""

    # Its files are useless without the source's graph, so no selection may leave out a weight of that.
    NEEDS_GRAPH: ClassVar[bool] = False
    # Its files hold the weights and their metadata themselves, and point into no data file.
    STANDS_ALONE: ClassVar[bool] = False
    # `translate` gives ops of the target's own, and also chooses the dtypes of their tensors.
    IS_LOWERING: ClassVar[bool] = False
    # It takes block-quantized tensors, and a graph that is only metadata. Other writers get floats alone.
    TAKES_BLOCKS: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self.options, self.tag = options, options.tag

    def file_names(self) -> list[str]:
        """The fixed names that it may write, so that a user's file in the way is refused before the work."""
        return []

    def files_in(self, folder: Path) -> list[str]:
        """Those names as the manifest of a build in this folder has them."""
        return [placed(folder, self.tag, name) for name in self.file_names()]

    def translate(self, model: Model, file: Blob) -> Model:
        """With the graph in the ops that it takes. A tensor that this makes is a view of `file`."""
        return model

    def lower(self, model: Model) -> bytes:
        """Once the dtypes are chosen: check the model, and give the graph as the manifest is to keep it."""
        return b""

    def parse_graph(self, serialized: bytes) -> Graph:
        """The inverse of `lower`, for a writer that keeps a graph."""
        raise NotImplementedError

    def upgraded(self, serialized: bytes, model: Model) -> bytes:
        """A graph that an earlier release lowered, with the changes since then that keep its results."""
        return serialized


class DataFileWriter(Writer):
    """For a target whose weights go into the append-only data file."""

    # The size above which its runtime cannot load the data file.
    MAX_DATA_BYTES: ClassVar[int | None] = None

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # What `emit` may keep for the next build with these options. Each topic has to hold a key of its own.
        self.memo: Memo = {}

    def templates(self) -> dict[str, str]:
        """The user's own, by name. The manifest keeps them, so that `compact` can call `emit` again."""
        return {}

    def emit(self, manifest: Manifest) -> list[GeneratedFile]:
        """Its files, from the manifest alone."""
        return []


class ContainerWriter(Writer):
    """For a target whose own files hold the weights. The workers write straight into those."""

    STANDS_ALONE = True

    def plan(self, contents: Contents) -> list[Container]:
        """Its files. Their layout should depend on names and sizes alone, so that new values move nothing."""
        raise NotImplementedError

    def assets(self, model: Model) -> dict[str, bytes]:
        """After `lower`: the small files to write beside the weights. `plan` gets them back."""
        return {}

    def check_users_own(self, path: Path, ours: bytes) -> None:
        """Raise if the weights would be misread beside this file, which stays in place of an asset."""

    def can_hold(self, tensor: Tensor) -> bool:
        return not tensor.dtype.is_packed

    def lower(self, model: Model) -> bytes:
        """For a format that holds only weights."""
        target = self.options.target
        if unfit := [name for name, tensor in model.tensors.items() if not self.can_hold(tensor)]:
            tensor = model.tensors[unfit[0]]
            raise ConversionError(
                f"{target} cannot hold {tensor.dtype.name} {list(tensor.shape)}; leave out "
                f"{name_some(unfit)} with --exclude, or use --target pack"
            )
        if model.graph:
            model.notes[:] = [*drop_graph(model).notes, f"{target} holds no graph, so it was dropped"]
        if any(isinstance(tensor, Quantized) for tensor in model.tensors.values()):
            model.misfit = model.misfit or "int8 adds scales that it knows nothing of"
            model.notes.append(
                f"warning: only a reader that multiplies each int8 tensor by its NAME{SCALE_SUFFIX} can use "
                "this output; transformers would take the integers for weights, and reads --dtype w8a16"
            )
        if self.options.obfuscate and (hidden := [key for key in model.metadata if key != "format"]):
            model.notes.append(
                f"the metadata {name_some(hidden)} was dropped, since it could give names away"
            )
            model.metadata = {key: text for key, text in model.metadata.items() if key == "format"}
        return b""


def writer_for(options: Options) -> DataFileWriter | ContainerWriter:
    refuse_unused(options)
    create = registry.target(options.target).writer
    assert create
    writer: DataFileWriter | ContainerWriter = create(options)
    return writer


def stored_graph(manifest: Manifest) -> Graph | None:
    if not manifest.graph:
        return None
    writer = writer_for(parse_options({"target": options_of(manifest)["target"]}))
    return writer.parse_graph(manifest.graph)
