"""For each TensorFlow op: functions that use it, each with its inputs."""

from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf
from frozen import ops
from support import random

CASES = {}


def case(name, function, *arrays):
    assert name not in CASES
    CASES[name] = function, [np.asarray(array) for array in arrays]


def integers(seed, *shape, low=-9, high=10, dtype=np.int32):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def raw(op, **attributes):
    """The op itself, with its inputs in order."""
    function = getattr(ops, op)
    names = [name for name in function.__signature__.parameters if name not in attributes]
    return lambda *inputs: function(**dict(zip(names, inputs, strict=False)), **attributes)


X, Y = random(0, 2, 5, 7, 3), random(1, 2, 5, 7, 3)
IMAGE, VOLUME = random(2, 2, 11, 14, 4), random(3, 2, 5, 6, 7, 3)
WHOLE, DIVISORS = integers(4, 2, 5, 7, 3), integers(5, 7, 1, low=1) * np.int32([1, -1, 1])
SPECIAL = np.float32([[0, -0.0, 1e-9, -1e-9, np.inf, -np.inf, np.nan, 0.5, 1.5, 2.5, -2.5]])

for op in """
    Abs Asinh Atan Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv Neg Reciprocal Relu Rint Round Selu Sigmoid
    Sign Sin Sinh Softplus Softsign Square Tan Tanh Softmax LogSoftmax ZerosLike OnesLike Shape Size Rank
""".split():  # noqa: SIM905
    case(op, raw(op), X)
for op in ("Acos", "Asin", "Atanh", "Log1p"):
    case(op, raw(op), np.tanh(X))
for op in ("Acosh", "Log", "Rsqrt", "Sqrt"):
    case(op, raw(op), 1 + np.abs(X))
for op in ("IsNan", "IsInf", "IsFinite", "Round", "Expm1", "Log1p"):
    case(f"{op} special", raw(op), SPECIAL)
for op in ("Expm1", "Log1p"):
    case(f"{op} tiny", raw(op), X * 1e-7)
for op in ("Abs", "Neg", "Sign", "Square", "Relu", "Relu6", "ZerosLike"):
    case(f"{op} int32", raw(op), WHOLE)
case("Relu6", raw("Relu6"), 5 * X)
case("LeakyRelu", lambda x: (tf.nn.leaky_relu(x), tf.nn.leaky_relu(x, 1.5)), X)
for op in ("Add", "AddV2", "Sub", "Mul", "Div", "Maximum", "Minimum", "FloorDiv", "FloorMod", "Mod"):
    case(op, raw(op), X, Y[0, 0, :, :1])
    case(f"{op} int32", raw(op), WHOLE, DIVISORS)
for op in ("RealDiv", "SquaredDifference", "TruncateMod"):
    case(op, raw(op), X[0, 0, 0], Y)
case("TruncateDiv", raw("TruncateDiv"), WHOLE, DIVISORS)
case("Pow", raw("Pow"), np.abs(X), Y)
case("Pow int32", raw("Pow"), WHOLE, np.int32(3))
for op in ("DivNoNan", "MulNoNan"):
    case(op, raw(op), X, np.round(Y))
for op in ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"):
    case(op, raw(op), np.round(X), np.round(Y[0]))
    case(f"{op} int32", raw(op), WHOLE, DIVISORS)
for op in ("LogicalAnd", "LogicalOr", "Equal"):
    case(f"{op} bool", raw(op), X > 0, Y[0] > 0)
case("LogicalNot", raw("LogicalNot"), X > 0)
case("AddN", lambda x, y: tf.add_n([x, y, x]), X, Y)
case("ClipByValue", raw("ClipByValue"), X, np.float32(-0.5), np.float32(0.7))
case("Select", raw("Select"), X > 0, X, Y)
case("Select rows", raw("Select"), [True, False], X, Y)
case("SelectV2", raw("SelectV2"), X[0, 0, 0] > 0, X, Y[0])
case("SelectV2 bool", raw("SelectV2"), X > 0, X > 1, Y > 0)
case(
    "Cast", lambda x: [tf.cast(x, to) for to in (tf.int32, tf.int64, tf.bool, tf.float16, tf.float64)], 9 * X
)
case("Cast integers", lambda x: [tf.cast(x, to) for to in (tf.float32, tf.bool, tf.uint8)], WHOLE)
case("BiasAdd", raw("BiasAdd"), X, Y[0, 0, 0])
case("BiasAdd NCHW", raw("BiasAdd", data_format="NCHW"), X, Y[0, :, 0, 0])
case("BiasAddV1", raw("BiasAddV1"), X[0], Y[0, 0, 0])
case("FakeQuant", raw("FakeQuantWithMinMaxArgs", min=-1.3, max=2.1, num_bits=5, narrow_range=True), X)
case("FakeQuant vars", raw("FakeQuantWithMinMaxVars", min=0.2, max=2.0), X)
case("FakeQuant channels", raw("FakeQuantWithMinMaxVarsPerChannel", min=[-1, -2, 0], max=[1, 0.5, 3]), X)


