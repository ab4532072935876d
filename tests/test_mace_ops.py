"""Whatever is lowered to MACE's ops computes what TensorFlow or ONNX Runtime does. The rest is refused."""

import re
import warnings
from functools import partial
from pathlib import Path

import hexagon_evaluator
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from frozen import freeze
from mace_evaluator import error, evaluate, run_as_source
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from support import make_model, random, run, save_model, value
from tensorflow_cases import CASES

import streampack
from streampack import ConversionError
from streampack.pack import stamps
from streampack.targets.mace.lowering import TABLE

SUPPORTED = """
    Abs Add AddN AddV2 AvgPool BatchMatMul BiasAdd ClipByValue ConcatV2 Conv2D Conv2DBackpropInput
    DepthToSpace DepthwiseConv2dNative Div Elu ExpandDims Floor FusedBatchNormV3 GatherV2 LeakyRelu LogSoftmax
    MatMul Max MaxPool Maximum Mean Min Minimum MirrorPad Mul Neg Pack Pad Pow Prod RealDiv Relu Relu6 Reshape
    ResizeBilinear ResizeNearestNeighbor Rsqrt Sigmoid Slice Softmax SpaceToDepth Split Sqrt Square
    SquaredDifference Squeeze StridedSlice Sub Sum Tanh Transpose Unpack
"""


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(stamps, "TICK_NS", 0)


def built(source, out, **options):
    try:
        streampack.build(source, out, target="mace", **options)
    except ConversionError as refusal:
        assert "--output-node" in str(refusal)
        return False
    return True


@pytest.mark.parametrize("runtime", ["cpu", "gpu"])
def test_tensorflow_ops(tmp_path, runtime):
    lowered, wrong = set(), []
    for number, (name, (function, arrays)) in enumerate(CASES.items()):
        feeds, expected = freeze(tmp_path / "model.pb", function, arrays)
        for index, wanted in enumerate(expected):
            out, tolerance = tmp_path / f"{number}.{index}", 1e-3 if wanted.dtype == np.float16 else 1e-5
            if built(tmp_path / "model.pb", out, output_node=f"y{index}", runtime=runtime):
                lowered.update(streampack.inspect(tmp_path / "model.pb").ops)
                wrong += [(name, index)] * (not error(*evaluate(out / "model.pb", feeds), wanted) < tolerance)
    assert not wrong
    assert lowered >= {*(SUPPORTED if runtime == "cpu" else "Conv2D MatMul MaxPool Softmax").split()}


