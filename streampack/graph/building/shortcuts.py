"""The ONNX ops that often leave nothing to run: their results are constants, or are folded into a weight."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from streampack.core import dtypes
from streampack.core.dtypes import F32, F64, DType
from streampack.core.layouts import Literal
from streampack.core.tensors import Tensor, View
from streampack.graph.building import linear, weights
from streampack.graph.building.builder import weight
from streampack.graph.building.context import Context, Replacement
from streampack.graph.building.rewriting import LARGEST_REWRITTEN, numbers_of
from streampack.graph.building.wires import Step, UnsupportedError, Value, Wire, is_small
from streampack.graph.element_types import FROM_ONNX

_LONGEST_CHAIN = 8  # casts


def _large(wire: Wire) -> Tensor | None:
    """The tensor of a large weight, or None.

    Also None for packed types, which the engine cannot rearrange.
    """
    return None if is_small(wire.shape) or wire.dtype.is_packed else wire.tensor


def _dropout(context: Context, step: Step, x: Wire, *_: Wire) -> Wire:
    training = (*step.inputs, None, None)[2]
    if training and (training.array is None or training.array.any()):
        raise UnsupportedError("it drops values at random unless its training_mode is a constant false")
    return x


def _constant(context: Context, step: Step) -> Wire | None:
    if "sparse_value" in step.attributes:
        raise UnsupportedError("it is sparse")
    return context.constant(step.attributes["value"], step.label) if "value" in step.attributes else None


def _filled(context: Context, step: Step, *inputs: Wire) -> Wire | None:
    """Make a constant of a ConstantOfShape, or of an Expand of one number, without storing every element."""
    if step.op == "Expand":
        number = inputs[0]
    else:
        given = step.attributes.get("value")
        number = context.constant(given, step.label) if given else context.build.constant(0, F32)
    if number.array is None or number.array.size != 1 or number.dtype.is_packed or inputs[-1].array is None:
        return None
    shape = np.broadcast_shapes(number.array.shape if step.op == "Expand" else (), inputs[-1].array.tolist())
    return weight(View(number.dtype, shape, context.file, 0, Literal(number.array.tobytes())), step.label)


def _shape(context: Context, step: Step, x: Wire) -> Wire:
    return context.build.constant((x.shape or ())[step.attributes.get("start") : step.attributes.get("end")])


def _moved(context: Context, step: Step, x: Wire, *_: Wire) -> Wire | None:
    if not x.is_constant:
        return None
    if step.op == "Transpose":
        return context.build.transpose(
            x, tuple(step.attributes.get("perm") or range(len(x.shape or ()))[::-1])
        )
    (result,) = context.build.add(step, 1)
    tensor = _large(x)
    tensor = tensor and weights.reshaped(tensor, tuple(size or 0 for size in result.shape or ()))
    return (
        replace(weight(tensor, x.label) if tensor else result, limits=x.limits)
        if tensor or result.is_constant
        else result
    )


def _size(context: Context, step: Step, x: Wire) -> Wire:
    return context.build.constant(prod(size or 0 for size in x.shape or ()))


def _has_element(context: Context, step: Step, *given: Wire) -> Wire:
    return context.build.constant(bool(given), dtypes.BY_NAME["bool"])


def keeps_values(old: DType, new: DType) -> bool:
    """Whether a cast changes no number."""
    if old.is_float and old.bits < 16:
        return new in (F32, F64)
    return old == new or (not new.is_packed and bool(np.can_cast(old.numpy(), new.numpy())))


def _cast(context: Context, step: Step, x: Wire) -> Wire | None:
    dtype = FROM_ONNX.get(step.attributes["to"])
    if dtype is None or "complex" in x.dtype.name:
        return None
    # In a chain of casts of a weight, the steps before this one were left for the target to lower.
    source, types = x, [dtype]
    while len(types) < _LONGEST_CHAIN and source.maker and source.maker.op == "Cast":
        types.insert(0, source.dtype)
        (source,) = filter(None, source.maker.inputs)
    is_exact = all(keeps_values(source.dtype, between) for between in types[:-1])
    if (
        dtype == F32
        and is_exact
        and (tensor := _large(source))
        and (tensor := weights.scaled(tensor, 0, np.ones(1)))
    ):
        return weight(tensor, source.label)
    # A cast to 8 bits or fewer can saturate, which numpy's does not.
    is_plain = all(new.bits >= 16 or new.name in ("bool", "int8", "uint8") for new in types)
    is_packed = source.dtype.is_packed
    if source.tensor and is_plain and (is_packed or (dtype.is_float and not is_exact)):
        if source.tensor.count > LARGEST_REWRITTEN and not is_packed:
            return None
        numbers = numbers_of(source, "unpacked")
        with np.errstate(all="ignore"):
            for new in types:
                numbers = numbers.astype(new.numpy())
        return Wire(dtype, source.shape, source.label, numbers=numbers)
    return x if dtype == x.dtype else None


def _quantize(context: Context, step: Step, x: Wire, scale: Wire, zero: Wire | None = None) -> Wire | None:
    """Treat a QuantizeLinear, with the DequantizeLinear that follows it, as a fake quantization."""
    if not context.build.keeps_limits or x.array is not None or scale.array is None:
        return None
    if (zero and zero.array is None) or (scale.array.size > 1 and not x.is_constant):
        return None
    dtype = (
        zero.dtype if zero else FROM_ONNX.get(step.attributes.get("output_dtype", 0), dtypes.BY_NAME["uint8"])
    )
    if dtype.is_float or dtype.is_packed:
        return None
    integers = np.iinfo(dtype.numpy())
    middle: Any = zero.array.astype(float) if zero and zero.array is not None else 0
    low, high = ((end - middle) * scale.array for end in (integers.min, integers.max))
    return context.build.limited(x, float(np.min(low)), float(np.max(high)))


def _dequantize(context: Context, step: Step, x: Wire, scale: Wire, zero: Wire | None = None) -> Wire | None:
    if x.limits and x.dtype.is_float:
        return x
    tensor, middle = _large(x), zero.array if zero else 0
    if (
        not tensor
        or step.attributes.get("block_size")
        or scale.array is None
        or middle is None
        or scale.array.ndim > 1
    ):
        return None
    factors, axis = scale.array.astype(np.float32).ravel(), step.attributes.get("axis", 1) % len(tensor.shape)
    tensor = weights.scaled(tensor, axis, factors, -factors * np.ravel(middle).astype(np.float32))
    return weight(tensor, x.label) if tensor else None


def _arithmetic(context: Context, step: Step, first: Wire, second: Wire) -> Wire | None:
    build = context.build
    for x, other in ((first, second), (second, first))[: 2 if step.op in ("Add", "Mul") else 1]:
        numbers = linear.per_channel(Value(x), Value(other))
        if numbers is not None and step.op in ("Add", "Sub"):
            is_sum = step.op == "Add"
            return linear.fold_offset(
                build, Value(x), numbers if is_sum else -numbers, other if is_sum else None
            ).wire
        if numbers is not None and step.op == "Mul" and linear.fold_factor(build, Value(x), numbers):
            return x
        tensor = _large(x)
        if (
            step.op == "Mul"
            and tensor
            and x.dtype == F32
            and not x.limits
            and (factors := other.array) is not None
        ):
            sizes = (1,) * (len(tensor.shape) - factors.ndim) + factors.shape
            axis = int(np.argmax(sizes))
            is_along_axis = len(sizes) == len(tensor.shape) and factors.size == sizes[axis] in (
                1,
                tensor.shape[axis],
            )
            if is_along_axis and (tensor := weights.scaled(tensor, axis, factors.ravel())):
                return weight(tensor, x.label)
    return None


SHORTCUTS: dict[str, Replacement] = {
    **dict.fromkeys(("ConstantOfShape", "Expand"), _filled),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), _moved),
    **dict.fromkeys(("Add", "Mul", "Sub"), _arithmetic),
    "Cast": _cast,
    "Constant": _constant,
    "DequantizeLinear": _dequantize,
    "Dropout": _dropout,
    "Identity": lambda context, step, x: x,
    "OptionalHasElement": _has_element,
    "QuantizeLinear": _quantize,
    "Shape": _shape,
    "Size": _size,
}
