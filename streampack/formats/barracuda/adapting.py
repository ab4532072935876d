"""From any source's graph to Barracuda's layers, with all weights in one type."""

from dataclasses import replace

import numpy as np

from streampack.core.blobs import Blob
from streampack.core.dtypes import F16, F32
from streampack.core.errors import ConversionError, UsageError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.engine.evaluation import read_whole
from streampack.formats.barracuda.barracuda_pb2 import Network
from streampack.formats.barracuda.graph import BarracudaGraph, network_of
from streampack.formats.barracuda.halves import fits_halves
from streampack.formats.barracuda.schema import TYPES
from streampack.recipes.cast import Cast

_LONGEST_INDEXES = 1 << 20


def adapt(model: Model, options: Options, file: Blob) -> Model:
    if not model.graph:
        raise UsageError(
            "a .nn file needs a graph from ONNX, TensorFlow or Barracuda; use --target safetensors"
        )
    if not isinstance(model.graph, BarracudaGraph):
        from streampack.formats.barracuda.lowering import lower

        model = lower(model, model.graph, options, file)
    network = network_of(model)
    is_half = network.is_half if options.dtype == "keep" else options.dtype == "f16"
    if is_half and not network.is_half:
        _check_indexes(network, model)
    network.is_half, dtype = is_half, F16 if is_half else F32
    tensors = {
        name: tensor if tensor.dtype == dtype else Cast(tensor.source, dtype, options.on_overflow)
        for name, tensor in model.tensors.items()
    }
    return replace(model, tensors=tensors)


def _check_indexes(network: Network, model: Model) -> None:
    """Refuse Gather indexes that f16 cannot hold. Barracuda stores them in the same type as the weights."""
    named = list(model.tensors.items())
    indexes = {name for layer in network.layers if layer.type == TYPES["Gather"] for name in layer.inputs[1:]}
    for layer in network.layers:
        holds_indexes = (
            layer.name in indexes if layer.type == TYPES["Load"] else layer.type == TYPES["Gather"]
        )
        for name, tensor in (named[dataset.tensor] for dataset in layer.datasets[-1:] if holds_indexes):
            content = read_whole(name, tensor.source) if tensor.count <= _LONGEST_INDEXES else None
            if content is None or not fits_halves(np.frombuffer(content, tensor.dtype.numpy())):
                raise ConversionError(f"f16 cannot hold the indexes in {name!r}; use --dtype f32")