def dequantized(stored, kind, x, **attributes):
    return x + ops.Dequantize(input=tf.constant(stored, kind), **attributes)


for mode, kind, size in product(("MIN_COMBINED", "MIN_FIRST", "SCALED"), (tf.quint8, tf.qint8), (5, 50)):
    stored = integers(6, size, size, low=0, high=256, dtype=kind.name[1:])
    function = partial(dequantized, stored, kind, min_range=-1.37, max_range=2.11, mode=mode)
    case(f"Dequantize {mode} {kind.name} {size}", function, random(0, size))
for size in (5, 50):
    ranges = {"min_range": -np.abs(random(1, size)), "max_range": np.abs(random(2, size))}
    stored = integers(6, 3, size, size, low=-127, high=128, dtype=np.int8)
    function = partial(dequantized, stored, tf.qint8, **ranges, mode="SCALED", axis=1, narrow_range=True)
    case(f"Dequantize channels {size}", function, random(0, size))

# Convolutions and pooling.
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 1, 0, 1, 0, 0]}
for padding, strides, dilations in product(("SAME", "VALID"), ((1, 1), (2, 3)), ((1, 1), (2, 3))):
    name = f"{padding} {strides} {dilations}"
    window = {"padding": padding, "strides": [1, *strides, 1]}
    kernel = random(7, 3, 4, 4, 30)
    if (1, 1) in (strides, dilations):
        case(f"Conv2D {name}", raw("Conv2D", filter=kernel, dilations=[1, *dilations, 1], **window), IMAGE)
    if strides == (1, 1):
        options = {"padding": padding, "dilations": dilations}
        case(f"atrous {name}", partial(tf.nn.convolution, filters=kernel, **options), IMAGE)
        depthwise = partial(tf.nn.depthwise_conv2d, filter=kernel, strides=[1] * 4, **options)
        case(f"atrous depthwise {name}", depthwise, IMAGE)
    if dilations == (1, 1):
        for op in ("MaxPool", "AvgPool", "MaxPoolV2"):
            case(f"{op} {name}", raw(op, ksize=[1, 3, 4, 1], **window), IMAGE)
        square = {"padding": padding, "strides": [1, strides[0], strides[0], 1]}
        case(f"depthwise {name}", raw("DepthwiseConv2dNative", filter=kernel[..., :2], **square), IMAGE)
        for op, attributes in (("Conv2D", window), ("DepthwiseConv2dNative", square)):
            forward = raw(op, filter=kernel, **attributes)
            backward = raw(f"{op}BackpropInput", filter=kernel, **attributes)
            case(f"{op}BackpropInput {name}", lambda x, f=forward, b=backward: b(tf.shape(x), f(x)), IMAGE)
        cube = {"padding": padding, "strides": [1, *strides, 2, 1]}
        forward = raw("Conv3D", filter=random(8, 2, 3, 4, 3, 2), **cube)
        backward = raw("Conv3DBackpropInputV2", filter=random(8, 2, 3, 4, 3, 2), **cube)
        case(f"Conv3D {name}", lambda x, f=forward, b=backward: (f(x), b(tf.shape(x), f(x))), VOLUME)
        for op in ("MaxPool3D", "AvgPool3D"):
            case(f"{op} {name}", raw(op, ksize=[1, 2, 3, 3, 1], **cube), VOLUME)
