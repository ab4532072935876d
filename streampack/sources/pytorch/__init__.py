"""PyTorch checkpoints, zip and legacy, without torch and without running the pickle."""

from streampack.errors import SourceError
from streampack.formats.inert_pickle import PickleError
from streampack.model.files import InputFile
from streampack.model.model import Model
from streampack.options import Options
from streampack.sources.files import SourceFiles
from streampack.sources.listing import Listing, to_model
from streampack.sources.pytorch.containers import open_checkpoint
from streampack.sources.pytorch.names import list_tensors


def read(file: InputFile, files: SourceFiles, options: Options) -> Model:
    model = to_model(file, files.remembered(file, "header", _list), options)
    # transformers will not load a safetensors file that does not say so.
    model.metadata["format"] = "pt"
    return model


def _list(file: InputFile) -> Listing:
    try:
        return list_tensors(file.path, open_checkpoint(file))
    except PickleError as error:
        raise SourceError(f"{file.path}: cannot read the checkpoint's pickle: {error}") from None
