"""Single ONNX ops on constants, at the edges where an evaluator and a runtime may part."""

from itertools import product

import numpy as np
from onnx import TensorProto, numpy_helper
from support import random

# Each is an op, its inputs, its further settings, and the count of its results. A setting becomes an
# attribute or an input, as the opset has it.
CASES = []
inf, nan = np.inf, np.nan
SPECIAL = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, 30, -30, 200, -200, inf, -inf, nan])
X, SCALAR = random(0, 2, 3, 4), np.float32(-0.75)
EMPTY, TIES = X[:, :0], np.round(X)


def case(op, *inputs, results=1, **settings):
    CASES.append((op, [np.asarray(given) for given in inputs], settings, results))


def extremes(dtype):
    limits = np.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, -7, -2, 0, 1, 3, limits.max // 2 + 2, limits.max]
    return np.array([number for number in numbers if number >= limits.min], dtype)


UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shape Shrink Sigmoid Sign Sin Sinh
    Size Softplus Softsign Sqrt Tan Tanh ThresholdedRelu
"""
for op, x in product(UNARY.split(), (SPECIAL, SCALAR, EMPTY, extremes("i4"), extremes("i8"))):
    case(op, x)
for op, alpha in product(("Elu", "LeakyRelu", "HardSigmoid", "Selu", "ThresholdedRelu"), (0.0, -1.0, 2.0)):
    case(op, X, alpha=alpha)
BINARY = """
    Add Sub Mul Div Mod Pow Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual PRelu BitwiseAnd
    BitwiseOr BitwiseXor