STEPS = {"strides": [1, 2, 3, 1]}
case("Conv2D explicit", raw("Conv2D", filter=random(7, 3, 4, 4, 5), **STEPS, **EXPLICIT), IMAGE)
case("Conv2D groups", raw("Conv2D", filter=random(7, 3, 2, 2, 6), padding="SAME", **STEPS), IMAGE)
case("Conv2D pointwise", raw("Conv2D", filter=random(7, 1, 1, 4, 300), padding="SAME", **STEPS), IMAGE)
case("Conv2D short", raw("Conv2D", filter=random(7, 2, 2, 4, 3), padding="SAME", strides=[1, 4, 5, 1]), IMAGE)
case("Conv2D computed filter", raw("Conv2D", padding="SAME", **STEPS), IMAGE, random(7, 3, 4, 4, 5))
case("MaxPool explicit", raw("MaxPool", ksize=[1, 3, 2, 1], **STEPS, **EXPLICIT), IMAGE - 9)
case("MaxPool short", raw("MaxPool", ksize=[1, 2, 2, 1], strides=[1, 4, 3, 1], padding="SAME"), IMAGE)
case("AvgPool wide", raw("AvgPool", ksize=[1, 7, 9, 1], padding="SAME", **STEPS), X)
case("Conv1D", partial(tf.nn.conv1d, filters=random(7, 3, 4, 5), stride=2, padding="SAME"), IMAGE[0])
case("atrous 1-D", partial(tf.nn.convolution, filters=random(7, 3, 4, 5), dilations=[3]), IMAGE[0])
for name, attributes, sizes in (
    ("explicit", EXPLICIT, [2, 10, 20, 5]),
    ("short", {"padding": "SAME"}, [2, 9, 21, 5]),
    ("spatial sizes", {"padding": "SAME"}, [10, 19]),
    ("groups", {"padding": "SAME"}, [2, 10, 19, 15]),
):
    kernel = random(7, *{"short": (1, 2), "explicit": (4, 3)}.get(name, (3, 4)), 5, 3)
    function = raw("Conv2DBackpropInput", input_sizes=sizes, filter=kernel, **STEPS, **attributes)
    case(f"Conv2DBackpropInput {name}", function, X)
case("LRN", raw("LRN", depth_radius=1, bias=2.0, alpha=0.3, beta=0.75), IMAGE)
case("LRN defaults", raw("LRN"), IMAGE)
NORM = {"scale": random(1, 4), "offset": random(2, 4), "mean": random(3, 4), "variance": random(4, 4) ** 2}
for op, is_training in product(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), (False, True)):
    function = raw(op, **NORM, epsilon=1e-2, is_training=is_training)
    case(f"{op} {is_training}", lambda x, f=function: f(x)[0], IMAGE)
    function = raw(op, **NORM, is_training=is_training, data_format="NCHW")
    case(f"{op} {is_training} NCHW", lambda x, f=function: f(x)[0], random(0, 2, 4, 3, 5))

# Products and reductions.
for first, second in product((False, True), repeat=2):
    a, b = random(1, 2, *(5, 7)[:: -1 if first else 1]), random(2, 2, *(7, 3)[:: -1 if second else 1])
    case(f"MatMul {first} {second}", raw("MatMul", transpose_a=first, transpose_b=second), a[0], b[0])
    case(f"BatchMatMul {first} {second}", raw("BatchMatMul", adj_x=first, adj_y=second), a, b)
    case(f"BatchMatMulV2 {first} {second}", raw("BatchMatMulV2", adj_x=first, adj_y=second), a, b[0])
case("BatchMatMulV3", raw("BatchMatMulV3", Tout=tf.float32), X, random(1, 3, 4))
case("MatMul int32", raw("MatMul", transpose_b=True), WHOLE[0, 0], DIVISORS)
case("Einsum", lambda x, y: tf.einsum("abcd,aecd->acbe", x, y), X, Y)
case("Einsum ellipsis", lambda x, y: tf.einsum("...d,ed->...e", x, y), X, Y[0, 0])
for op, keep_dims in product(("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm", "All", "Any"), (0, 1)):
    functions = [raw(op, axis=axis, keep_dims=bool(keep_dims)) for axis in (-1, [1, 2], [3, 0, 1, 2], [2])]
    functions += [raw(op, axis=np.int32([]))] * (op != "EuclideanNorm")
    case(f"{op} {keep_dims}", lambda x, fs=functions: [f(x) for f in fs], X > 0 if op[0] == "A" else X)
for op in ("Sum", "Mean", "Prod", "Max"):
    case(f"{op} int32", raw(op, axis=3), WHOLE)
case("Sum of computed axes", lambda x, axes: tf.reduce_sum(x, axes), X, np.int32([1, -1]))
for op in ("ArgMax", "ArgMin"):
    case(op, raw(op, dimension=-2), np.round(X))
    case(f"{op} int32", raw(op, dimension=1, output_type=tf.int32), WHOLE)
case("Cumsum", lambda x: (tf.cumsum(x, 1), tf.cumsum(x, -1, exclusive=True, reverse=True)), X)
case("TopKV2", raw("TopKV2", k=2), np.round(X))

