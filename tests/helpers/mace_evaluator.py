"""A small evaluator of MACE's graphs. Like the files, it has every image in NHWC."""

from functools import reduce
from math import prod

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streampack.formats.mace.mace_pb2 import MultiNet

DTYPES = {
    1: np.float32,
    2: np.uint8,
    3: np.float16,
    4: np.int32,
    5: np.float16,
    6: ml_dtypes.bfloat16,
    8: np.int8,
}
UINT8, INT32 = 2, 4
ARITHMETIC = {
    0: np.add,
    1: np.subtract,
    2: np.multiply,
    3: np.divide,
    4: np.minimum,
    5: np.maximum,
    6: lambda x, _: -x,
    7: lambda x, _: np.abs(x),
    9: np.power,
    11: lambda x, y: np.floor(x / y),
}


def load(path):
    """The only net, and its tensors as they are stored."""
    (net,) = MultiNet.FromString(path.read_bytes()).net_def
    return net, weights(net, path.with_suffix(".data").read_bytes())


def weights(net, data):
    return {
        tensor.name: np.frombuffer(
            data, DTYPES[tensor.data_type], tensor.data_size, net.data_offset + tensor.offset
        ).reshape(tensor.dims)
        for tensor in net.tensors
        if tensor.data_size
    }


def arguments(owner):
    values = {argument.name: [value for _, value in argument.ListFields()][-1] for argument in owner.arg}
    return {
        name: value.decode() if isinstance(value, bytes) else value if np.isscalar(value) else list(value)
        for name, value in values.items()
    }


def snapped(x, low, high):
    """To the nearest of 256 values, of which one is 0."""
    scale = (max(high, 0) - min(low, 0)) / 255 or 1
    zero = round(-min(low, 0) / scale)
    return ((np.rint(x / scale) + zero).clip(0, 255) - zero) * scale


def windows(x, kernel, strides, totals, fill=0.0, dilations=(1, 1), extra=(0, 0)):
    pads = [(total // 2, total - total // 2 + more) for total, more in zip(totals, extra, strict=True)]
    x = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    found = sliding_window_view(x, (np.array(kernel) - 1) * dilations + 1, (1, 2))
    return found[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]


def padding_of(x, kernel, given):
    if "padding_values" in given:
        return given["padding_values"]
    sizes, strides = np.array(x.shape[1:3]), np.array(given["strides"])
    spans = (np.array(kernel) - 1) * given.get("dilations", 1) + 1
    return np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0) * given["padding"]


def convolve(given, x, filters, bias=0, *, axes):
    kernel = [filters.shape[axes.index(axis)] for axis in "hw"]
    found = windows(
        x, kernel, given["strides"], padding_of(x, kernel, given), 0, given.get("dilations", (1, 1))
    )
    result = np.einsum(f"nyxchw,{axes}->nyx{'cm' if 'm' in axes else 'o'}", found, filters, optimize=True)
    return activate(given, result.reshape(*result.shape[:3], -1) + bias)


def deconvolve(given, x, filters, bias=0):
    kernel, strides, totals = filters.shape[2:], given["strides"], given["padding_values"]
    sizes = (np.array(x.shape[1:3]) - 1) * strides + kernel
    whole = np.zeros((len(x), *sizes, len(filters)))
    for h, w in np.ndindex(kernel):
        whole[:, h :: strides[0], w :: strides[1]][:, : x.shape[1], : x.shape[2]] += x @ filters[:, :, h, w].T
    rows, columns = (
        slice(total // 2, total // 2 + size - total) for total, size in zip(totals, sizes, strict=True)
    )
    return activate(given, whole[:, rows, columns] + bias)


def pool(given, x):
    kernel, rounds_up = given["kernels"], "padding_values" in given and given.get("round_mode", 1)
    extra = (np.array(given["strides"]) - 1) * rounds_up
    found = windows(x, kernel, given["strides"], padding_of(x, kernel, given), np.nan, extra=extra)
    return {1: np.nanmean, 2: np.nanmax}[given["pooling_type"]](found, (4, 5))


def activate(given, x, slopes=None):
    factor = given.get("activation_coefficient", slopes)
    return {
        "NOOP": lambda: x,
        "RELU": lambda: x.clip(0),
        "RELUX": lambda: x.clip(0, given["max_limit"]),
        "LEAKYRELU": lambda: np.where(x < 0, x * factor, x),
        "PRELU": lambda: np.where(x < 0, x * factor, x),
        "ELU": lambda: np.where(x < 0, np.expm1(x) * factor, x),
        "TANH": lambda: np.tanh(x),
        "SIGMOID": lambda: 1 / (1 + np.exp(-x)),
        "HARDSIGMOID": lambda: (x * given["hardsigmoid_alpha"] + given["hardsigmoid_beta"]).clip(0, 1),
    }[given.get("activation", "NOOP")]()


def eltwise(given, *inputs):
    if given["type"] == 12:
        return inputs[0].clip(*given["coeff"])
    if len(inputs) == 1:
        inputs = (*inputs, given.get("scalar_input", 1))[:: 1 if given.get("scalar_input_index", 1) else -1]
    return ARITHMETIC[given["type"]](*inputs)


def matmul(given, a, b, bias=0):
    a, b = (x.swapaxes(-1, -2) if given[f"transpose_{side}"] else x for x, side in ((a, "a"), (b, "b")))
    return a @ b + bias


def softmax(given, x):
    """As in the runtime, the logarithm is taken of probabilities in f32."""
    powers = np.exp(x - x.max(-1, keepdims=True)).astype(np.float32)
    shares = powers / powers.sum(-1, keepdims=True)
    return np.log(shares) if given.get("use_log") else shares


def gather(given, x, indexes):
    assert indexes.dtype == np.int32
    assert indexes.min() >= 0  # The runtime would read outside the table.
    return x.take(indexes, given["axis"])


def batch_norm(given, x, scale, offset):
    assert (x.ndim, scale.ndim, offset.ndim) == (4, 1, 1)
    return activate(given, x * scale + offset)


def reshape(given, x, _=None):
    if x.ndim == 4 and given["data_format"] == 2:
        x = x.transpose(0, 3, 1, 2)
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(given["dim"])])


