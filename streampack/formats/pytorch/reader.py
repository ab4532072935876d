"""PyTorch checkpoints, zip and legacy, without torch and without running the pickle."""

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.pytorch.containers import open_checkpoint
from streampack.formats.pytorch.names import list_tensors
from streampack.storage.inert_pickle import PickleError
from streampack.storage.listing import Listing, to_model
from streampack.storage.sources import SourceFiles


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    model = to_model(file, files.remembered(file, "header", list_checkpoint), options)
    # transformers refuses a safetensors file whose metadata lacks this entry.
    model.metadata["format"] = "pt"
    return model


def list_checkpoint(file: Blob) -> Listing:
    try:
        return list_tensors(file.path, open_checkpoint(file))
    except PickleError as error:
        raise SourceError(f"{file.path}: cannot read the checkpoint's pickle: {error}") from None
