"""A builder that computes an op in a wider type where ONNX or ONNX Runtime lacks it for TensorFlow's type."""

from typing import Any

from onnx import defs

from streampack.core import dtypes
from streampack.core.dtypes import F32, DType
from streampack.graph.building.builder import INT64, Builder, Operand
from streampack.graph.building.folding import takes
from streampack.graph.building.wires import OPSET, Wire

BOOL, INT32, UINT64 = (dtypes.BY_NAME[name] for name in ("bool", "int32", "uint64"))
_SHORT, _UNSIGNED = ("int16", "uint16"), ("uint16", "uint32", "uint64")
# The types for which ONNX Runtime has no kernel, or a wrong one: its Sign loses a NaN, and its Softplus
# overflows.
_LACKING = {
    **dict.fromkeys(("Clip", "Max", "Min", "Pad"), _SHORT),
    **dict.fromkeys(("ArgMax", "ArgMin", "ReduceMax", "ReduceMin"), ("int16", *_UNSIGNED)),
    **dict.fromkeys(("CumSum", "Einsum", "Trilu"), ("int8", "uint8", "int16", *_UNSIGNED)),
    "Relu": ("int16",),
    "Sign": ("float16", "bfloat16"),
    "Softplus": ("float16",),
    "TopK": _UNSIGNED,
    "Where": (*_SHORT, "uint64"),
}
_RANKING = ("ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK")
# These give the same low bits in a wider integer, so a result that is cast back wraps as TensorFlow's does.
_WRAPPING = ("MatMul", "Pow", "Range", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum")


def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


def is_unsigned(dtype: DType) -> bool:
    return dtype.name.startswith("uint")


class WideningBuilder(Builder):
    def __init__(self, *, keeps_limits: bool, is_for_onnxruntime: bool) -> None:
        super().__init__(keeps_limits=keeps_limits)
        self.is_for_onnxruntime = is_for_onnxruntime

    def several(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[Wire]:
        wires = [None if given is None else self.wire(given) for given in inputs]
        place = int(op == "Where")
        data = wires[place] if wires[place:] else None
        if not data or not (wide := self._wider(op, place, data.dtype)):
            return super().several(op, count, *wires, **attributes)
        schema, narrow = defs.get_schema(op, OPSET), data.dtype
        kind = schema.inputs[place].type_str
        # An int64 holds the bits of a uint64, and has its order once the highest bit is flipped.
        flips = narrow == UINT64 and op in _RANKING

        def flipped(wire: Wire) -> Wire:
            return self("Add", wire, self.constant(2**63, UINT64)) if flips else wire

        for index, wire in enumerate(wires):
            if wire and schema.inputs[min(index, len(schema.inputs) - 1)].type_str == kind:
                wires[index] = self.cast(flipped(wire), wide)
        results = super().several(op, count, *wires, **attributes)
        if op in ("ReduceMax", "ReduceMin") and not narrow.is_float and narrow != UINT64:
            # The extreme of no elements is a limit of the type.
            least = 0 if is_unsigned(narrow) else -(2 ** (narrow.bits - 1))
            limits = (self.constant(limit, wide) for limit in (least, least + 2**narrow.bits - 1))
            results = [self("Clip", results[0], *limits)]
        return [
            flipped(self.cast(result, narrow)) if formal.type_str == kind else result
            for result, formal in zip(results, schema.outputs, strict=False)
        ]

    def _wider(self, op: str, place: int, dtype: DType) -> DType | None:
        is_short_float = dtype.name in ("float16", "bfloat16")
        if not is_short_float and (not is_integer(dtype) or dtype in (INT32, INT64)):
            return None
        if not is_short_float and op not in _LACKING and op not in _WRAPPING:
            return None
        is_lacking = self.is_for_onnxruntime and dtype.name in _LACKING.get(op, ())
        if not is_lacking and takes(defs.get_schema(op, OPSET).inputs[place], dtype):
            return None
        return F32 if is_short_float else INT32 if dtype.bits < 32 else INT64


def is_for_onnxruntime(build: Builder) -> bool:
    """Whether the graph needs the workarounds for ONNX Runtime.

    A target that lowers the graph has kernels of its own, and lacks the ops that the workarounds use.
    """
    return isinstance(build, WideningBuilder) and build.is_for_onnxruntime


def rounded(build: Builder, op: str, *operands: Wire) -> Wire:
    """Apply an op and round its result to the operands' type.

    Between two ops on a shorter float, ONNX Runtime keeps the digits of an f32 unless it sees a Cast.
    """
    dtype = operands[0].dtype
    wide = dtype if dtype.bits > 16 else F32
    return build.cast(build(op, *(build.cast(operand, wide) for operand in operands)), dtype)
