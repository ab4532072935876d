"""The inputs and outputs of a stored graph, for the C API."""

from typing import NamedTuple

from onnx import ModelProto, ValueInfoProto

from streampack.graph.element_types import FROM_ONNX
from streampack.graph.onnx_graph import required_inputs


class Value(NamedTuple):
    name: str
    dtype: str | None  # None unless it is a tensor of a dtype that the API has
    shape: list[int] | None  # with -1 for an open length
    axis_names: list[str]


def signature(serialized: bytes) -> tuple[list[Value], list[Value]]:
    """As in ONNX Runtime, an input that has an initializer is left out."""
    model = ModelProto.FromString(serialized)
    sparse = {tensor.values.name for tensor in model.graph.sparse_initializer}
    inputs = [_value(info) for info in required_inputs(model) if info.name not in sparse]
    return inputs, list(map(_value, model.graph.output))


def _value(info: ValueInfoProto) -> Value:
    tensor = info.type.tensor_type
    dtype, axes = FROM_ONNX.get(tensor.elem_type), tensor.shape.dim
    shape = [max(axis.dim_value, -1) if axis.HasField("dim_value") else -1 for axis in axes]
    return Value(
        info.name,
        dtype.name if dtype else None,
        shape if tensor.HasField("shape") else None,
        [axis.dim_param for axis in axes],
    )