def pad(given, x):
    pairs = np.reshape(given["paddings"], (4, 2))
    if given.get("pad_type"):
        return np.pad(x, pairs, {1: "reflect", 2: "symmetric"}[given["pad_type"]])
    return np.pad(x, pairs, constant_values=given["constant_value"])


def resize(given, x, is_linear):
    for axis, new in enumerate(given["size"], 1):
        old, pixels, mode = (
            x.shape[axis],
            np.arange(new, dtype=np.float32),
            given.get("coordinate_transformation_mode"),
        )
        scale = np.float32((old - 1) / (new - 1) if given["align_corners"] and new > 1 else old / new)
        places = (((pixels + 0.5) * scale - 0.5) * (mode == 1 or new > 1) if mode else pixels * scale).clip(
            0, old - 1
        )
        below, shares = places.astype(int), (places % 1 * is_linear).reshape(-1, *[1] * (3 - axis))
        x = x.take(below, axis) * (1 - shares) + x.take(np.minimum(below + 1, old - 1), axis) * shares
    return x


def depth_to_space(given, x):
    (n, h, w, _), size = x.shape, given["block_size"]
    if given.get("mode") == "CRD":
        return (
            x.reshape(n, h, w, -1, size, size).transpose(0, 1, 4, 2, 5, 3).reshape(n, h * size, w * size, -1)
        )
    return x.reshape(n, h, w, size, size, -1).swapaxes(2, 3).reshape(n, h * size, w * size, -1)