# Arrays.
case("ShapeN", lambda x, y: tf.shape_n([x, y], tf.int64), X, IMAGE)
case("Reshape", lambda x: [tf.reshape(x, sizes) for sizes in ([-1], [2, -1, 3], [7, 30], X.shape)], X)
case("Reshape computed", lambda x: tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1] * tf.shape(x)[2], -1]), X)
case("Reshape empty", lambda x: tf.reshape(x[:, :0], [0, 4]), X)
case("Transpose", lambda x: (tf.transpose(x, [2, 0, 3, 1]), tf.transpose(x)), X)
case("ConjugateTranspose", raw("ConjugateTranspose", perm=[1, 0, 2, 3]), X)
case("Squeeze", lambda x: (tf.squeeze(x), tf.squeeze(x, [-2]), tf.squeeze(x, [0, 2])), X[:1, :, :1])
case("ExpandDims", lambda x: [tf.expand_dims(x, axis) for axis in (0, 1, 2, 4, -1, -2)], X)
case("ConcatV2", lambda x, y: [tf.concat([x, y, x], axis) for axis in (0, 2, -1)], X, Y)
case("Concat", lambda x, y: ops.Concat(concat_dim=1, values=[x, y[:, :0], y]), X, Y)
case("Pack", lambda x, y: [tf.stack([x, y], axis) for axis in (0, 2, -1)], X, Y)
case("Unpack", lambda x: (tf.unstack(x, 5, 1), tf.unstack(x, 3, -1), tf.unstack(x[:1], 1)), X)
case("Split", lambda x: (tf.split(x, 2, -2), tf.split(x, 1, 1), tf.split(x, 4, 3)), IMAGE)
case("SplitV", lambda x: (tf.split(x, [2, -1, 1], 2), tf.split(x, [1, 2], -1)), X)
case("Tile", raw("Tile", multiples=[1, 2, 1, 3]), X)
PADDINGS = [[0, 0], [2, 1], [0, 3], [1, 0]]
case("Pad", raw("Pad", paddings=PADDINGS), X)
case("Pad computed", raw("Pad"), X, np.int32(PADDINGS))
case("PadV2", raw("PadV2", paddings=PADDINGS, constant_values=-2.5), X)
for mode in ("REFLECT", "SYMMETRIC"):
    case(f"MirrorPad {mode}", raw("MirrorPad", paddings=PADDINGS, mode=mode), X)
case("Fill", lambda x, y: (tf.fill(tf.shape(x), y), x[0, 0, 0, 0] + tf.fill([40, 50], 0.5)), X, np.int32(7))
case("BroadcastTo", lambda x, y: tf.broadcast_to(y, tf.shape(x)), X, Y[0, :, :1])
case(
    "BroadcastArgs",
    lambda x, y: [
        tf.broadcast_to(y, tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y))),
        ops.BroadcastArgs(s0=tf.shape(y, tf.int64), s1=tf.constant([2, 1, 1, 0], tf.int64)),
        ops.BroadcastArgs(s0=tf.shape(x), s1=tf.constant([], tf.int32)),
    ],
    X[:, :1],
    Y[0, :, :, :1],
)
case("Range", lambda x: (tf.range(tf.shape(x)[2]), tf.range(x[0, 0, 0, 0], -3, -0.7)), X)
for axis in (-1, 0, 2, 4):
    case(f"OneHot {axis}", raw("OneHot", depth=6, on_value=2.0, off_value=-1.0, axis=axis), WHOLE)
case("MatrixBandPart", lambda x: [tf.linalg.band_part(x, *band) for band in ((-1, 0), (1, 2), (0, -1))], X)
case("Slice", raw("Slice", begin=[0, 1, 2, 0], size=[-1, 3, -1, 2]), X)
case("Slice computed", raw("Slice"), X, np.int32([1, 1, 2, 0]), np.int32([-1, 3, -1, 2]))
for index, where in enumerate(
    (
        np.s_[1],
        np.s_[-1, :, -2],
        np.s_[:, 1:4, ::2],
        np.s_[..., ::-1],
        np.s_[None, 1, ..., None, -1],
        np.s_[:, None, 4:0:-2, ..., 1:, None],
        np.s_[:, -100:100, 100:-100:-3],
        np.s_[:, 3:1],
        np.s_[:, -100::-1],
        np.s_[:, :-1:-1, 100::-1],
        np.s_[1, 2, 3, 0],
        np.s_[...],
    )
):
    case(f"StridedSlice {index}", lambda x, where=where: x[where], X)
