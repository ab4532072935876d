"""A small evaluator of .nn files. Every tensor has Barracuda's eight slots."""

from functools import reduce
from math import erf
from pathlib import Path

import numpy as np
from mace_evaluator import depth_to_space, resize, space_to_depth, windows

from streampack.core.options import Options
from streampack.engine.evaluation import read_whole
from streampack.formats import sources
from streampack.formats.barracuda.schema import ACTIVATIONS, SLOTS, TYPE_NAMES, slotted
from streampack.storage.sources import SourceFiles

RANDOM = np.random.default_rng(0)
LARGEST = float(np.finfo(np.float32).max)


def load(path):
    """The layers, and the weights of their datasets."""
    model = sources.read(sources.locate(Path(path)), SourceFiles(), Options())
    views = model.tensors.values()
    return model.graph.network, [
        np.frombuffer(read_whole("", view), view.dtype.numpy()).reshape(slotted(view.shape)) for view in views
    ]


def widened(x):
    return x.reshape(slotted(x.shape))


def image(x):
    return x.reshape([x.shape[slot] for slot in SLOTS[4]])


def flat(x):
    return x.reshape(x.shape[2], -1)


def softmax(x, axis):
    shifted = np.exp(x - x.max(axis, keepdims=True))
    return shifted / shifted.sum(axis, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def activate(layer, x):
    a, b = layer.alpha, layer.beta
    (name,) = (name for name, number in ACTIVATIONS.items() if number == layer.activation)
    special = {
        "None": lambda: x,
        "Relu": lambda: x.clip(0),
        "Relu6": lambda: x.clip(0, 6),
        "Clip": lambda: x.clip(a, b),
        "Softmax": lambda: softmax(x, layer.axis),
        "LogSoftmax": lambda: (
            (y := x - x.max(layer.axis, keepdims=True)) - np.log(np.exp(y).sum(layer.axis, keepdims=True))
        ),
        "Sigmoid": lambda: sigmoid(x),
        "Swish": lambda: x * sigmoid(x),
        "HardSigmoid": lambda: (a * x + b).clip(0, 1),
        "LeakyRelu": lambda: np.where(x < 0, a * x, x),
        "Elu": lambda: np.where(x < 0, a * np.expm1(x), x),
        "Selu": lambda: b * np.where(x < 0, a * np.expm1(x), x),
        "Softplus": lambda: np.log1p(np.exp(x)),
        "Neg": lambda: -x,
        "Erf": lambda: np.vectorize(erf)(x),
    }
    return special[name]() if name in special else getattr(np, name.lower())(x)


def sliding(layer, x, kernel, fill):
    left, top, right, bottom = layer.pad
    assert min(layer.pad) >= 0
    padded = np.pad(image(x), [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    return windows(padded, kernel, layer.stride[::-1], (0, 0))


def convolve(layer, x, kernel, bias):
    kernel = image(kernel)
    if TYPE_NAMES[layer.type] == "Conv2D":
        # The faster worker asserts that no column of the filter starts further out in the padding than this.
        width, left, right, span = x.shape[6], layer.pad[0], layer.pad[2], kernel.shape[1]
        assert left <= ((width + left + right - span) // layer.stride[0] + 1) * layer.stride[0]
        assert span - 1 - left <= width
    equation = "nyxchw,hwco->nyxo" if TYPE_NAMES[layer.type] == "Conv2D" else "nyxchw,hwoc->nyxc"
    return np.einsum(equation, sliding(layer, x, kernel.shape[:2], 0), kernel, optimize=True) + bias.ravel()


def deconvolve(layer, x, kernel, bias):
    x, kernel, (across, down), (left, top) = image(x), image(kernel), layer.stride, layer.pad[:2]
    assert (across, layer.pad[:2]) == (down, layer.pad[2:])
    sizes = (np.array(x.shape[1:3]) - 1) * down + kernel.shape[:2] + layer.pool[::-1]
    whole = np.zeros((len(x), *sizes, kernel.shape[3]))
    for h, w in np.ndindex(kernel.shape[:2]):
        whole[:, h::down, w::across][:, : x.shape[1], : x.shape[2]] += x @ kernel[h, w]
    return whole[:, top : sizes[0] - top, left : sizes[1] - left] + bias.ravel()


def pad(layer, x, mode, **more):
    width, height, channels = np.reshape(layer.pad, (2, 3)).T
    return np.pad(image(x), [(0, 0), height, width, channels], mode, **more)


def normalize(layer, x, scale, bias):
    return (x - x.mean((5, 6), keepdims=True)) / np.sqrt(
        x.var((5, 6), keepdims=True) + layer.beta
    ) * scale + bias


def matmul(layer, a, b):
    a, b = (
        flat(x) if rank == 2 else image(x)[:, 0].swapaxes(1, 2)
        for x, rank in zip((a, b), layer.pool, strict=True)
    )
    return a @ b if max(layer.pool) == 2 else (a @ b).swapaxes(1, 2)


def strided_slice(layer, x):
    parts = zip(slotted(layer.pad, 0), slotted(layer.pool, 0), slotted(layer.stride), strict=True)
    return x[
        tuple(
            slice(start, stop or None, step) if step else slice(start, start + 1)
            for start, stop, step in parts
        )
    ]


def transpose(layer, x):
    return x.transpose(layer.pool) if len(layer.pool) == 8 else image(x).transpose(layer.pool)


def upsample(layer, x):
    sizes = np.multiply(x.shape[5:7], layer.pool[::-1])
    return resize(
        {"size": sizes, "align_corners": 0, "coordinate_transformation_mode": layer.axis > 0},
        image(x),
        layer.axis > 0,
    )


def random(draw):
    return lambda layer, x=None: draw(layer.pool or x.shape) * layer.alpha + layer.beta


def lstm(x, hidden, cell, *weights):
    """Returns its result and its last state."""
    weights, hidden, cell, results = list(map(flat, weights)), flat(hidden), flat(cell), []
    for step in image(x)[:, 0].swapaxes(1, 2):
        i, o, f, c = (
            step @ weights[gate] + hidden @ weights[4 + gate] + weights[8 + gate] + weights[12 + gate]
            for gate in range(4)
        )
        cell = cell * sigmoid(f) + sigmoid(i) * np.tanh(c)
        results.append(hidden := sigmoid(o) * np.tanh(cell))
    return np.array(results)[..., None], hidden, cell


POINTWISE = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Min": np.minimum,
    "Max": np.maximum,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Equal": np.equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalXor": np.logical_xor,
}
REDUCTIONS = ("ReduceMean", "ReduceProd", "ReduceSum", "ArgMax", "ArgMin")
LAYERS = {
    **{
        name: lambda _, *inputs, function=function: reduce(function, inputs)
        for name, function in POINTWISE.items()
    },
    **{
        name: lambda layer, x, *_, name=name: getattr(np, name.removeprefix("Reduce").lower())(
            x, layer.axis, keepdims=True
        )
        for name in REDUCTIONS
    },
    **dict.fromkeys(("Activation", "Load"), lambda _, x: x),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2D"), convolve),
    "AvgPool2D": lambda layer, x: np.nanmean(sliding(layer, x, layer.pool[::-1], np.nan), (4, 5)),
    "Border2D": lambda layer, x: pad(layer, x, "constant", constant_values=layer.beta),
    "Concat": lambda layer, *inputs: np.concatenate(inputs, layer.axis),
    "Conv2DTrans": deconvolve,
    "Dense": lambda _, x, weight, bias: flat(x) @ flat(weight) + bias.ravel(),
    "DepthToSpace": lambda layer, x: depth_to_space(
        {"block_size": layer.pool[0], "mode": ("DCR", "CRD")[layer.axis]}, image(x)
    ),
    "Flatten": lambda _, x: flat(x),
    "Gather": lambda layer, x, indexes: x.take(indexes.ravel().astype(np.uint32), layer.axis),
    "GlobalAvgPool2D": lambda _, x: x.mean((5, 6), keepdims=True),
    "GlobalMaxPool2D": lambda _, x: x.max((5, 6), keepdims=True, initial=-LARGEST),
    "LogicalNot": lambda _, x: x == 0,
    "MatMul": matmul,
    "MaxPool2D": lambda layer, x: sliding(layer, x, layer.pool[::-1], -np.inf).max((4, 5)),
    "Multinomial": lambda layer, x: np.array(
        [RANDOM.choice(len(p), layer.pool, p=p) for p in softmax(flat(x), 1)]
    ),
    "Nop": lambda _: np.zeros(1),
    "Normalization": normalize,
    "OneHot": lambda layer, x: np.where(flat(x) == np.arange(layer.pool[0]), layer.alpha, layer.beta),
    "Pad2DEdge": lambda layer, x: pad(layer, x, "edge"),
    "Pad2DReflect": lambda layer, x: pad(layer, x, "reflect"),
    "RandomNormal": random(RANDOM.standard_normal),
    "RandomUniform": random(RANDOM.random),
    "ReduceMax": lambda layer, x, *_: x.max(layer.axis, keepdims=True, initial=-LARGEST),
    "ReduceMin": lambda layer, x, *_: x.min(layer.axis, keepdims=True, initial=LARGEST),
    "Reshape": lambda layer, x: x.reshape(layer.pool),
    "ScaleBias": lambda _, x, scale, bias: x * scale + bias,
    "Sign": lambda _, x: np.sign(x),
    "SpaceToDepth": lambda layer, x: space_to_depth({"block_size": layer.pool[0]}, image(x)),
    "StridedSlice": strided_slice,
    "Tile": lambda layer, x: np.tile(x, layer.pool),
    "Transpose": transpose,
    "Upsample2D": upsample,
    "Where": lambda _, condition, a, b: np.where(condition, a, b),
}


def without_identities(network):
    """A worker drops these layers when it is created, and their readers then name the layer before."""
    kept = {
        *network.outputs,
        *(name for memory in network.memories for name in (memory.input, memory.output)),
    }
    earlier = {}
    for layer in network.layers:
        layer.inputs[:] = [earlier.get(name, name) for name in layer.inputs]
        is_identity = (TYPE_NAMES[layer.type], layer.activation) == ("Activation", ACTIVATIONS["None"])
        if is_identity and layer.name not in kept:
            earlier[layer.name] = layer.inputs[0]
        else:
            yield layer


def evaluate(path, feeds):
    """Each output by name. An array's axes go to the slots that its rank has."""
    network, weights = load(path)
    values = {name: widened(np.array(x, float, ndmin=1)) for name, x in feeds.items()}
    values = {memory.input: np.zeros(memory.shape) for memory in network.memories} | values
    for layer in without_identities(network):
        inputs = [
            *(values[name] for name in layer.inputs),
            *(weights[dataset.tensor].astype(float) for dataset in layer.datasets),
        ]
        with np.errstate(all="ignore"):
            if TYPE_NAMES[layer.type] == "LSTM":
                result, *states = lstm(*inputs)
                for name, state in zip(layer.inputs[1:], states, strict=True):
                    values |= {
                        memory.input: widened(state) for memory in network.memories if memory.input in name
                    }
            else:
                result = LAYERS[TYPE_NAMES[layer.type]](layer, *inputs)
            values[layer.name] = activate(layer, widened(result).astype(float))
    names = [*network.outputs, *(memory.output for memory in network.memories)]
    return {name: values[name] for name in names}


def run_as_source(path, feeds, expected, is_onnx):
    """The outputs in the shapes of `expected`, which also checks the slots that they are in."""

    def placed(x):
        return np.moveaxis(x, 1, -1) if is_onnx and np.ndim(x) > 2 else np.asarray(x)

    found = evaluate(path, {name: placed(x) for name, x in feeds.items()})
    results = []
    for y, wanted in zip(found.values(), map(placed, expected), strict=False):
        assert list(y.shape) == slotted(wanted.shape)
        y = y.reshape(wanted.shape or 1)
        results.append(np.moveaxis(y, -1, 1) if is_onnx and y.ndim > 2 else y)
    assert len(results) == len(expected)
    return results