"""
for op in BINARY.split():
    settings = {"fmod": 1} if op == "Mod" else {}
    for pair in (np.meshgrid(SPECIAL, SPECIAL), (X, X[0, 0]), (SCALAR, SCALAR), (EMPTY, X[0, 0])):
        case(op, *pair, **settings)
    case(op, SPECIAL, np.float32(0.5), **settings)
    for dtype in ("i4", "i8", "u1") if op != "Pow" else ():
        x = extremes(dtype)
        case(op, x[:, None], x[x != 0])
        case(op, x[:, None], x[x != 0], **settings)
case("Pow", np.int32([[-3], [0], [2]]), np.int32([0, 1, 5]))
case("Pow", np.int32([3, 4]), np.float32(0.5))
case("Pow", X, np.int64(3))
for op in ("Max", "Min", "Sum", "Mean"):
    case(op, X)
    case(op, X[0, 0], X, SCALAR)
for op in ("And", "Or", "Xor"):
    case(op, X > 0, X[0, 0] > 0)
for x, to in product(
    (np.float32([0, -0.0, 0.9, -0.9, 1.5, 100.5]), extremes("i8"), extremes("u1"), X > 0),
    ("FLOAT", "FLOAT16", "DOUBLE", "INT8", "INT32", "INT64", "BOOL"),
):
    case("Cast", x, to=getattr(TensorProto, to))
case("CastLike", X * 9, np.int32([1]))
for low, high in ((-1.0, 2.0), (2.0, -1.0), (None, 0.5), (0.5, None), (None, None)):
    case("Clip", SPECIAL[:-3], min=low, max=high)
case("Where", X[0, 0] > 0, SPECIAL[:, None], SCALAR)
for name, given in (("int", 3), ("ints", [1, 2]), ("float", 0.5), ("floats", [0.5, 2.0])):
    case("Constant", **{f"value_{name}": given})
for sizes in ([], [0], [2, 1, 1]):
    case("ConstantOfShape", np.int64(sizes), value=numpy_helper.from_array(np.int64([2**60 + 1])))
    case("Expand", SPECIAL[:, None], np.int64(sizes))
    case("Expand", X[:, :, :1] > 0, np.int64(sizes))

for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split():  # noqa: SIM905
    for x, axes in product((X, (X * 3).astype("i8")), (None, [-1], [2, 0])):
        case(f"Reduce{kind}", x, axes=axes, keepdims=len(axes or ()) % 2)
    case(f"Reduce{kind}", X, axes=[], noop_with_empty_axes=1)
    case(f"Reduce{kind}", SCALAR)
    case(f"Reduce{kind}", np.float32([[3e38, 3e38], [1e-30, 1e-30], [-inf, -inf], [inf, 1]]), axes=[1])
    # ONNX leaves the mean of nothing undefined.
    if kind != "Mean":
        case(f"Reduce{kind}", EMPTY, axes=[1], keepdims=0)
case("ReduceMean", np.int32([[2**31 - 1, 2**31 - 3], [-7, 2]]), axes=[1])
for op, axis in product(("ArgMax", "ArgMin"), (0, -1)):
    case(op, TIES, axis=axis, keepdims=0)
    case(op, TIES, axis=axis, select_last_index=1)
    case(op, SPECIAL, axis=axis)
for axis in (0, 1, -1):
    for op in ("Softmax", "LogSoftmax", "Hardmax", "Flatten", "LpNormalization"):
        case(op, TIES, axis=axis)
        case(op, np.float32([[0, -inf, 1], [1e4, 0, -1e4], [-1, -2, 0]]), axis=axis)
    case("LpNormalization", TIES, axis=axis, p=1)
    for largest in (None, 0):
        case("TopK", TIES, k=2, axis=axis, largest=largest, results=2)
        case("TopK", extremes("i8"), k=3, largest=largest, results=2)
    for exclusive, reverse in product((0, 1), repeat=2):
        case("CumSum", X, np.int64(axis), exclusive=exclusive, reverse=reverse)
    case("Concat", X, X, axis=axis)
    for picks in (-1, [[1, -2]], np.zeros(0, int)):
        case("Gather", X, picks, axis=axis)
    case("GatherElements", X, np.int64(TIES[:1, :2] > 0) - 1, axis=axis)
    case("GatherElements", X, np.int64(TIES > 0) - 1, axis=axis)
    case("ScatterElements", X, np.full((1, 1, 1), -1), X[:1, :1, :1] + 9, axis=axis)
    case("OneHot", [[0, -1, 3, -4, 7]], 3, np.float32([-1, 2]), axis=axis)
    case("OneHot", [0, 2], 3, np.float32([-inf, 1e-3]), axis=axis)
    case("OneHot", [0, 2], 3, np.float32([-1e9, 1]), axis=axis)
case("Concat", EMPTY, X, axis=1)
case("Split", X, axis=-1, split=[1, 0, 3], results=3)
case("Split", X, axis=2, results=2)
case("Split", X, axis=1, num_outputs=2, results=2)
case("GatherND", X, [[1, -1], [0, 2]])
case("GatherND", X, [[[-1]], [[2]]], batch_dims=1)
case("ScatterND", X, [[1, -1], [0, 2]], X[0, :2] + 9)
for axes in ([2, 0], [-1, 0], None):
    case("Squeeze", X[:1, :, :1], axes=axes)
    case("Unsqueeze", X, axes=axes or [4, 1])
for sizes in ([0, -1], [-1], [4, 0, 2]):
    case("Reshape", X, np.int64(sizes))
case("Reshape", EMPTY, [0, 7], allowzero=1)
case("Transpose", X)
case("Transpose", X, perm=[1, 2, 0])
case("Tile", X, [2, 0, 1])
case("Tile", X, [2, 1, 3])
for start, end, step in product((-9, -1, 1, 9), (-(2**63), -1, 2, 2**62), (None, -1, 2)):
    case("Slice", X, starts=[start], ends=[end], axes=[2], steps=step and [step])
for mode, pads in product(
    ("constant", "reflect", "edge", "wrap"), ([0, 1, 2, 0, 2, 0], [0, -1, 1, 0, 1, -2], [0, 0, 0, 0, 0, 0])
):
    case("Pad", X, pads=pads, mode=mode)
case("Pad", X, pads=[0, 1, 2, 0, 2, 0], value=1.5)
case("Pad", X, pads=[1, 2], constant_value=1.5, axes=[-1])
for k, upper in product((-9, -1, 0, 2), (0, 1)):
    case("Trilu", np.where(X > 1, inf, X), np.int64(k), upper=upper)
    case("EyeLike", X[0], k=k)
for numbers in ([0, 0.3, 0.1], [5, 1, -0.7], [1, 0, 1]):
    case("Range", *np.float32(numbers))
for numbers in ([5, -5, -3], [3, 3, 1], [2**62, 2**62 + 3, 1], [0, 2**62 - 1, 2**61 - 1]):
    case("Range", *np.int64(numbers))

for a, b in ((X, X[0].T), (X[0, 0], X[0].T), (X, X[0, 0]), (EMPTY[0].T, EMPTY[0])):
    case("MatMul", a, b)
case("MatMul", extremes("i8"), extremes("i8"))
for alpha, beta in ((1.0, 1.0), (0.5, 0.0), (0.0, -2.0)):
    case("Gemm", X[0], X[1], X[0, :, 0], transB=1, alpha=alpha, beta=beta)
for equation in ("...ij,...kj->...ik", "bij,bij->", "bij,bkl", "aBc,aDc->DB"):
    case("Einsum", X, X, equation=equation)
for dtype, axis in product(("u1", "i1"), (None, 1)):
    scale, zero = (np.float32([0.5, 0.1, 2]), np.array([3, 0, 9], dtype)) if axis else (np.float32(0.5), None)
    zero = np.array(3, dtype) if zero is None else zero
    case("QuantizeLinear", np.tile(SPECIAL[:-3] / 2, (3, 1)).T, scale, zero, axis=axis)
    case("DequantizeLinear", np.tile(extremes(dtype), (3, 1)).T, scale, zero, axis=axis)

choose = np.random.default_rng(0)
for seed in range(60):
    rank, groups = 1 + seed % 3 % 2 + (seed % 10 == 0), int(choose.integers(1, 3))
    x = random(seed, int(choose.integers(1, 3)), 2 * groups, *choose.integers(3, 6, rank))
    window, strides = (choose.integers(1, 4, rank).tolist() for _ in range(2))
    settings = {"kernel_shape": window, "strides": strides if seed % 4 else None}
    if mode := str(choose.choice(["", "", "VALID", "SAME_UPPER", "SAME_LOWER"])):
        settings["auto_pad"] = mode
    else:
        settings["pads"] = choose.integers(0, window * 2).tolist()
        settings["dilations"] = [2] * rank if seed % 5 == 0 else None
    ceil_mode = 1 if seed % 3 == 0 and not mode else None
    case("MaxPool", x, ceil_mode=ceil_mode, **settings)
    case("AveragePool", x, ceil_mode=ceil_mode, count_include_pad=seed % 2, **settings)
    bias = [random(seed, 2 * groups)] * (seed % 2)
    case("Conv", x, random(seed, 2 * groups, 2, *window), *bias, group=groups, **settings)
    case("ConvTranspose", x, random(seed, 2 * groups, 2, *window), *bias, group=groups, **settings)
IMAGE = random(1, 2, 4, 2, 6)
case("MaxPool", np.full((1, 1, 3, 3), -1, "i1"), kernel_shape=[2, 2], pads=[0, 0, 1, 1])
case("MaxPool", IMAGE, kernel_shape=[2, 2], results=2)
case("ConvTranspose", IMAGE, random(0, 4, 1, 3, 3), strides=[2, 2], output_shape=[4, 12])
case("ConvTranspose", IMAGE, random(0, 4, 1, 3, 3), strides=[2, 2], output_padding=[1, 0])
case("AveragePool", X, kernel_shape=[3], strides=[3], pads=[2, 1], ceil_mode=1, count_include_pad=1)
for x in (X, IMAGE, IMAGE[..., None]):
    case("GlobalAveragePool", x)
    case("GlobalMaxPool", x)
    case("InstanceNormalization", x, random(1, x.shape[1]), random(2, x.shape[1]), epsilon=0.1)
for size in (1, 3, 9):
    case("LRN", IMAGE, size=size, alpha=0.7)
for mode in (None, "CRD"):
    case("DepthToSpace", random(0, 1, 8, 2, 3), blocksize=2, mode=mode)
case("SpaceToDepth", IMAGE, blocksize=2)
for mode, scales in product(("nearest", "linear"), ([2.0, 2.0], [1.5, 2.4], [0.5, 0.7])):
    case("Upsample", IMAGE[:1, :1], scales=[1.0, 1.0, *scales], mode=mode)
    case("Resize", IMAGE[:1, :1], scales=[1.0, 1.0, *scales], mode=mode)
for placing, (mode, rounding), size in product(
    ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
    (("linear", None), ("cubic", None), ("nearest", "floor"), ("nearest", "ceil"), ("nearest", None)),
    (
        {"sizes": [1, 1, 1, 4]},
        {"sizes": [1, 1, 6, 42]},
        {"sizes": [1, 1, 4, 11]},
        {"scales": [1.0, 1.0, 2.4, 3.0]},
        {"scales": [1.0, 1.0, 1.7, 0.6]},
    ),
):
    case(
        "Resize",
        IMAGE[:1, :1],
        **size,
        mode=mode,
        nearest_mode=rounding,
        coordinate_transformation_mode=placing,
    )
case("Resize", SPECIAL.reshape(1, 1, 3, 6), sizes=[1, 1, 6, 12])
case("Resize", np.uint8(IMAGE[:1, :1] * 40 + 128), sizes=[1, 1, 3, 11], mode="linear")