case("StridedSlice computed", lambda x, at: (x[:, at], x[:, :at], x[..., at:, 0]), X, np.int32(-1))
case("ReverseV2", raw("ReverseV2", axis=[1, -1]), X)
PICKS = integers(9, 2, 4, low=0, high=2)
case("Gather", raw("Gather"), X, PICKS)
case("GatherV2", lambda x, at: [tf.gather(x, at, axis=axis) for axis in (1, -1)], X, PICKS)
case(
    "GatherV2 batches", lambda x, at: [tf.gather(x, at, axis=axis, batch_dims=1) for axis in (1, 3)], X, PICKS
)
case("GatherV2 of weights", lambda at: tf.gather(random(0, 40, 50), at), PICKS)
case("GatherNd", raw("GatherNd"), X, PICKS.reshape(4, 2))

# Images.
for op, mode, size in product(
    ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"),
    ({}, {"align_corners": True}, {"half_pixel_centers": True}),
    ([22, 42], [7, 19], [1, 5]),
):
    case(f"{op} {' '.join(mode)} {size}", raw(op, size=size, **mode), IMAGE)
case("ResizeBilinear computed", lambda x: ops.ResizeBilinear(images=x, size=tf.shape(x)[1:3] * 2), WHOLE)
case("ResizeNearestNeighbor int32", raw("ResizeNearestNeighbor", size=[10, 14]), WHOLE)
# One image, since TensorFlow's fused kernel takes the rows of the first for all.
for mode, padding in product(("REFLECT", "SYMMETRIC"), ("SAME", "VALID")):
    fused = {"paddings": [[0, 0], [2, 1], [0, 3], [0, 0]], "filter": random(7, 3, 4, 4, 30)}
    fused |= {"mode": mode, "strides": [1, 2, 3, 1], "padding": padding}
    case(f"FusedPadConv2D {mode} {padding}", raw("FusedPadConv2D", **fused), IMAGE[:1])
    for corners in (False, True):
        function = raw("FusedResizeAndPadConv2D", size=[17, 9], resize_align_corners=corners, **fused)
        case(f"FusedResizeAndPadConv2D {mode} {padding} {corners}", function, IMAGE[:1])
case("DepthToSpace", raw("DepthToSpace", block_size=2), random(0, 2, 3, 5, 12))
case("SpaceToDepth", raw("SpaceToDepth", block_size=3), random(0, 2, 6, 9, 2))
case("SpaceToBatchND", raw("SpaceToBatchND", block_shape=[2, 3], paddings=[[1, 0], [0, 2]]), X)
case("SpaceToBatchND 1-D", raw("SpaceToBatchND", block_shape=[3], paddings=[[1, 0]]), X)
case("SpaceToBatch", raw("SpaceToBatch", block_size=2, paddings=[[1, 0], [0, 1]]), X)
case(
    "BatchToSpaceND",
    raw("BatchToSpaceND", block_shape=[2, 3], crops=[[1, 0], [0, 2]]),
    random(0, 12, 3, 2, 2),
)
case("BatchToSpace", raw("BatchToSpace", block_size=2, crops=[[1, 0], [0, 2]]), random(0, 8, 3, 2, 2))
for padding, strides, rates in (("SAME", 1, 2), ("VALID", 2, 1), ("VALID", 3, 2)):
    window = {"ksizes": [1, 2, 3, 1], "strides": [1, strides, 1, 1], "rates": [1, 1, rates, 1]}
    case(
        f"ExtractImagePatches {padding} {strides}",
        raw("ExtractImagePatches", padding=padding, **window),
        IMAGE,
    )

case("Where", raw("Where"), X > 0)
case("ListDiff", lambda x: [x + part for part in ops.ListDiff(x=[5, 1, 7, 2], y=[1])], WHOLE)
case("InvertPermutation", lambda x: x + ops.InvertPermutation(x=[2, 0, 1]), WHOLE)
case("DataFormatVecPermute", lambda x: tf.reshape(x, ops.DataFormatVecPermute(x=tf.shape(x))), X)
case("DataFormatDimMap", lambda x: tf.reduce_sum(x, ops.DataFormatDimMap(x=[1, -1])), X)
case("LinSpace", raw("LinSpace", num=5), np.float32(-1), np.float32(2))
case("Any of nothing", lambda x: [tf.reduce_any(x[:, :0], 1), tf.reduce_all(x[:, :0], 1)], X > 0)
case("StridedSlice to the largest int32", lambda x: x[3 : 2**31 - 1 : -1], X[0])
case(
    "Conv2D short and wide",
    raw("Conv2D", filter=random(7, 1, 3, 4, 5), strides=[1, 2, 2, 1], padding="SAME"),
    IMAGE[:, 1:],
)