def space_to_depth(given, x):
    (n, h, w, _), size = x.shape, given["block_size"]
    return (
        x.reshape(n, h // size, size, w // size, size, -1).swapaxes(2, 3).reshape(n, h // size, w // size, -1)
    )


OPS = {
    "Activation": activate,
    "AddN": lambda _, *inputs: reduce(np.add, inputs),
    "BatchNorm": batch_norm,
    "BiasAdd": lambda _, x, bias: x + bias,
    "Concat": lambda given, *inputs: np.concatenate(inputs, given["axis"]),
    "Conv2D": lambda given, *inputs: convolve(given, *inputs, axes="ohwc" if given["T"] == UINT8 else "ochw"),
    "Deconv2D": deconvolve,
    "DepthToSpace": depth_to_space,
    "DepthwiseConv2d": lambda given, *inputs: convolve(
        given, *inputs, axes="hwcm" if given["T"] == UINT8 else "mchw"
    ),
    "Dequantize": lambda _, x: x,
    "Eltwise": eltwise,
    "FullyConnected": lambda given, *inputs: convolve(
        given | {"padding": 0, "strides": (1, 1)}, *inputs, axes="ochw"
    ),
    "Gather": gather,
    "MatMul": matmul,
    "Pad": pad,
    "Pooling": pool,
    "Quantize": lambda _, x: x,
    "Reduce": lambda given, x: (np.mean, np.min, np.max, np.prod, np.sum)[given["reduce_type"]](
        x, tuple(given["axis"]), keepdims=bool(given["keepdims"])
    ),
    "Reshape": reshape,
    "ResizeBilinear": lambda given, x: resize(given, x, True),
    "ResizeNearestNeighbor": lambda given, x: resize(given, x, False),
    "Softmax": softmax,
    "SpaceToDepth": space_to_depth,
    "StridedSlice": lambda _, x, *parts: x[tuple(map(slice, *parts))],
    "Transpose": lambda given, x: x.transpose(given["dims"]),
}


def evaluate(path, feeds):
    """The outputs, with the shapes that the net declares."""
    net, values = load(path)
    for tensor in net.tensors:
        if tensor.quantized:
            values[tensor.name] = (values[tensor.name].astype(float) - tensor.zero_point) * tensor.scale
        elif tensor.data_type != 4:
            values[tensor.name] = values[tensor.name].astype(np.float32)
    for end in net.input_info:
        values[end.name] = np.reshape(feeds[end.name], end.dims).astype(
            np.int32 if end.data_type == INT32 else np.float32
        )
    outputs = {end.name for end in net.output_info}
    for op in net.op:
        given = arguments(op)
        # The runtime would let later ops overwrite such outputs.
        assert not outputs & {*op.input}
        assert op == net.op[-1] or op.type != "Reshape" or op.output[0] not in outputs
        if given["T"] == UINT8:  # only the output's range clips
            given.pop("activation", None)
        with np.errstate(all="ignore"):
            result = np.atleast_1d(OPS[op.type](given, *(values[name] for name in op.input)))
        assert result.ndim <= 4 or op.type not in ("Reduce", "StridedSlice", "Transpose")
        result = result.astype(np.int32) if given["T"] == INT32 else result
        assert result.shape == tuple(op.output_shape[0].dims), op
        if given.get("find_range_every_time"):
            result = snapped(result, result.min(), result.max())
        elif op.quantize_info and op.type not in ("Pad", "Pooling", "Reduce", "Transpose"):
            result = snapped(result, op.quantize_info[0].minval, op.quantize_info[0].maxval)
        values[op.output[0]] = result
    assert all(values[end.name].size == prod(end.dims) for end in net.output_info)
    return [values[end.name].reshape(end.dims) for end in net.output_info]


def run_as_source(path, feeds, is_onnx):
    """With images in the source's own layout."""
    if not is_onnx:
        return evaluate(path, feeds)
    feeds = {name: x.transpose(0, 2, 3, 1) if x.ndim == 4 else x for name, x in feeds.items()}
    return [y.transpose(0, 3, 1, 2) if y.ndim == 4 else y for y in evaluate(path, feeds)]


def error(found, expected):
    """Over the largest expected magnitude."""
    expected = np.array(expected, float, ndmin=1)
    assert found.shape == expected.shape
    finite = np.isfinite(expected)
    return np.abs(found[finite] - expected[finite]).max(initial=0) / (
        np.abs(expected[finite]).max(initial=0) or 1
    )
