"""Graphs for the targets that lower them: each op's cases, and random chains of ops."""

import re

import barracuda_evaluator
import mace_evaluator
import numpy as np
import onnxruntime
from frozen import freeze, v1
from mace_evaluator import error
from onnx import ValueInfoProto, helper
from support import make_model, random, run, save_model, value
from tensorflow_cases import CASES

import streampack
from streampack import ConversionError

FAULT = re.compile(r"(?P<op>[\w.]+) at (?P<nodes>'.*?)(?: and \d+ more)? \((?P<reason>[^()]+)\)")
# Words of Python's own errors, and of the reason that is given for an error that nobody foresaw.
NO_REASON = re.compile(
    r"Error|None|index out of|to unpack|argument|zip\(|object|reshape array|not valid|with these inputs"
)


def faults_in(refusal, nodes):
    """Each op and its reason. Checks them against `nodes`, which has the op of each of the user's nodes."""
    listed = re.fullmatch(r".*? cannot run (.*?)(; and \d+ more, of .*)?\. --output-node .*", str(refusal))
    assert listed, refusal
    assert len(str(refusal)) <= 1500
    found = []
    for entry in re.split(r"(?<=\)); ", listed[1]):
        fault = FAULT.fullmatch(entry)
        assert fault, entry
        assert not NO_REASON.search(fault["reason"]), entry
        for name in re.findall(r"'(.*?)'", fault["nodes"]):
            start, gap, end = name.partition("...")
            names = [one for one in nodes if one.startswith(start) and one.endswith(end)] if gap else [name]
            assert fault["op"] in map(nodes.get, names), entry
        found.append((fault["op"], fault["reason"]))
    return found


def built(source, out, **options):
    try:
        streampack.build(source, out, **options)
    except ConversionError as refusal:
        assert "--output-node" in str(refusal)
        return False
    return True


def check_tensorflow_cases(folder, compute, **options):
    """Returns the ops of the cases that were built, and for each other case the ops that were refused."""
    lowered, refused, wrong, source = set(), {}, [], folder / "model.pb"
    for number, (name, (function, arrays)) in enumerate(CASES.items()):
        feeds, expected = freeze(source, function, arrays)
        nodes = {node.name: node.op for node in v1.GraphDef.FromString(source.read_bytes()).node}
        for index, wanted in enumerate(map(np.asarray, expected)):
            out, tolerance = folder / f"{number}.{index}", 1e-3 if wanted.dtype == np.float16 else 1e-5
            try:
                streampack.build(source, out, output_node=f"y{index}", **options)
            except ConversionError as refusal:
                refused.setdefault(name, set()).update(op for op, _ in faults_in(refusal, nodes))
                continue
            lowered.update(nodes.values())
            wrong += [(name, index)] * (not error(*compute(out, feeds, [wanted]), wanted) < tolerance)
    assert not wrong, wrong
    return lowered, refused


def computed(target, out, feeds, expected, is_onnx=True):
    """The outputs of a built model, in the source's layout."""
    if target == "barracuda":
        return barracuda_evaluator.run_as_source(out / "model.nn", feeds, expected, is_onnx)
    return mace_evaluator.run_as_source(out / "model.pb", feeds, is_onnx)


def with_inputs(nodes, weights, feeds, outputs=("y",), **fields):
    """A model whose inputs have the types and shapes of `feeds`."""
    inputs = [value(name, x.shape, helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in feeds.items()]
    return make_model(nodes, weights, inputs, [ValueInfoProto(name=name) for name in outputs], **fields)


def check_onnx(folder, model, feeds, expected=None, tolerance=1e-5, **options):
    """Compares with ONNX Runtime, unless `expected` is given. Returns the build's report."""
    source = save_model(folder / "m.onnx", model)
    expected = expected or run(source, **feeds)
    report = streampack.build(source, folder / "out", **options)
    found = computed(options["target"], folder / "out", feeds, expected)
    assert all(error(*pair) < tolerance for pair in zip(found, expected, strict=True))
    return report


def check_frozen(folder, function, *arrays, shapes=None, tolerance=1e-5, **options):
    """Compares with TensorFlow. Returns the build's report."""
    feeds, expected = freeze(folder / "model.pb", function, arrays, shapes)
    outputs = [f"y{index}" for index in range(len(expected))]
    report = streampack.build(folder / "model.pb", folder / "out", output_node=outputs, **options)
    found = computed(options["target"], folder / "out", feeds, expected, False)
    assert all(error(*pair) < tolerance for pair in zip(found, expected, strict=True))
    return report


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

    def model(self, outputs, batch=None):
        return make_model(
            self.nodes,
            self.weights,
            [value("x", [batch or self.shapes["x"][0], *self.shapes["x"][1:]])],
            list(map(value, outputs)),
        )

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
