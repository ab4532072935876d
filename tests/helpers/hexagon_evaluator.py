"""An evaluator of graphs for the Hexagon DSP. Like the DSP, it reads numbers and ports, and no arguments."""

import mace_evaluator as plain
import numpy as np
from mace_evaluator import snapped


def real(x, low, high):
    """Results are kept as the values that they stand for. Constants are integers."""
    if x.dtype == np.uint8:
        return low.item() + x * ((high.item() - low.item()) / 255)
    return x * (high.item() / 2**31) if x.dtype == np.int32 else x


def within(x, low=None, high=None):
    low, high = (min(x.min(), 0), max(x.max(), 0)) if low is None else (low.item(), high.item())
    return [snapped(x, low, high), np.array(low), np.array(high)]


def wide(x):
    return [x, np.array(x.min()), np.array(x.max())]


def window(padding, strides, kernel):
    given = {"strides": strides.shape[1:3]}
    return given | (
        {"padding_values": np.array(kernel) - 1, "round_mode": 0}
        if padding == 5
        else {"padding": {1: 1, 2: 0}[padding]}
    )


def convolved(padding, x, w, _x_low, _x_high, low, high, strides, axes="hwco"):
    return plain.convolve(window(padding, strides, w.shape[:2]), x, real(w, low, high), axes=axes)


def supernode(axes):
    return lambda padding, *inputs: within(
        convolved(padding, *inputs[:7], axes) + real(*inputs[7:10]), *inputs[10:]
    )


def binary(function, finish=within):
    return lambda _, a, b, *ends: finish(function(real(a, *ends[:2]), real(b, *ends[2:4])), *ends[4:])


def pooling(kind):
    def pool(padding, x, low, high, sizes, strides):
        kernel = sizes.shape[1:3]
        return within(
            plain.pool(window(padding, strides, kernel) | {"kernels": kernel, "pooling_type": kind}, x),
            low,
            high,
        )

    return pool


def unary(function):
    return lambda _, x, _low, _high, *more: within(function(x, *more))


def concat(_, axis, *parts):
    count = len(parts) // 3
    return within(np.concatenate([real(*parts[index::count]) for index in range(count)], axis.item()))


def resize(is_linear):
    def resized(_, x, size, low, high, corners=0, centres=0):
        given = {
            "size": size.ravel(),
            "align_corners": np.any(corners),
            "coordinate_transformation_mode": np.any(centres),
        }
        return within(plain.resize(given, x, is_linear), low, high)

    return resized


def shuffle(function):
    return lambda _, x, size, *ends: [function({"block_size": size.item()}, x), *ends]


OPS = {
    "Supernode_8x8p32to8": supernode("hwco"),
    "DepthwiseSupernode_8x8p32to8": supernode("hwcm"),
    "QuantizedAdd_8p8to8": binary(np.add),
    "QuantizedSub_8p8to8": binary(np.subtract),
    "QuantizedMul_8x8to8": binary(np.multiply),
    "QuantizedMinimum_8": binary(np.minimum),
    "QuantizedMaximum_8": binary(np.maximum),
    "QuantizedAvgPool_8": pooling(1),
    "QuantizedMaxPool_8": pooling(2),
    "QuantizedConcat_8": concat,
    "QuantizedMean_8": lambda _, x, _low, _high, axes, *ends: within(
        x.mean(tuple(axes.flat), keepdims=True), *ends
    ),
    "QuantizedSoftmax_8": lambda _, x, *_ends: within(plain.softmax({}, x), np.array(0), np.array(1)),
    "QuantizedRelu_8": unary(lambda x: x.clip(0)),
    "QuantizedReluX_8": unary(lambda x, limit: x.clip(0, limit)),
    "QuantizedClamp_8": unary(np.clip),
    "QuantizedPRelu_8": unary(lambda x, slopes: np.where(x < 0, x * slopes, x)),
    "QuantizedSigmoid_8": unary(lambda x: 1 / (1 + np.exp(-x))),
    "QuantizedTanh_8": unary(np.tanh),
    "QuantizedPad_8": unary(lambda x, pairs, value: np.pad(x, pairs[0, 0], constant_values=value.item())),
    "QuantizedReshape": lambda _, x, shape, *ends: [x.reshape(shape.ravel()), *ends],
    "QuantizedResizeBilinear_8": resize(True),
    "ResizeNearestNeighbor_8": resize(False),
    "DepthToSpace_8": shuffle(plain.depth_to_space),
    "SpaceToDepth_8": shuffle(plain.space_to_depth),
    # Those that TensorFlow's quantized ops map to.
    "QuantizedConv2d_8x8to32": lambda *inputs: wide(convolved(*inputs)),
    "QuantizedMatMul_8x8to32": binary(np.matmul, wide),
    "QuantizedBiasAdd_8p8to32": binary(np.add, wide),
    "RequantizationRange_32": lambda _, x, *_ends: within(x)[1:],
    "Requantize_32to8": lambda _, x, _low, _high, *ends: within(x, *ends),
    "QuantizeDownAndShrinkRange_32to8": unary(lambda x: x),
    "Quantize": lambda _, *inputs: within(*inputs),
    "Dequantize": lambda _, *inputs: [real(*inputs)],
    "Softmax_f": lambda _, x: [plain.softmax({}, x)],
}


def as_image(x):
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def evaluate(path, feeds):
    net, stored = plain.load(path)
    values = {
        tensor.node_id: [as_image(stored.get(tensor.name, np.empty(tensor.dims)))] for tensor in net.tensors
    }
    first, *ops, last = net.op
    inputs = [np.reshape(feeds[end.name], end.dims) for end in net.input_info]
    values[first.node_id] = {
        "INPUT": inputs,
        "QuantizeINPUT_f_to_8": [part for x in inputs for part in within(x)],
    }[first.type]

    def read(op):
        return [values[port.node_id][port.output_port] for port in op.node_input]

    for op in ops:
        values[op.node_id] = results = list(map(as_image, OPS[op.type](op.padding, *read(op))))
        assert [x.shape for x in results] == [
            as_image(np.empty(shape.dims)).shape for shape in op.output_shape
        ]
    results = read(last)[:: {"OUTPUT": 1, "DequantizeOUTPUT_8tof": 3}[last.type]]
    return [y.reshape(end.dims) for y, end in zip(results, net.output_info, strict=True)]
