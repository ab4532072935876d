"""Choosing the signature to convert, which names the inputs and the outputs."""

import re
from collections.abc import Mapping

from streampack.core.errors import UsageError, name_some
from streampack.core.names import Names
from streampack.core.spelling import suggestion
from streampack.formats.tensorflow import SIGNATURE, graphdef
from streampack.formats.tensorflow.graphdef import Signature, SignatureTensor
from streampack.formats.tensorflow.saved_model.saved_model_pb2 import MetaGraph, SavedModel, TensorInfo

DEFAULT = "serving_default"
# These only prepare or train the model.
_INTERNAL = ("__saved_model_init_op", "__saved_model_train_op")


def names_in(meta_graph: MetaGraph) -> list[str]:
    return sorted(name for name in meta_graph.signature_def if name not in _INTERNAL)


def serving_graph(saved: SavedModel, wanted: str | None) -> MetaGraph:
    """TensorFlow 1 could also save graphs for training or for a TPU. The plain one for serving is best."""

    def rank(meta_graph: MetaGraph) -> tuple[bool, bool, int]:
        tags = meta_graph.meta_info_def.tags
        return bool(wanted) and wanted not in names_in(meta_graph), "serve" not in tags, len(tags)

    return min(saved.meta_graphs, key=rank)


def chosen_name(names: list[str], wanted: str | None, path: str) -> str | None:
    """None if the user has to choose, or there is nothing to choose from."""
    if wanted and wanted not in names:
        hint = suggestion(wanted, names) or f"; it has {name_some(names, 20) if names else 'none'}"
        raise UsageError(f"{SIGNATURE.flag}: {path} has no signature {wanted!r}{hint}")
    return wanted or (DEFAULT if DEFAULT in names else names[0] if len(names) == 1 else None)


def signature_of(meta_graph: MetaGraph, name: str) -> Signature:
    definition = meta_graph.signature_def[name]
    # An ONNX graph cannot give an input's name to an output.
    names = Names(definition.inputs)
    outputs = {names.fresh(key): tensor for key, tensor in _in_order(definition.outputs).items()}
    return Signature(_in_order(definition.inputs), outputs)


def _in_order(tensors: Mapping[str, TensorInfo]) -> dict[str, SignatureTensor]:
    """The file keeps no order. Sorting numbers by their value restores that of output_9 and output_10."""

    def place(key: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key

    return {
        key: SignatureTensor(
            info.name,
            info.dtype,
            graphdef.sizes_of(info.tensor_shape) if info.HasField("tensor_shape") else None,
        )
        for key, info in sorted(tensors.items(), key=lambda item: place(item[0]))
    }
