"""Writing a lowered net as MACE's protobuf messages."""

from collections.abc import Mapping
from math import prod
from typing import Any

from streampack.core.blobs import Blob
from streampack.core.dtypes import F16
from streampack.core.names import Names
from streampack.core.options import Options
from streampack.core.tensors import Tensor
from streampack.formats.mace import (
    RUNTIME,
    WINOGRAD,
    quantizes,
    schema,
)
from streampack.formats.mace import mace_pb2 as proto
from streampack.formats.mace.lowering import End, Lowered
from streampack.formats.mace.lowering.net import CHANNELS_FIRST, LITERAL, ONNX, TENSORFLOW
from streampack.graph.building.finishing import tensor_of
from streampack.graph.lowering.net import Edge, Op, Shape
from streampack.pack.ownership import BANNER
from streampack.recipes.affine import AffineParameters

_HWIO, _OIHW, _OHWI = 100, 101, 103


def _fields(quantization: AffineParameters) -> dict[str, float]:
    return {
        "scale": quantization.scale,
        "zero_point": quantization.zero,
        "minval": quantization.limits[0],
        "maxval": quantization.limits[1],
    }


class NetWriter:
    def __init__(self, file: Blob, options: Options, *, is_tensorflow: bool) -> None:
        self.file, self._options = file, options
        # MACE ignores this name, so it is used to mark the file as streampack's.
        self.nets = proto.MultiNet(name=BANNER)
        self.net = self.nets.net_def.add(name=schema.NET_NAME, data_type=proto.DT_FLOAT)
        self.tensors: dict[str, Tensor] = {}
        self.names = Names()
        self._named: dict[object, str] = {}
        self._framework = TENSORFLOW if is_tensorflow else ONNX
        self._float_type = proto.DT_FLOAT
        runtime = options[RUNTIME] or "cpu"
        arguments = {
            "filter_format": _HWIO if runtime == "dsp" else _OHWI if quantizes(options) else _OIHW,
            "data_format": LITERAL if is_tensorflow else CHANNELS_FIRST,
            "framework_type": self._framework,
            **schema.IMAGE_MEMORY,
            "runtime_type": schema.RUNTIME_TYPES[runtime],
        }
        schema.set_arguments(self.net, arguments | ({"quantize_flag": 1} if quantizes(options) else {}))

    def tensor(self, label: str, dims: Shape, stored: Tensor | None, **fields: Any) -> proto.Tensor:
        """Add a tensor. Without `stored` it has dims but no data, which is how Hexagon takes window sizes."""
        name = self.names.fresh(label)
        if stored is None:
            return self.net.tensors.add(
                name=name, dims=dims, data_type=proto.DT_INT32, offset=schema.NO_DATA, data_size=0
            )
        kind = self._float_type if stored.dtype.is_float else schema.DATA_TYPES[stored.dtype.name]
        self.tensors[name] = stored
        return self.net.tensors.add(
            name=name, dims=dims, data_type=kind, offset=len(self.tensors) - 1, data_size=prod(dims), **fields
        )

    def end(self, name: str, shape: Shape, *, is_input: bool, **fields: Any) -> None:
        (self.nets.input_tensor if is_input else self.nets.output_tensor).append(name)
        ends = self.net.input_info if is_input else self.net.output_info
        fields = {"data_type": proto.DT_FLOAT, "data_format": LITERAL if len(shape) == 4 else 0} | fields
        ends.add(name=name, alias=name, dims=shape, **fields)

    def ends(self, lowered: Lowered) -> None:
        for end in lowered.inputs:
            self._end(end, is_input=True)
        for end in lowered.outputs:
            self._end(end, is_input=False)

    def _end(self, end: End, *, is_input: bool) -> None:
        self._named[end.edge] = self.names.fresh(end.name)
        quantization = end.edge.quantization
        fields = {"scale": quantization.scale, "zero_point": quantization.zero} if quantization else {}
        self.end(
            end.name,
            end.shape,
            is_input=is_input,
            **fields,
            **({"data_type": proto.DT_INT32} if end.edge.is_integer else {}),
        )

    def arguments(self, op: Op) -> Mapping[str, Any]:
        kind = proto.DT_UINT8 if op.is_uint8 else proto.DT_INT32 if op.output.is_integer else self._float_type
        # For any other framework, a Reshape takes an image's axes in the order of that framework.
        framework = TENSORFLOW if op.type == "Reshape" else self._framework
        winograd = (
            {"wino_block_size": self._options[WINOGRAD]}
            if self._options[WINOGRAD] and op.type == "Conv2D"
            else {}
        )
        return {"T": kind, "framework_type": framework, **op.arguments, **winograd}

    def write(self, lowered: Lowered) -> None:
        """Write the net for the cpu or the gpu. `hexagon.write_hexagon` does that for the dsp."""
        ops = lowered.net.ops
        filters = {
            edge.weight.dtype
            for op in ops
            for edge in op.inputs
            if edge.weight and len(edge.shape) > 1 and not edge.is_integer
        }
        if filters == {F16} and self._options.dtype == "keep" and not quantizes(self._options):
            self.net.data_type = self._float_type = proto.DT_HALF
        self.ends(lowered)
        for op in ops:
            inputs, name = list(map(self._name, op.inputs)), self._name(op.output)
            written = self.net.op.add(name=name, type=op.type, input=inputs, output=[name])
            written.output_shape.add(dims=op.output.shape)
            schema.set_arguments(written, self.arguments(op))
            if op.type == "Dequantize":
                written.output_type.append(proto.DT_FLOAT)
            elif op.is_uint8 and op.output.quantization:
                written.quantize_info.add(**_fields(op.output.quantization))
        if not self.tensors:
            # The runtime aborts if it is given a data file, and has no tensor to find there.
            self.weight(lowered.net.numbers("unused", [0]))

    def _name(self, edge: Edge) -> str:
        key = (edge.weight, edge.shape, edge.quantization) if edge.weight else edge
        if key not in self._named:
            self._named[key] = self.weight(edge).name if edge.weight else self.names.fresh(edge.name)
        return self._named[key]

    def weight(self, edge: Edge) -> proto.Tensor:
        assert edge.weight
        if not edge.stored or not edge.quantization:
            return self.tensor(edge.name, edge.shape or (1,), tensor_of(edge.weight, self.file))
        fields = _fields(edge.quantization)
        if edge.stored.dtype.bits > 8:
            fields |= {"minval": -edge.quantization.scale * 2**31, "maxval": edge.quantization.scale * 2**31}
        return self.tensor(edge.name, edge.shape or (1,), edge.stored, quantized=True, **fields)
