"""An output folder as a source: its tensors as they are stored, and the graph that its manifest keeps."""

from pathlib import Path

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import PackError, SourceError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import SCALE_SUFFIX, View
from streampack.engine.checking import StoredPack
from streampack.formats.writing import stored_graph
from streampack.pack import manifest as manifests
from streampack.storage.sources import SourceFiles


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    path = Path(file.path)
    try:
        pack = StoredPack.open(path.parent, manifest := manifests.load(path))
    except PackError as error:
        raise SourceError(str(error)) from None
    blobs = {number: files.open(Path(found.path)) for number, found in pack.files.items()}
    model = Model({}, stored_graph(manifest), metadata=dict(sorted(manifest.metadata.items())))
    for row in manifest.tensors:
        extent = manifest.extents[row.extent]
        blob = blobs.get(extent.file, file)  # An empty tensor may have no file.
        view = model.tensors[row.name] = View(
            dtypes.BY_NAME[extent.dtype], tuple(extent.shape), blob, extent.offset
        )
        model.fingerprints[view] = extent.checksum
    if (
        not manifest.graph
        and (scales := manifests.scale_names(manifest))
        and options.dtype in ("keep", "int8")
    ):
        factor = f"NAME{SCALE_SUFFIX}" if min(scales).endswith(SCALE_SUFFIX) else "their scales"
        model.notes.append(f"its 8-bit tensors are codes, which a reader has to multiply by {factor}")
    return model
