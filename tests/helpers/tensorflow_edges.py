"""TensorFlow's ops at their edges: special floats, extreme integers, ties, empty tensors and odd windows."""

from collections import defaultdict
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from frozen import ops
from support import random
from tensorflow_cases import integers, raw


class Edge(NamedTuple):
    function: Any
    arrays: list
    # An error may be 1e-5 of the element, and this share of the largest finite element, or of 100 at most.
    slack: float
    # Whether TensorFlow's result is only promised for inputs of a fixed shape.
    needs_sizes: bool


# For each family of ops, its cases by name. A family shares one graph.
EDGES = defaultdict(dict)
# The slack of an op that adds up terms, or that ONNX Runtime approximates to an absolute error.
SUMS = 1e-6


def edge(family, name, function, *arrays, slack=0, needs_sizes=False):
    arrays = [
        np.array(given, np.int32) if type(given) in (list, int) else np.asarray(given) for given in arrays
    ]
    inputs = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
    cases = EDGES[family]
    cases[f"{len(cases)}: {name} of {inputs}"] = Edge(function, arrays, slack, needs_sizes)


def op_edge(family, op, *arrays, slack=0, needs_sizes=False, **fixed):
    """The keywords are the op's attributes, and the inputs that are always constants."""
    edge(family, f"{op} {fixed}", raw(op, **fixed), *arrays, slack=slack, needs_sizes=needs_sizes)


