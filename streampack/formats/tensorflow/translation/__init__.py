"""Translating a TensorFlow graph to standard ONNX ops."""

from dataclasses import replace

from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, name_some
from streampack.core.model import Model, Translation
from streampack.core.options import Options
from streampack.formats.tensorflow.graphdef import VARIABLES, Signature
from streampack.formats.tensorflow.graphdef_pb2 import Graph
from streampack.formats.tensorflow.translation import (
    arrays,
    convolutions,
    einsum,
    elementwise,
    fused,
    generating,
    images,
    layouts,
    normalization,
    pooling,
    quantization,
    reductions,
    slicing,
)
from streampack.formats.tensorflow.translation.ends import find_ends
from streampack.formats.tensorflow.translation.translator import Translator
from streampack.formats.tensorflow.translation.widening import WideningBuilder
from streampack.graph.building.finishing import finish
from streampack.graph.onnx_graph import onnx_graph

# Importing these modules registers their functions in TABLE.
_FAMILIES = (
    *(arrays, convolutions, einsum, elementwise, fused, generating, images, layouts),
    *(normalization, pooling, quantization, reductions, slicing),
)
_FREEZING = (
    "convert its SavedModel instead, or freeze it with "
    "tensorflow.python.framework.convert_to_constants.convert_variables_to_constants_v2"
)


def translate(
    graph: Graph, signature: Signature | None, model: Model, options: Options, file: Blob, wanted: Translation
) -> Model:
    ends = find_ends(graph, signature, options)
    if variables := [node.name for node in ends.all_nodes if node.op in VARIABLES]:
        raise ConversionError(
            f"the SavedModel does not load the variables {name_some(variables)} from its checkpoint"
            if signature
            else f"the graph is not frozen: the variables {name_some(variables)} hold no values; {_FREEZING}"
        )
    build = WideningBuilder(keeps_limits=wanted.keeps_limits, is_for_onnxruntime=not wanted.is_lowered)
    inputs = {given.name: given.wire for given in ends.inputs.values()}
    outputs, notes = Translator(model, ends, build).run(), ends.notes
    del ends  # It takes as much memory as the graph that is still to be made.
    translated = finish(build, inputs, outputs, file)
    build.release()
    onnx_graph(translated).is_channels_last = True
    return replace(translated, notes=model.notes + notes)
