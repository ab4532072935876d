"""Computing one ONNX op on small constants.

ONNX's reference evaluator ("the evaluator" below) is wrong for some ops and fails for others. So only the ops
in FOLDED are computed, and tests/graph/test_folding.py compares each of them with ONNX Runtime. Any other op
stays in the graph.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

from streampack.graph import walk
from streampack.graph.building.wires import Array, Step

FOLDED = walk.op_set("""
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos
    Cosh CumSum DepthToSpace DequantizeLinear Div Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid
    HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN LRN LeakyRelu Less LessOrEqual Log LogSoftmax
    LpNormalization MatMul Max MaxPool Mean Min Mish Mod Mul Neg Not OneHot Or PRelu Pad Pow QuantizeLinear
    Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Relu Reshape Resize Round ScatterElements ScatterND Selu Shape Shrink Sigmoid
    Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
""")
_BROADCASTING = walk.op_set("Add And Div Equal Greater Less Mul Or Pow Sub Xor")


def evaluate(step: Step, arrays: Sequence[Array | None]) -> list[Array] | None:
    """The results for these inputs, in the step's types and shapes. None if the step has to stay."""
    # Before opset 7, an attribute said how to broadcast, and the evaluator ignores it.
    if step.op not in FOLDED or (step.op in _BROADCASTING and "axis" in step.attributes):
        return None
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            if step.op in _CONDITIONS and not _CONDITIONS[step.op](step, *arrays):
                return None
            own = _KERNELS[step.op](step, *arrays) if step.op in _KERNELS else None
            results = [
                np.asarray(result).astype(wire.dtype.numpy())
                for result, wire in zip(
                    _by_reference(step, arrays) if own is None else [own], step.outputs, strict=True
                )
            ]
    except Exception:  # Each op of the evaluator fails in its own way, also for valid inputs.
        return None
    return results if [result.shape for result in results] == [wire.shape for wire in step.outputs] else None


def _by_reference(step: Step, arrays: Sequence[Array | None]) -> Any:
    from onnx.reference import ReferenceEvaluator

    names = ["" if array is None else f"i{index}" for index, array in enumerate(arrays)]
    feeds = {name: array for name, array in zip(names, arrays, strict=True) if name}
    node = helper.make_node(
        step.op, names, [f"o{index}" for index in range(len(step.outputs))], **step.attributes
    )
    # For a lone node, the evaluator would ignore the opset.
    inputs, outputs = ([ValueInfoProto(name=name) for name in group] for group in (feeds, node.output))
    body = helper.make_graph([node], "folded", inputs, outputs)
    return ReferenceEvaluator(body, opsets={"": step.opset}).run(None, feeds)


def _shape(step: Step) -> list[int]:
    return [size or 0 for size in step.outputs[0].shape or ()]


def _axes(step: Step, given: Array | None) -> tuple[int, ...]:
    return tuple(step.attributes.get("axes", ()) if given is None else given.ravel().tolist())


def _text(step: Step, name: str, default: str) -> str:
    value = step.attributes.get(name, default)
    return value.decode() if isinstance(value, bytes) else str(value)