def extremes(dtype):
    limits = np.iinfo(dtype)
    numbers = {limits.min, limits.min + 1, limits.max // 2 + 2, limits.max - 1, limits.max}
    numbers |= {-7, -2, -1, 0, 1, 2, 3, 100, 2**24 + 1, 2**31, -(2**32), 2**53 + 1, -(2**53) - 1}
    return np.array(sorted(number for number in numbers if limits.min <= number <= limits.max), dtype)


def picked(seed, dtype, *shape):
    return np.random.default_rng(seed).choice(extremes(dtype), shape)


def in_bf16(function):
    """numpy cannot feed or fetch that type in ONNX Runtime."""
    return lambda *inputs: tf.cast(function(*(tf.cast(x, tf.bfloat16) for x in inputs)), tf.float32)


inf, nan = np.inf, np.nan
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
SPECIAL = np.float32(
    [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, -0.3, 3, -7, 20, -50, 100, 1e-9, 8388609, inf, -inf, nan]
)
X, SCALAR, IMAGE = random(0, 2, 3, 4), np.float32(-1.5), random(1, 2, 3, 4, 6)
EMPTY = X[:, :0]

# Floats, element by element.
for op in """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Inv IsFinite IsInf IsNan LeakyRelu
    Log Log1p Neg OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Square Tan Tanh ZerosLike Elu Erfc Selu
""".split():  # noqa: SIM905
    for x in (SPECIAL, SCALAR, EMPTY):
        op_edge("floats", op, x, slack=SUMS * (op in ("Elu", "Erfc", "Selu", "Sigmoid")))
for op in """
    AddV2 Sub Mul RealDiv DivNoNan MulNoNan FloorDiv FloorMod Mod TruncateDiv TruncateMod Maximum Minimum Pow
    SquaredDifference Equal NotEqual Less LessEqual Greater GreaterEqual
""".split():  # noqa: SIM905
    for pair in (np.meshgrid(SPECIAL, SPECIAL), (SPECIAL, np.float32(0.5)), (EMPTY, X[0, 0])):
        op_edge("floats", op, *pair)
op_edge("floats", "ClipByValue", SPECIAL, np.float32(5), np.float32(1))
HALVES = np.float16([-1, -2.5, 1.5, 3, 100, 1e4, inf, -inf, nan])
for op in ("IsInf", "Sign", "Softplus"):
    op_edge("floats", op, HALVES, slack=1e-7)
for op in ("FloorDiv", "TruncateDiv"):
    op_edge("floats", op, HALVES[:, None], np.float16([0.1, -0.3]))
for op in ("Selu", "Softplus"):
    op_edge("floats", op, np.float64([-50, -1, 0, 0.3, 1e3, inf, -inf, nan]))
for op in ("Cos", "IsInf", "Round", "Sign", "Softsign"):
    edge("floats", f"{op} in bf16", in_bf16(raw(op)), np.float32([0, 1, -3, inf, nan]))
for op in ("Equal", "NotEqual"):
    op_edge("floats", op, X, X[0, :, 0], incompatible_shape_error=False, needs_sizes=True)
    op_edge("floats", op, X, X[0, 0], incompatible_shape_error=False)
for old, new in product((*INTEGERS[:4], "uint64"), ("int8", "int32", "uint16", "uint64", "float32", "bool")):
    op_edge("floats", "Cast", extremes(old), DstT=new)
for new in ("int8", "int64", "uint32", "bool"):
    op_edge("floats", "Cast", np.float32([0, -0.0, 0.9, -0.9, 2.5, 127]), DstT=new)
op_edge("floats", "Cast", SPECIAL, DstT="float16")
op_edge("floats", "Cast", SPECIAL, DstT="float64", Truncate=True)

# Integers, element by element.
for dtype in INTEGERS:
    x, is_long = extremes(dtype), dtype in ("int32", "int64")
    for op in ("Div", "FloorDiv", "FloorMod", "TruncateDiv", *("Mod", "TruncateMod") * is_long):
        op_edge("integers", op, x[:, None], x[x != 0])
    for op in ("AddV2", "Sub", "Mul", "Maximum", "Minimum", "Less", "Equal"):
        op_edge("integers", op, x[:, None], x)
    for op in ("Relu", "Relu6", "Square", *("Abs", "Neg", "Sign") * (dtype[0] == "i"), *("Round",) * is_long):
        op_edge("integers", op, x)
    op_edge("integers", "SelectV2", x % 2 == 0, x, x[::-1])
    op_edge("integers", "Where", x)
for dtype in ("int8", "int32", "int64"):
    x = extremes(dtype)
    op_edge("integers", "Pow", x[:, None], x[x >= 0])
    op_edge("integers", "Pow", x, y=np.array(3, dtype))
edge("integers", "a product of 1 / y", lambda y: ops.Div(x=1, y=y) * (y + 7), [1, 2, 3, -1])

# Along an axis.
for dtype in INTEGERS:
    x = picked(0, dtype, 4, 5)
    for op in ("Sum", "Mean", "Max", "Min", "Prod"):
        op_edge("reductions", op, x, axis=[0], needs_sizes=op == "Prod")
        if dtype in ("int16", "int64"):
            op_edge("reductions", op, x, axis=[-1, 0], keep_dims=True, needs_sizes=op == "Prod")
            op_edge("reductions", op, x[:, :0], axis=1)
    op_edge("reductions", "EuclideanNorm", integers(0, 4, 5, low=0, high=5, dtype=dtype), axis=1)
    op_edge("reductions", "ArgMax", x, dimension=1)
    op_edge("reductions", "TopKV2", x, k=3)
    op_edge("reductions", "Cumsum", x, -1, exclusive=True)
for op in ("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm"):
    for x, axes in ((X, []), (X, [0, -1]), (SCALAR, []), (EMPTY, [0])):
        op_edge("reductions", op, x, axes, slack=SUMS)
        op_edge("reductions", op, x, axis=np.int32(axes), keep_dims=True, slack=SUMS)
    op_edge("reductions", op, EMPTY, axis=1, needs_sizes=op == "Mean")
    op_edge("reductions", op, np.float32([[3e38, 3e38], [-inf, -inf], [inf, 1]]), axis=1)
op_edge("reductions", "Sum", picked(1, "int64", 4, 5), [1])
for op in ("ArgMax", "ArgMin"):
    op_edge("reductions", op, np.float32([[-inf, -inf, -inf], [-0.0, 0, 0], [2, 1, 2]]), dimension=-1)
    op_edge("reductions", op, EMPTY, dimension=0)
for k in (0, 1, 40):
    op_edge("reductions", "TopKV2", np.round(random(0, 3, 40)), k=k)
for op in ("Softmax", "LogSoftmax"):
    op_edge("reductions", op, np.float32([[0, -inf, 1], [-inf] * 3, [1e4, 0, -1e4]]))
    op_edge("reductions", op, EMPTY)
op_edge("reductions", "MatMul", EMPTY[0].T, EMPTY[0])
op_edge("reductions", "MatMul", picked(0, "int64", 2, 3), picked(1, "int64", 3, 4))
op_edge("reductions", "BatchMatMulV2", picked(0, "int16", 2, 2, 3), picked(1, "int16", 3, 4))


def einsum(equation, *arrays):
    edge(
        "Einsum", equation, lambda *inputs: ops.Einsum(inputs=inputs, equation=equation), *arrays, slack=SUMS
    )


for equation, *shapes in (
    ("...ij,...jk->...ik", (2, 3, 4), (4, 5)),
    ("...ij,...jk->...ik", (1, 3, 4), (6, 4, 5)),
    ("i...j,j...->...i", (3, 5, 4), (4, 2, 1)),
    ("...,...->...", (2, 1), (3,)),
    ("...ii->...i", (2, 3, 3)),
    ("i->ii", (3,)),
    ("ij,jk->kiki", (2, 3), (3, 4)),
    ("i...j->ji...j", (2, 3, 4, 5)),
    ("a1,12->2a", (2, 3), (3, 4)),
    ("ab->...ab", (2, 3)),
    (",i->i", (), (3,)),
    ("ab,bc->ac", (2, 0), (0, 3)),
):
    einsum(equation, *(random(seed, *shape) for seed, shape in enumerate(shapes)))
for dtype in ("int32", "int64"):
    einsum("ii->", picked(0, dtype, 4, 4))
    einsum("a...b,bc->...c", picked(0, dtype, 3, 2, 4), picked(1, dtype, 4, 2))

# Shapes, and parts of a tensor.
for x in (SCALAR, EMPTY, X):
    rank = x.ndim
    for op in ("Shape", "Size", "Rank", "Squeeze"):
        op_edge("shapes", op, x)
    op_edge("shapes", "ExpandDims", x, -1)
    op_edge("shapes", "Tile", x, [0, 1, 2][:rank])
    op_edge("shapes", "PadV2", x, np.ones((rank, 2), "i4"), SCALAR)
    op_edge("shapes", "ReverseV2", x, [-1, 0][:rank])
    op_edge("shapes", "ReverseV2", x, [])
    op_edge("shapes", "Slice", x, list(x.shape), [-1] * rank)
    op_edge("shapes", "BroadcastTo", x, [0, *x.shape])
    for mode in ("SYMMETRIC", "REFLECT")[: 2 if x.size else 1]:
        op_edge("shapes", "MirrorPad", x, np.int32([[1, 0], [0, 0], [2, 3]])[:rank], mode=mode)
for sizes in ([0, -1], [-1, 0, 2], [-1, 4], [4, 0]):
    op_edge("shapes", "Reshape", EMPTY, shape=sizes)
op_edge("shapes", "Squeeze", X[:1, :, :1], axis=[0, -3, 2])
op_edge("shapes", "MirrorPad", X, [[2, 2], [0, 3], [4, 1]], mode="SYMMETRIC")
edge("shapes", "ConcatV2", lambda *inputs: ops.ConcatV2(values=inputs, axis=-2), X, EMPTY)
op_edge("shapes", "SplitV", X, [0, -1, 3], axis=1, num_split=3)
for picks in ([], 0, [[1, 0]]):
    op_edge("shapes", "GatherV2", X, picks, axis=-1)
for shape in ((0,), (2, 0), (0, 2), (3,)):
    op_edge("shapes", "GatherNd", X, np.ones(shape, "i4"), needs_sizes=True)
for band in ((0, 0), (-5, 1), (3, -1)):
    op_edge("shapes", "MatrixBandPart", np.where(X > 1, inf, X), *band)
for order in ([], [2, 0, 1]):
    op_edge("shapes", "InvertPermutation", order)
for dtype in ("int16", "int32", "uint64"):
    x = picked(0, dtype, 1, 2, 4, 4)
    op_edge("shapes", "ListDiff", x.ravel(), extremes(dtype)[1::2])
    op_edge("shapes", "Pad", x, paddings=[[0, 0], [1, 0], [0, 2], [0, 0]])
    op_edge("shapes", "MatrixBandPart", x, 1, 0)
    op_edge("shapes", "DepthToSpace", x, block_size=2)
    op_edge("shapes", "SpaceToDepth", x, block_size=2)
op_edge("shapes", "ListDiff", [3, 1, 3], [])
op_edge("shapes", "Where", SPECIAL.astype("f8"))
for (old, new), dtype in product((("NHWC", "NCHW"), ("NCHW", "WHCN"), ("NCDHW", "NDHWC")), ("i4", "i8")):
    formats, rank = {"src_format": old, "dst_format": new}, len(old)
    for shape in ((rank,), (rank, 2), (rank - 2,), (rank - 2, 2)):
        op_edge("shapes", "DataFormatVecPermute", picked(0, dtype, *shape), **formats)
    for axes in (np.arange(-9, 9), -1):
        op_edge("shapes", "DataFormatDimMap", np.array(axes, dtype), **formats)

choose = np.random.default_rng(0)
PLACES = [-(2**63), -9, -4, -3, -1, 0, 1, 2, 4, 9, 2**31 - 1, 2**63 - 1]
for number in range(40):
    begin, end = choose.choice(PLACES, (2, 3))
    strides = choose.choice([1, -1, -1, 2, -2, -5, 2**31 - 1], 3)
    masks = {
        f"{name}_mask": int(choose.integers(8) & choose.integers(8)) for name in ("begin", "end", "new_axis")
    }
    masks["ellipsis_mask"] = int(choose.choice([0, 0, 1, 2, 4]))
    if number % 2:
        op_edge("StridedSlice", "StridedSlice", X, begin, end, strides, needs_sizes=True, **masks)
    else:
        op_edge("StridedSlice", "StridedSlice", X, begin=begin, end=end, strides=strides, **masks)

# Sequences.
for numbers, dtype in product(
    ([0, 0.3, 0.1], [1, 1.6, 0.1], [0, 0.6, 0.1], [-1, 1, 0.1], [5, 1, -0.7], [2, 2, 1], [0, 1, inf]),
    ("f2", "f4", "f8"),
):
    op_edge("sequences", "Range", *np.array(numbers, dtype))
op_edge("sequences", "Range", *np.float32([-1000, 1000, 0.7]))
edge("sequences", "Range in bf16", in_bf16(raw("Range")), *np.float32([-1, 2.1, 0.3]))
for numbers in ([5, -5, -3], [2**62, 2**62 + 3, 1], [0, 2**62 - 1, 2**61 - 1], [0, 5, 2**63 - 1]):
    op_edge("sequences", "Range", *np.int64(numbers))
for start, stop, count in ((0, 1, 1), (0.1, 0.7, 7), (5, -3, 50), (0, inf, 3), (1, inf, 1), (1e8, 1, 2)):
    slack = SUMS * (count > 3)
    op_edge("sequences", "LinSpace", *np.float32([start, stop]), count, slack=slack)
    op_edge("sequences", "LinSpace", *np.float32([start, stop]), num=count, slack=slack)
for depth, axis in product((0, 4), (-1, 0)):
    op_edge("sequences", "OneHot", extremes("int64"), depth, SCALAR, np.float32(-inf), axis=axis)
for sizes in ([], [2, 0]):
    op_edge("sequences", "Fill", sizes, SCALAR)

# Each value lies halfway between two steps.
for (low, high), narrow in product(((-1, 1), (0, 6), (-3, -1), (-0.1, 63.65), (0, 0)), (False, True)):
    halfway = (np.arange(-260, 260, 3) + 0.5) * np.float32((high - low or 1) / (255 - narrow))
    x, fixed = np.float32([*halfway, inf, -inf]), {"narrow_range": narrow, "slack": SUMS}
    if high > low:
        op_edge("quantization", "FakeQuantWithMinMaxArgs", x, min=low, max=high, **fixed)
    op_edge("quantization", "FakeQuantWithMinMaxVars", x, *np.float32([low, high]), **fixed)
    ranges = np.float32([[low, -1], [high, 2]])
    op_edge("quantization", "FakeQuantWithMinMaxVarsPerChannel", np.c_[x, x], *ranges, **fixed)

# Windows.
for seed in range(24):
    sizes, lengths, strides = (choose.integers(1, most, 2).tolist() for most in (8, 5, 5))
    x, kernel = random(seed, 1, *sizes, 2), random(seed, *lengths, 2, 3)
    same, window = {"padding": "SAME", "strides": [1, *strides, 1], "slack": SUMS}, [1, *lengths, 1]
    op_edge("windows", ("MaxPool", "AvgPool")[seed % 2], x - 9, ksize=window, **same)
    op_edge("windows", "Conv2D", x, filter=kernel, dilations=[1, 1 + seed % 2, 1, 1], **same)
    if seed % 3 == 0:
        op_edge("windows", "ExtractImagePatches", x, ksizes=window, rates=[1, 1, 2, 1], **same)
        small = random(seed, 1, *-(-np.array(sizes) // strides), 3)
        op_edge("windows", "Conv2DBackpropInput", small, input_sizes=x.shape, filter=kernel, **same)
STEP = {"strides": [1, 1, 1, 1], "padding": "SAME"}
for dtype in ("int8", "int32", "int64"):
    op_edge("windows", "MaxPool", picked(0, dtype, 1, 3, 4, 2), ksize=[1, 2, 3, 1], **STEP)
op_edge("windows", "MaxPool", IMAGE, ksize=[1, 1, 1, 3], strides=[1, 1, 1, 3], padding="VALID")
# The window is higher than the image. TensorFlow's kernels only agree on that for explicit paddings.
explicit = {"strides": [1, 2, 2, 1], "padding": "EXPLICIT", "explicit_paddings": [0, 0, 0, 0, 1, 0, 0, 0]}
op_edge("windows", "MaxPool", IMAGE, ksize=[1, 4, 2, 1], needs_sizes=True, **explicit)
depthwise = {"input_sizes": [2, 3, 4, 3], "filter": random(0, 2, 2, 3, 2), "slack": SUMS}
op_edge("windows", "DepthwiseConv2dNativeBackpropInput", IMAGE, **depthwise, **STEP)
edge(
    "windows",
    "Conv2D in bf16",
    in_bf16(raw("Conv2D", **STEP)),
    *(np.round(x) for x in (IMAGE, random(0, 2, 2, 6, 2))),
    needs_sizes=True,
)
for fixed in ({"beta": 0.0}, {"beta": -1.0}, {"alpha": -0.01}, {"alpha": 1e-4, "depth_radius": 2}):
    op_edge("windows", "LRN", IMAGE, **fixed)
op_edge("windows", "LRN", np.float32([[[[1e6, 1, 2, 3, 1, 2]]]]), depth_radius=1)
for is_training, share in ((False, 1.0), (True, 1.0), (True, 0.3)):
    norm = raw("FusedBatchNormV3", is_training=is_training, exponential_avg_factor=share)
    vectors = (random(seed, 6) ** 2 for seed in range(4))
    edge("windows", "FusedBatchNormV3", lambda *inputs, f=norm: f(*inputs)[:3], IMAGE, *vectors, slack=SUMS)

for op, mode, (old, new) in product(
    ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"),
    ({}, {"align_corners": True}, {"half_pixel_centers": True}),
    (((1, 3), [4, 1]), ((14, 2), [46, 2]), ((6, 9), [3, 4])),
):
    op_edge("images", op, random(0, 1, *old, 1), new, slack=1e-5, **mode)
op_edge("images", "ResizeNearestNeighbor", SPECIAL.reshape(1, 3, 7, 1), size=[6, 14])
for x, block, margins in ((IMAGE[:0], [3, 2], 0), (IMAGE[:, :0], [2], 1), (IMAGE, [1, 2, 2], 1)):
    margins = np.full((len(block), 2), margins, "i4")
    op_edge("images", "SpaceToBatchND", x, block_shape=block, paddings=margins)
op_edge("images", "BatchToSpaceND", IMAGE, block_shape=[2], crops=[[3, 3]])

for count, factor in product((3, 400), (0, 1e30, inf)):
    kernel, factors = random(0, 4, count) * 1e10, np.float32([factor] + [2] * (count - 1))
    edge(
        "factors",
        f"{factor} after MatMul",
        lambda x, k=kernel, f=factors: ops.MatMul(a=x, b=k) * f,
        X[0] / 1e10,
        slack=SUMS,
    )
edge("factors", "Merge", lambda x: ops.Merge(inputs=ops.Switch(data=x, pred=True)), X)
