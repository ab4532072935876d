"""Expanding ONNX ops into simpler ones, where a runtime lacks the op or cannot run it with these inputs."""

from collections.abc import Sequence

import numpy as np

from streampack.core.dtypes import F32
from streampack.graph.building import linear
from streampack.graph.building.builder import INT64, Builder
from streampack.graph.building.context import Context, Replacement
from streampack.graph.building.wires import Step, UnsupportedError, Value, Wire


def _sizes(wire: Wire) -> list[int]:
    return [size or 0 for size in wire.shape or ()]


def _start_parts(build: Builder, step: Step) -> None:
    """Label the next steps as parts. --ranges looks values up by name, so only the result gets the node's."""
    build.label = f"{step.label}/part"


def _named(result: Wire, step: Step) -> Wire:
    result.label = step.label
    return result


def _standardized(build: Builder, step: Step, x: Wire, axes: Sequence[int]) -> tuple[Wire, Wire, Wire, Wire]:
    """x with mean 0 and variance 1 along the axes, and the mean, variance and deviation that it had."""
    mean = build("ReduceMean", x, axes)
    centred = build("Sub", x, mean)
    epsilon = build.constant(step.attributes.get("epsilon", 1e-5), x.dtype)
    variance = build("ReduceMean", build("Mul", centred, centred), axes)
    deviation = build("Sqrt", build("Add", variance, epsilon))
    return build("Div", centred, deviation), mean, variance, deviation


def _layer_norm(context: Context, step: Step, x: Wire, scale: Wire, *offset: Wire) -> list[Wire]:
    build = context.build
    _start_parts(build, step)
    axes = list(range(len(_sizes(x)))[step.attributes.get("axis", -1) :])
    standard, mean, _, deviation = _standardized(build, step, x, axes)
    result = build("Mul", standard, scale)
    result = build("Add", result, *offset) if offset else result
    return [_named(result, step), build.cast(mean, F32), build("Reciprocal", build.cast(deviation, F32))]


def _along_channels(build: Builder, step: Step, x: Wire, vectors: Sequence[Wire]) -> list[Wire]:
    """Cast the vectors to f32, and shape them to broadcast against x.

    Before opset 9, `spatial=0` gave each pixel its own numbers.
    """
    sizes = _sizes(x)[1:] or [1]
    shape = [sizes[0], *[1] * len(sizes[1:])] if step.attributes.get("spatial", 1) else sizes
    return [build.reshape(build.cast(vector, F32), shape) for vector in vectors]


def _instance_norm(context: Context, step: Step, x: Wire, *vectors: Wire) -> Wire | None:
    build, are_constant = context.build, all(vector.is_constant for vector in vectors)
    if are_constant and (step.op in context.supported or x.array is not None):
        return None
    _start_parts(build, step)
    scale, offset = _along_channels(build, step, x, vectors)
    standard, *_ = _standardized(build, step, build.cast(x, F32), list(range(2, len(_sizes(x)))))
    return _named(build.cast(build("Add", build("Mul", standard, scale), offset), x.dtype), step)


def _batch_norm(context: Context, step: Step, x: Wire, *vectors: Wire) -> Wire | list[Wire]:
    build = context.build
    if step.attributes.get("training_mode"):
        return _training_batch_norm(build, step, x, vectors)
    if all(vector.array is not None and _sizes(vector) == _sizes(x)[1:2] for vector in vectors):
        return _constant_batch_norm(build, step, x, vectors)
    _start_parts(build, step)
    scale, offset, mean, variance = _along_channels(build, step, x, vectors)
    epsilon = build.constant(step.attributes.get("epsilon", 1e-5), F32)
    factor = build("Div", scale, build("Sqrt", build("Add", variance, epsilon)))
    shift = build("Sub", offset, build("Mul", mean, factor))
    return _named(build.cast(build("Add", build("Mul", build.cast(x, F32), factor), shift), x.dtype), step)


def _constant_batch_norm(build: Builder, step: Step, x: Wire, vectors: Sequence[Wire]) -> Wire:
    """Fold a batch norm into the op before it, or else keep it as a step with a factor and an offset."""
    scale, offset, mean, variance = (np.asarray(vector.array, np.float64) for vector in vectors)
    with np.errstate(all="ignore"):
        factors = scale / np.sqrt(variance + step.attributes.get("epsilon", 1e-5))
        factor, shift = (build.constant(numbers, F32) for numbers in (factors, offset - mean * factors))
    numbers = [linear.per_channel(Value(x), Value(vector), 1) for vector in (factor, shift)]
    if numbers[0] is not None and numbers[1] is not None and linear.fold_factor(build, Value(x), numbers[0]):
        return linear.fold_offset(build, Value(x), numbers[1]).wire
    factor.label, shift.label = vectors[0].label, vectors[1].label
    step.inputs[1:], step.origin = (factor, shift), build.origin
    step.outputs.append(Wire(x.dtype, x.shape, step.label, step))
    build.steps.append(step)
    return step.outputs[0]