def _mean(step: Step, x: Array, given: Array | None = None) -> Any:
    """Compute ReduceMean without the overflow that the evaluator has when it sums integers."""
    axes = _axes(step, given)
    if not axes and step.attributes.get("noop_with_empty_axes"):
        return x
    if step.outputs[0].dtype.is_float:
        return np.mean(x, axes or None, x.dtype).reshape(_shape(step))
    sums = np.asarray(x.astype(object).sum(axes or None), object).ravel()
    count = max(1, x.size // max(1, len(sums)))
    return np.array([abs(total) // count * (-1 if total < 0 else 1) for total in sums], x.dtype).reshape(
        _shape(step)
    )


def _range(step: Step, start: Array, limit: Array, delta: Array) -> Array | None:
    """The evaluator counts integers in floats."""
    if step.outputs[0].dtype.is_float:
        return None
    numbers = range(int(start), int(limit), int(delta))
    return np.fromiter(numbers, start.dtype) if len(numbers) == _shape(step)[0] else np.empty(())


def _max_pool(step: Step, x: Array) -> Any:
    """The evaluator mixes up the paddings where the strides are 1."""
    window, sizes, rank = step.attributes["kernel_shape"], _shape(step)[2:], x.ndim - 2
    strides, dilations = (step.attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    mode = _text(step, "auto_pad", "NOTSET")
    for index, (length, size, stride, dilation) in enumerate(
        zip(window, sizes, strides, dilations, strict=True)
    ):
        axis, old = index + 2, x.shape[index + 2]
        places = np.arange(size)[:, None] * stride + np.arange(length) * dilation
        total = max(0, places.max() + 1 - old)
        if mode.startswith("SAME"):
            places -= total // 2 if mode == "SAME_UPPER" else total - total // 2
        else:
            places -= step.attributes.get("pads", [0] * rank)[index]
        # A place in the padding is replaced by the window's first one that is not, which changes no maximum.
        is_inside = (places >= 0) & (places < old)
        first = np.where(is_inside, places, old).min(axis=1, keepdims=True)
        x = x.take(np.where(is_inside, places, first), axis).max(axis + 1)
    return x


# These functions replace the evaluator, unless they return None. Most small weights are only transposed or
# reshaped, so doing that here spares a build the slow import of the evaluator.
_KERNELS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Flatten", "Reshape"), lambda step, x, *_: x.reshape(_shape(step))),
    "Squeeze": lambda step, x, axes=None: x.squeeze(_axes(step, axes) or None),
    "Unsqueeze": lambda step, x, axes=None: np.expand_dims(x, _axes(step, axes)),
    "Transpose": lambda step, x: x.transpose(step.attributes.get("perm")),
    "Erf": lambda step, x: np.vectorize(math.erf, ["f8"])(x) if x.dtype == np.float64 else None,
    "MaxPool": _max_pool,
    "Range": _range,
    "ReduceMean": _mean,
    "Softsign": lambda step, x: x / (np.abs(x) + np.ones((), x.dtype)),
}


def _has_no_nan(step: Step, x: Array, *_: Array | None) -> bool:
    return not np.isnan(x).any()


def _has_plain_windows(step: Step, x: Array) -> bool:
    """The evaluator takes a NaN for padding, and misplaces a window that ceil_mode lets overhang."""
    window, rank = step.attributes["kernel_shape"], x.ndim - 2
    if np.isnan(x).any() or max(step.attributes.get("dilations") or [1]) > 1:
        return False
    padded = np.add(x.shape[2:], np.reshape(step.attributes.get("pads", [0] * 2 * rank), (2, -1)).sum(axis=0))
    return not (
        step.attributes.get("ceil_mode") and any((padded - window) % step.attributes.get("strides", 1))
    )


def _is_plain_resize(step: Step, x: Array, *_: Array | None) -> bool:
    """The evaluator multiplies far neighbours by zero, and rounds integers and positions in its own way."""
    if _text(step, "mode", "nearest") == "nearest":
        is_alike = all(new % old == 0 for old, new in zip(x.shape, _shape(step), strict=True))
    else:
        is_alike = step.outputs[0].dtype.is_float
    return is_alike and bool(np.isfinite(x).all())


def _is_new_softmax(step: Step, x: Array) -> bool:
    """The evaluator lacks the flattening that these ops did before opset 13."""
    return step.opset >= 13 and bool((x < np.inf).all())


def _squares_fit(step: Step, x: Array, *_: Array | None) -> bool:
    """The evaluator scales its input, and so gives a number where runtimes overflow or underflow."""
    wide = x.astype(np.float32) if x.itemsize < 4 else x
    squares = wide * wide
    return not step.outputs[0].dtype.is_float or bool(
        np.isfinite(squares.sum()) and np.array_equal(squares > 0, wide != 0)
    )


def _has_simple_groups(step: Step, x: Array, kernel: Array, bias: Array | None = None) -> bool:
    """With groups, the evaluator takes the wrong part of the filters, of the bias and of the batch."""
    groups = step.attributes.get("group", 1)
    return bool(groups == 1 or (bias is None and x.shape[:2] == (1, kernel.shape[1] * groups)))


# Each of these ops is only computed if its function accepts the inputs.
_CONDITIONS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("Div", "Mod"), lambda step, x, y: step.outputs[0].dtype.is_float or y.all()),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _is_new_softmax),
    # Runtimes differ in where they rank a NaN.
    **dict.fromkeys(("ArgMax", "ArgMin", "MaxPool", "TopK"), _has_no_nan),
    **dict.fromkeys(("Resize", "Upsample"), _is_plain_resize),
    **dict.fromkeys(
        ("ScatterElements", "ScatterND"), lambda step, *_: _text(step, "reduction", "") != "mean"
    ),
    "AveragePool": _has_plain_windows,
    "ConvTranspose": _has_simple_groups,
    # numpy computes a power of 0.5 as a square root, which is NaN for minus infinity.
    "Pow": lambda step, x, y: not ((x == -np.inf) & (y == 0.5)).any(),
    "PRelu": lambda step, x, slope: np.isfinite(slope).all(),
    "Shrink": lambda step, x: step.outputs[0].dtype.is_float,
    "ReduceL2": _squares_fit,
}