def with_weights(case):
    """All inputs but the first, so that they can be filters, axes and sizes."""
    model, arrays = onnx.ModelProto(), case.data_sets[0][0]
    model.CopyFrom(case.model)
    for info, array in zip(model.graph.input[1:], arrays[1:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
    del model.graph.input[1:]
    return model, {model.graph.input[0].name: np.asarray(arrays[0])}


def test_onnx_node_cases(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    lowered, wrong = set(), []
    for case in cases:
        inputs, expected = case.data_sets[0]
        ops = {node.op_type for node in case.model.graph.node}
        if (
            inputs
            and ops & TABLE.keys()
            and all(
                isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fib" for x in (*inputs, *expected)
            )
        ):
            model, feeds = with_weights(case)
            out = tmp_path / case.name
            if all(x.size for x in feeds.values()) and built(save_model(tmp_path / "m.onnx", model), out):
                lowered |= ops
                found = run_as_source(out / "model.pb", feeds, True)
                wrong += [case.name] * (not max(map(error, found, expected)) < case.rtol)
    assert not wrong
    assert lowered >= TABLE.keys()


def test_the_manual_lists_every_op():
    manual = (Path(__file__).parents[1] / "docs" / "mace.md").read_text()
    assert TABLE.keys() <= set(re.findall(r"\w+", manual.partition("| Family")[2].partition("\n\n")[0]))


class RandomGraph:
    """Chains of ops that move axes around, which the lowering tries to put off."""

    def __init__(self, seed, menu):
        self.choose, self.nodes, self.weights = np.random.default_rng(seed), [], {}
        self.shapes = {
            "x": (int(self.choose.integers(1, 3)), *(int(size) for size in self.choose.integers(2, 7, 3)))
        }
        for _ in range(self.choose.integers(3, 9)):
            names = list(self.shapes)
            x = names[-1] if self.choose.random() < 0.8 else self.pick(names)
            getattr(self, self.pick(menu))(x, self.shapes[x])
        names = list(self.shapes)[1:]
        self.outputs = list(dict.fromkeys([names[-1], self.pick(names)]))

    def pick(self, items):
        return items[self.choose.integers(len(items))]

    def model(self, outputs):
        return make_model(self.nodes, self.weights, [value("x", self.shapes["x"])], list(map(value, outputs)))

    def add(self, op, *inputs, **attributes):
        names = [given if isinstance(given, str) else self.weight(given) for given in inputs]
        self.nodes.append(helper.make_node(op, names, [name := f"v{len(self.nodes)}"], **attributes))
        session = onnxruntime.InferenceSession(self.model([name]).SerializeToString())
        self.shapes[name] = session.run(None, {"x": random(0, *self.shapes["x"])})[0].shape
        return name

    def weight(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def floats(self, *shape):
        return random(len(self.weights), *shape) / np.float32(np.prod(shape[1:]) ** 0.5)

    def convolve(self, x, shape):
        if len(shape) != 4:
            return self.activate(x, shape)
        groups, kernel = self.pick([1, 2 - shape[1] % 2, shape[1]]), [self.pick([1, 3]) for _ in "hw"]
        count, strides = groups if groups == shape[1] else 4, [self.pick([1, 2]) for _ in "hw"]
        inputs = self.floats(count, shape[1] // groups, *kernel), self.floats(count)
        return self.add(
            "Conv", x, *inputs, group=groups, strides=strides, pads=[size // 2 for size in kernel] * 2
        )

    def pool(self, x, shape):
        if len(shape) != 4:
            return self.activate(x, shape)
        padding = self.pick(
            [
                {"auto_pad": "SAME_UPPER"},
                {"pads": [1] * 4},
                {"pads": [1] * 4, "ceil_mode": 1, "strides": [3, 3]},
            ]
        )
        return self.add(
            self.pick(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 3], **{"strides": [2, 2]} | padding
        )

    def activate(self, x, _):
        op = self.pick(["Relu", "Tanh", "LeakyRelu", "Clip", "Sigmoid"])
        return self.add(op, x, *[np.float32(self.pick([0, -1])), np.float32(1.5)] * (op == "Clip"))

    def combine(self, x, shape):
        other = self.pick([name for name, sizes in self.shapes.items() if sizes == shape])
        return self.add(self.pick(["Add", "Sub", "Mul"]), x, other)

    def scale(self, x, shape):
        sizes = [size if self.choose.random() < 0.4 else 1 for size in shape][
            self.choose.integers(len(shape)) :
        ]
        return self.add(self.pick(["Add", "Mul"]), *[x, self.floats(*sizes)][:: self.pick([1, -1])])

    def concat(self, x, shape):
        other = self.pick([name for name, sizes in self.shapes.items() if sizes == shape])
        return self.add("Concat", x, other, axis=int(self.choose.integers(len(shape))))

    def mean(self, x, shape):
        axes = sorted({self.pick(range(len(shape))) for _ in range(2)})
        return self.add("ReduceMean", x, axes=axes, keepdims=int(len(shape) < 3 or self.pick([0, 1])))

    def multiply(self, x, shape):
        return (
            self.add("MatMul", x, self.floats(shape[-1], self.pick([1, 5])))
            if shape[1:]
            else self.activate(x, shape)
        )

    def softmax(self, x, shape):
        return self.add("Softmax", x, axis=self.pick(range(len(shape))))

    def transpose(self, x, shape):
        return self.add("Transpose", x, perm=self.choose.permutation(len(shape)).tolist())

    def reshape(self, x, shape):
        sizes = (
            [shape[0], -1],
            [*shape[::-1]],
            [shape[0], -1, 1, 1],
            [1, -1, shape[-1]],
            [1, shape[0], -1, shape[-1]],
        )
        return self.add("Reshape", x, self.pick(sizes))

    def pad(self, x, shape):
        return self.add("Pad", x, self.choose.integers(0, 2, 2 * len(shape)))

    def shuffle(self, x, shape):
        if len(shape) == 4 and shape[1] % 4 == 0:
            return self.add("DepthToSpace", x, blocksize=2, mode=self.pick(["DCR", "CRD"]))
        if len(shape) == 4 and shape[2] % 2 == shape[3] % 2 == 0:
            return self.add("SpaceToDepth", x, blocksize=2)
        return self.add("Tile", x, self.choose.integers(1, 3, len(shape)))

    def cut(self, x, shape):
        axis = self.pick(range(len(shape)))
        return self.add("Slice", x, [shape[axis] // 2], [99], [axis])


MENU = ["convolve"] * 3 + [
    "pool",
    "activate",
    "combine",
    "scale",
    "concat",
    "mean",
    "multiply",
    "softmax",
    "transpose",
    "reshape",
    "pad",
    "cut",
    "shuffle",
]


def ranges_of(folder, graph, x):
    names = list(graph.shapes)[1:]
    results = run(save_model(folder / "all.onnx", graph.model(names)), x=x)
    lines = (f"{name}@@{y.min()},{y.max()}\n" for name, y in zip(["x", *names], [x, *results], strict=True))
    (folder / "ranges.txt").write_text("".join(lines))
    return folder / "ranges.txt"


def run_on_dsp(path, feeds):
    results = hexagon_evaluator.evaluate(path, {"x": feeds["x"].transpose(0, 2, 3, 1)})
    return [y.transpose(0, 3, 1, 2) if y.ndim == 4 else y for y in results]


@pytest.mark.parametrize(
    ("runtime", "quantizes", "least"),
    [("cpu", False, 150), ("gpu", False, 75), ("cpu", True, 150), ("dsp", True, 20)],
)
def test_random_graphs(tmp_path, runtime, quantizes, least):
    errors = {}
    for seed in range(150):
        graph = RandomGraph(seed, MENU)
        source, x = (
            save_model(tmp_path / "m.onnx", graph.model(graph.outputs)),
            random(seed, *graph.shapes["x"]),
        )
        ranges = ranges_of(tmp_path, graph, x) if quantizes else None
        if built(source, out := tmp_path / str(seed), runtime=runtime, ranges=ranges):
            compute = run_on_dsp if runtime == "dsp" else partial(run_as_source, is_onnx=True)
            errors[seed] = max(map(error, compute(out / "model.pb", {"x": x}), run(source, x=x)))
    assert len(errors) >= least
    # A wrong axis or weight gives errors near 1. Steps of 1/255 add up to several percent.
    assert not {seed: found for seed, found in errors.items() if not found < (0.15 if quantizes else 1e-5)}
    assert np.median(list(errors.values())) < 0.02


@pytest.mark.parametrize("runtime", ["cpu", "dsp"])
def test_quantized_image_ops(tmp_path, out, runtime):
    def function(x):
        x = tf.quantization.fake_quant_with_min_max_args(x, -4, 4)
        resized = tf.image.resize(x, (7, 9)), tf.compat.v1.image.resize_nearest_neighbor(x, (8, 12))
        bounded = (
            tf.quantization.fake_quant_with_min_max_args(y, -4, 4) for y in (tf.minimum(x, 0.5), 0.5 - x)
        )
        return *resized, *bounded, tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2)

    feeds, expected = freeze(tmp_path / "model.pb", function, [random(0, 1, 4, 6, 4)])
    streampack.build(tmp_path / "model.pb", out, target="mace", runtime=runtime, dtype="uint8")
    found = (hexagon_evaluator.evaluate if runtime == "dsp" else evaluate)(out / "model.pb", feeds)
    assert all(error(*pair) < 0.02 for pair in zip(found, expected, strict=True))