def _training_batch_norm(build: Builder, step: Step, x: Wire, vectors: Sequence[Wire]) -> list[Wire]:
    """Normalize with the batch's statistics. The other results are the running mean and variance."""
    _start_parts(build, step)
    scale, offset = _along_channels(build, step, x, vectors[:2])
    axes = [0, *range(2, len(_sizes(x)))] if step.attributes.get("spatial", 1) else [0]
    standard, mean, variance, _ = _standardized(build, step, build.cast(x, F32), axes)
    results = [_named(build.cast(build("Add", build("Mul", standard, scale), offset), x.dtype), step)]
    momentum = step.attributes.get("momentum", 0.9)
    for running, current in zip(vectors[2:], (mean, variance), strict=True):
        kept = build("Mul", build.cast(running, F32), build.constant(momentum, F32))
        added = build("Mul", build.reshape(current, _sizes(running)), build.constant(1 - momentum, F32))
        results.append(build.cast(build("Add", kept, added), running.dtype))
    return results


def _product(context: Context, step: Step, left: Wire, right: Wire) -> Wire | None:
    """Turn a MatMul's vector operand into a matrix, or a MatMul of two float matrices into a Gemm.

    Later factors and offsets can be folded into a Gemm.
    """
    build, ranks = context.build, [len(_sizes(wire)) for wire in (left, right)]
    if ranks == [2, 2] and left.dtype.is_float and right.dtype.is_float:
        return build("Gemm", left, right)
    if 1 not in ranks or 0 in ranks or (left.array is not None and right.array is not None):
        return None
    _start_parts(build, step)
    result = build(
        "MatMul",
        build.reshape(left, [1, -1]) if ranks[0] == 1 else left,
        build.reshape(right, [-1, 1]) if ranks[1] == 1 else right,
    )
    added = [axis for axis, rank in zip((-2, -1), ranks, strict=True) if rank == 1]
    return _named(build("Squeeze", result, added), step)


def _gemm(context: Context, step: Step, *inputs: Wire) -> None:
    if any(len(_sizes(wire)) != 2 for wire in inputs[:2]):
        raise UnsupportedError("an operand is no matrix")


def _clip(context: Context, step: Step, x: Wire, *bounds: Wire) -> Wire | None:
    """Expand a Clip with computed bounds into Max and Min, as the runtimes only clip to constants."""
    if all(bound.is_constant for bound in bounds):
        return None
    _start_parts(context.build, step)
    for op, bound in zip(("Max", "Min"), step.inputs[1:], strict=False):
        x = context.build(op, x, context.build.reshape(bound, [])) if bound else x
    return _named(x, step)


def _pad(context: Context, step: Step, x: Wire, *_: Wire) -> Wire | None:
    """Expand a Pad with a computed fill value into Expand and Concat, as the runtimes need a constant."""
    build, (pads, value, axes) = context.build, (*step.inputs, None, None, None)[1:4]
    if axes and axes.is_constant:  # ONNX allows them in int32, but then infers no shape.
        step.inputs[3] = build.cast(axes, INT64)
    if not value or value.is_constant or step.attributes.get("mode", b"constant") != b"constant":
        return None
    if not pads or pads.array is None or (pads.array < 0).any() or (axes and axes.array is None):
        return None
    _start_parts(build, step)
    result, value = x, build.reshape(value, [])
    padded = axes.array.tolist() if axes and axes.array is not None else range(len(_sizes(x)))
    for axis, lengths in zip(padded, pads.array.reshape(2, -1).T.tolist(), strict=True):
        sizes, parts = _sizes(result), []
        for length in lengths:
            sizes[axis] = length
            parts.append([build("Expand", value, sizes)] if length else [])
        result = build("Concat", *parts[0], result, *parts[1], axis=axis) if any(lengths) else result
    return x if result is x else _named(result, step)


EXPANSIONS: dict[str, Replacement] = {
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Gemm": _gemm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "MatMul": _product,
    "Pad": _pad,
}
