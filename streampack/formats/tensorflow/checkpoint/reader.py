"""A checkpoint alone, as a model without a graph."""

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.tensorflow import SIGNATURE, graphdef
from streampack.formats.tensorflow.checkpoint.bundle import Bundle, shown
from streampack.storage.sources import SourceFiles

# TensorFlow 2 ends the key of each variable with this, and describes its Python objects under the other.
_VALUE, _OBJECTS = "/.ATTRIBUTES/VARIABLE_VALUE", b"_CHECKPOINTABLE_OBJECT_GRAPH"
_SLOT = "/.OPTIMIZER_SLOT/"


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    bundle, model = Bundle(file, files), Model({})
    for key, number in bundle.types().items():
        name = shown(key).removesuffix(_VALUE)
        if name in model.tensors:
            raise SourceError(f"{file.path}: two of its tensors would have the name {name!r}")
        if tensor := bundle.tensor(key, name):
            model.tensors[name] = tensor
        elif key != _OBJECTS:
            model.skipped[name] = graphdef.type_name(number)
    if slots := [name for name in model.tensors if _SLOT in name]:
        model.notes.append(f"{name_some(slots)} are training state; --exclude '*{_SLOT}*' leaves it out")
    if options[SIGNATURE]:
        model.notes.append(f"{SIGNATURE.flag} does nothing for a checkpoint, which has no graph")
    return model
