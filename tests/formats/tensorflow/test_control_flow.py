"""Loops, conditions and tensor lists, compared with TensorFlow for several inputs each."""

import time
from random import Random

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from frozen import assert_matches, freeze, freeze_keras, ops, v1
from saved_models import assert_agrees, computed, save_function
from support import ROOT, random, run
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import streampack
from streampack import ConversionError
from streampack.formats.tensorflow.translation import lists, translator

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("no_waiting")]

SPECS = tf.TensorSpec([None, 40]), tf.TensorSpec([], tf.int32)
WEIGHTS = {"w": random(1, 40, 40) / 6, "b": random(2, 40)}
INPUTS = [(random(seed, 1 + seed % 3, 40), np.int32(turns)) for seed, turns in enumerate((5, 0, 1, 2, 6))]


def repeat(count, step, *values, **options):
    """`step` takes the turn and the values, and gives the next values."""
    return tf.while_loop(
        lambda i, *_: i < count, lambda i, *rest: (i + 1, *step(i, *rest)), (0, *values), **options
    )[1:]


def growing(x, n, w, b):
    invariants = tf.TensorShape([]), tf.TensorShape([None, 40])
    (rows,) = repeat(n, lambda i, y: [tf.concat([y, y[-1:] @ w], 0)], b[None], shape_invariants=invariants)
    return rows, tf.shape(rows), x


def changing_rank(x, n, w, b):
    invariants = tf.TensorShape([]), tf.TensorShape(None)
    return repeat(n, lambda i, y: [y[None] + 1], x, shape_invariants=invariants)


def swapping(x, n, w, b):
    return repeat(n, lambda i, p, q, r, s: (q, p, tf.ones([]), p), x, x @ w, 0.0, x)


def nested(x, n, w, b):
    def outer(i, y):
        (y,) = repeat(i, lambda j, z: [tf.cond(j % 2 == 0, lambda: tf.tanh(z @ w), lambda: z + b)], y)
        return [y * 0.9]

    return repeat(n, outer, x)


def until_small(x, n, w, b):
    return tf.while_loop(lambda y, k: tf.reduce_max(y @ w * b) > 0.1, lambda y, k: (y / 2, k + 1), (x, n))


def scaling_a_product(x, n, w, b):
    """Outside a loop or a branch, these factors and offsets would be folded into the products."""
    first, second = x @ w, x @ tf.transpose(w)
    invariants = tf.TensorShape([]), tf.TensorShape([None, 40])
    looped = repeat(n, lambda i, y: [tf.concat([y, first * b + b], 0)], b[None], shape_invariants=invariants)
    return looped, tf.cond(n > 1, lambda: second * b, lambda: x)


def branches(x, n, w, b):
    return tf.cond(n > 1, lambda: (x, x, tf.constant(1), w[:2], x[0]), lambda: (x @ w, x, n, b[None], x))


def conditions_of_any_kind(x, n, w, b):
    yes, no = (tf.function(lambda y, k=k: y + k).get_concrete_function(SPECS[0]) for k in (1, 2))
    any_rank = tf.cond(n > 1, lambda: n - 2, lambda: tf.zeros([n], tf.int32))
    return [
        ops.If(cond=condition, input=[x], Tout=[tf.float32], then_branch=yes, else_branch=no)
        for condition in (n, tf.cast(n, tf.float32) / 9, tf.zeros([n]), any_rank)
    ]


def switching(x, n, w, b):
    """The indexes also lie before and after the branches."""
    few = tf.switch_case(n - 1, [lambda: x @ w, lambda: x + b, lambda: x[:, :3]])
    many = tf.switch_case(n * 7, [lambda k=k: tf.constant(k) for k in range(36)])
    return few, many, tf.switch_case(n, [lambda: -x]), tf.switch_case(tf.rank(x), [lambda: x, lambda: x * b])


def transposing_inside_and_after(x, n, w, b):
    image = tf.nn.conv2d(tf.reshape(x, [-1, 2, 5, 4]), tf.reshape(w, [2, 2, 4, 100]), 1, "SAME")
    return tf.cond(n > 1, lambda: image[::-1], lambda: tf.reshape(image, [-1])), tf.reshape(image, [-1, 5])


def looking_up(x, n, w, b):
    def step(i, y):
        return [
            y
            + tf.gather(w, i)
            + w.gather_nd([[i, 1]])
            + tf.cast(ops.VariableShape(input=w.handle)[0], y.dtype)
        ]

    return repeat(n, step, x), w.sparse_read([n, 3])


def filling(x, n, w, b):
    items = tf.TensorArray(tf.float32, n, element_shape=[40])
    return repeat(n, lambda i, a: [a.write(i, x[0] * w[i])], items)[0].stack()


def filling_a_part(x, n, w, b):
    (items,) = repeat(n, lambda i, a: [a.write(i, x * b[i])], reserved(x, 7))
    return items.stack(), items.read(6), items.size()


def reserved(x, size):
    """A list whose elements' shape is only known when it runs."""
    flow = ops.TensorListReserve(element_shape=tf.shape(x), num_elements=size, element_dtype=x.dtype)
    return tf.TensorArray(x.dtype, flow=flow)


def filling_backwards(x, n, w, b):
    return repeat(n, lambda i, a: [a.write(6 - i, x + b[i])], reserved(x, 7))[0].stack()


def filling_every_other(x, n, w, b):
    def step(i, k, a):
        return k + 2, a.write(k, x + b[i])

    return repeat(n, step, 0, reserved(x, 12))[1].stack()


def filling_from_one(x, n, w, b):
    return repeat(n, lambda i, k, a: (k + 1, a.write(k, x + b[i])), 1, reserved(x, 8))[1].stack()


def reading_the_last(x, n, w, b):
    items = tf.TensorArray(tf.float32, 1, dynamic_size=True, clear_after_read=False).write(0, x)
    (items,) = repeat(n, lambda i, a: [a.write(i + 1, tf.tanh(a.read(i) @ w))], items)
    return items.stack(), items.gather([n, 0]), items.size()


def reading_what_is_unset(x, n, w, b):
    def step(i, total, a):
        return total + a.read(2), a.write(i, b * tf.cast(i + 1, b.dtype))

    total, items = repeat(n, step, b, tf.TensorArray(tf.float32, 7, element_shape=[40]))
    return total, items.stack(), x


def keeping_some(x, n, w, b):
    def step(i, a):
        return [tf.cond(b[i] > 0, lambda: a.write(a.size(), b[i] * x[0]), lambda: a)]

    return repeat(n, step, tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[40]))[0].stack()


def appending(x, n, w, b):
    items = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[None, 40])
    return repeat(n, lambda i, a: [a.write(a.size(), x * b[i])], items)[0].concat()


def reading_backwards(x, n, w, b):
    """The second loop also reads elements that the first has left unset."""
    (items,) = repeat(n, lambda i, a: [a.write(i, x * b[i])], reserved(x, 7))
    return repeat(
        7, lambda i, y: [y / 2 + items.read(6 - i)], x, shape_invariants=(tf.TensorShape([]), x.shape)
    )


def taking_the_shape_of_the_others(x, n, w, b):
    return repeat(n + 1, lambda i, a: [a.write(i, x)], tf.TensorArray(tf.float32, 9))[0].read(8)


def starting_empty(x, n, w, b):
    def step(i, rows):
        last = tf.cond(i > 0, lambda: rows[-1], lambda: x[0])
        return [tf.concat([rows, tf.tanh(last[None] @ w)], 0)]

    return repeat(n, step, tf.zeros([0, 40]), shape_invariants=(tf.TensorShape([]), x.shape))


def pushing(x, n, w, b):
    def push(i, items):
        return [ops.TensorListPushBack(input_handle=items, tensor=x[0] > b[i])]

    def stacked(items):
        return ops.TensorListStack(input_handle=items, element_shape=[40], element_dtype=tf.bool)

    empty = ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=tf.bool)
    (first,) = repeat(n, push, empty)
    (second,) = repeat(2, push, first)
    resized = ops.TensorListResize(input_handle=second, size=4)
    return stacked(first), stacked(second), stacked(resized)


def mapping(x, n, w, b):
    counts = tf.map_fn(lambda i: i * i, tf.range(n))
    return tf.map_fn(lambda row: tf.scan(lambda total, y: total / 2 + y, row), x), counts


def scanning(x, n, w, b):
    """The first runs no turn if n is 0, and neither does the second, whose list has an element by then."""
    rows, step = w[: n + 1, None] * x, lambda total, y: total / 2 + y
    return tf.scan(step, w[:n], b, reverse=True), tf.scan(step, rows), tf.scan(step, rows, reverse=True)


def traced_for_training(x, n, w, b):
    with tf.GradientTape() as tape:
        (y,) = nested(x, n, w, b)
    tape.gradient(y, w)
    return y


LOOPS = [growing, swapping, until_small, filling, filling_backwards, reading_the_last, mapping]
FUNCTIONS = [
    *(*LOOPS, changing_rank, nested, scaling_a_product, branches, conditions_of_any_kind, looking_up),
    *(transposing_inside_and_after, filling_a_part, filling_every_other, filling_from_one),
    *(reading_what_is_unset, keeping_some, pushing, traced_for_training, switching),
    *(appending, reading_backwards, taking_the_shape_of_the_others, starting_empty),
]


def check(tmp_path, function, tolerance=1e-5, **options):
    save_function(tmp_path / "saved", function, *SPECS, **WEIGHTS)
    streampack.build(tmp_path / "saved", tmp_path / "out", target="onnx", **options)
    assert_agrees(tmp_path / "out", computed(tmp_path / "saved", *INPUTS), tolerance)
    return streampack.inspect(tmp_path / "out").ops


@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_agrees_with_tensorflow(tmp_path, function):
    assert check(tmp_path, function).keys() & {"Loop", "If"}


@pytest.mark.parametrize("function", LOOPS)
def test_the_loops_that_freezing_spells_out(tmp_path, out, function):
    module = save_function(tmp_path / "saved", function, *SPECS, **WEIGHTS)
    graph = convert_variables_to_constants_v2(module.serve.get_concrete_function())
    tf.io.write_graph(graph.graph, str(tmp_path), "model.pb", as_text=False)
    assert "Enter" in streampack.inspect(tmp_path / "model.pb").ops
    streampack.build(tmp_path / "model.pb", out, target="onnx", output_node=[y.name for y in graph.outputs])
    for x, n in INPUTS:
        assert_matches(out, {"x0": x, "x1": n}, module.serve(x, n))


def test_a_frozen_keras_lstm(tmp_path, out):
    model = keras.Sequential([keras.Input((5, 3)), keras.layers.LSTM(4, return_sequences=True)])
    feeds, expected = freeze_keras(tmp_path, model, [random(0, 2, 5, 3)], None)
    streampack.build(tmp_path / "model.pb", out, target="onnx")
    assert_matches(out, feeds, expected)


def test_nested_loops_of_tensorflow_1(tmp_path, out):
    def function(x, n):
        w = tf.constant(WEIGHTS["w"])
        return repeat(n, lambda i, y: repeat(i, lambda j, z: [tf.tanh(z @ w) + x], y), x)

    v1.disable_control_flow_v2()
    try:
        feeds, expected = freeze(tmp_path / "model.pb", function, INPUTS[0])
    finally:
        v1.enable_control_flow_v2()
    streampack.build(tmp_path / "model.pb", out, target="onnx", output_node="y0")
    assert_matches(out, feeds, expected)


def random_program(choose, depth):
    """A function of two values and a count, of loops and conditions within each other."""
    kind = choose.choice(["loop", "condition", "both"]) if depth else "step"
    if kind == "step":
        return choose.choice(
            [
                lambda p, q, n, w, b: (tf.tanh(p @ w * b), q),
                lambda p, q, n, w, b: (q, p),
                lambda p, q, n, w, b: (p, tf.tanh(q @ w + b) + tf.reduce_mean(p)),
                lambda p, q, n, w, b: (tf.concat([p[-2:], q[:1]], 0), q),
                lambda p, q, n, w, b: (p, b[None]),
            ]
        )
    first, second = (random_program(choose, depth - 1) for _ in range(2))
    invariants = tf.TensorShape([]), *[tf.TensorShape([None, 40])] * 2
    return {
        "both": lambda p, q, *rest: second(*first(p, q, *rest), *rest),
        "condition": lambda p, q, n, w, b: tf.cond(
            n % 2 == 0, lambda: first(p, q, n // 2, w, b), lambda: second(p, q, n, w, b)
        ),
        "loop": lambda p, q, n, w, b: repeat(
            n, lambda i, r, s: first(r, s, i, w, b), *second(p, q, n, w, b), shape_invariants=invariants
        ),
    }[kind]


@pytest.mark.parametrize("seed", range(1, 5))
def test_random_programs(tmp_path, seed):
    program = random_program(Random(seed), 3)
    check(tmp_path, lambda x, n, w, b: program(x, b[None], n, w, b), 1e-4)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"dtype": "f16"}, 3e-3), ({"dtype": "int8"}, 5e-2), ({"compute": "f16"}, 1e-2)],
)
def test_the_weights_of_a_loop_can_be_narrowed(tmp_path, options, tolerance):
    check(tmp_path, nested, tolerance, **options)
    dtypes = {info.dtype for info in streampack.inspect(tmp_path / "out").tensors if info.shape == [40, 40]}
    assert dtypes == {"int8" if "int8" in options.values() else "float16"}


@pytest.mark.parametrize("function", [filling, appending, scanning])
def test_a_list_that_is_filled_in_order_is_not_copied_in_each_turn(tmp_path, function):
    check(tmp_path, function)
    graph = onnx.load(tmp_path / "out/model.onnx", load_external_data=False).graph
    inner = {step.op_type for node in graph.node for item in node.attribute for step in item.g.node}
    assert inner and "ScatterND" not in inner


def test_a_list_is_not_copied_for_each_element_that_is_read(tmp_path, out):
    def function(x, n):
        (items,) = repeat(n, lambda i, a: [a.write(i, x)], tf.TensorArray(tf.float32, n))
        return repeat(n, lambda i, y: [y + items.read(i)], x)

    save_function(tmp_path / "saved", function, tf.TensorSpec([1024]), SPECS[1])
    streampack.build(tmp_path / "saved", out, target="onnx")
    start = time.process_time()
    (total,) = run(out / "model.onnx", x0=np.ones(1024, "f4"), x1=np.array(10_000, "i4"))
    assert (total == 10_001).all()
    assert time.process_time() - start < 10  # The copies would be 400 GB.


def test_each_turn_draws_its_own_random_numbers(tmp_path, out):
    save_function(
        tmp_path / "saved", lambda x: tf.map_fn(lambda y: tf.random.uniform([]), x), tf.TensorSpec([9])
    )
    streampack.build(tmp_path / "saved", out, target="onnx")
    assert len(set(run(out / "model.onnx", x0=random(0, 9))[0])) == 9


def test_a_constant_condition_leaves_one_branch(tmp_path, out):
    def function(x, n, w, b):
        return tf.cond(n > 0, lambda: x @ w * b, lambda: tf.math.lgamma(x))

    module = save_function(tmp_path / "saved", function, *SPECS, **WEIGHTS)
    streampack.build(tmp_path / "saved", out, target="onnx", input_node="x1=1.0")
    assert streampack.inspect(out).ops == {"Gemm": 1}
    assert_matches(out, {"x0": INPUTS[0][0]}, module.serve(*INPUTS[0]))


def test_every_unknown_op_inside_is_listed(tmp_path, out):
    def function(x, n):
        (y,) = repeat(n, lambda i, y: [tf.math.lgamma(y)], x)
        return tf.cond(y[0, 0] > 0, lambda: tf.math.digamma(y), lambda: tf.math.zeta(y, y))

    save_function(tmp_path / "saved", function, *SPECS)
    with pytest.raises(ConversionError, match=r"Digamma at .*Lgamma at '.*while/Lgamma'.*Zeta at"):
        streampack.build(tmp_path / "saved", out, target="onnx")


@pytest.mark.parametrize("target", ["mace", "barracuda"])
def test_a_runtime_without_loops_names_the_loop(tmp_path, out, target):
    save_function(tmp_path / "saved", lambda x: repeat(3, lambda i, y: [y * y], x), SPECS[0])
    with pytest.raises(ConversionError, match=r"While at '.*while'"):
        streampack.build(tmp_path / "saved", out, target=target)


def test_elements_of_different_shapes_give_no_numbers(tmp_path, out):
    def function(first, second):
        return tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, first).write(1, second).read(0)

    save_function(tmp_path / "saved", function, *[tf.TensorSpec([None, None])] * 2)
    with pytest.raises(ConversionError, match=r"different shapes, \[2, 3\] and \[3, 2\]"):
        streampack.build(tmp_path / "saved", out, target="onnx", input_node=["x0=2,3", "x1=3,2"])
    streampack.build(tmp_path / "saved", out, target="onnx")
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="ScatterND"):
        run(out / "model.onnx", x0=random(0, 2, 3), x1=random(1, 3, 2))


def test_a_loop_gives_no_numbers_for_elements_that_only_have_one_size(tmp_path, out):
    def function(x):
        items = tf.TensorArray(tf.float32, 2, infer_shape=False)
        return repeat(2, lambda i, y, a: (tf.transpose(y), a.write(i, y)), x, items)[1].read(1)

    save_function(tmp_path / "saved", function, tf.TensorSpec([None, None]))
    streampack.build(tmp_path / "saved", out, target="onnx")
    assert_matches(out, {"x0": WEIGHTS["w"]}, [WEIGHTS["w"].T])
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="Gather"):
        run(out / "model.onnx", x0=random(0, 2, 3))


def nested_loops(path, depth, *, in_condition=False):
    """Each loop changes the shape of its value, and so has to be translated again."""
    graph = v1.GraphDef()
    vector = tf.TensorSpec([None])
    with tf.Graph().as_default() as template:
        tf.while_loop(
            lambda y: tf.size(y) < 3,
            lambda y: [tf.concat([y[:2], [1.0]], 0)],
            [v1.placeholder(tf.float32, [1], "x")],
            [vector.shape],
            name="loop",
        )
    graph.CopyFrom(template.as_graph_def())
    (loop,) = (node for node in graph.node if node.op == "StatelessWhile")
    side = "cond" if in_condition else "body"
    functions = {function.signature.name: function for function in graph.library.function}
    innermost = functions[loop.attr[side].func.name]
    for level in range(depth - 1):
        function = graph.library.function.add()
        function.CopyFrom(innermost)
        function.signature.name = f"level{level}"
        names = [argument.name for argument in function.signature.input_arg]
        for node in function.node_def:
            node.input[:] = ["inner:output:2" if name == names[2] else name for name in node.input]
        function.node_def.add(name="inner", op=loop.op, input=names, attr=loop.attr)
        loop.attr[side].func.name = function.signature.name
    path.write_bytes(graph.SerializeToString())
    return path


def test_deep_loops_take_no_exponential_time(tmp_path, out, monkeypatch):
    streampack.build(nested_loops(tmp_path / "m.pb", 30), out, target="onnx", output_node="loop:2")
    assert streampack.inspect(out).ops["Loop"] == 30
    assert run(out / "model.onnx", x=np.float32([5]))[0].tolist() == [5, 1, 1]
    with pytest.raises(ConversionError, match="deeper than the limit of 30"):
        streampack.build(nested_loops(tmp_path / "m.pb", 31), out, target="onnx", output_node="loop:2")
    monkeypatch.setattr(translator, "_MOST_REPEATS", 3)  # to get there sooner
    with pytest.raises(ConversionError, match="nest too deeply"):
        source = nested_loops(tmp_path / "m.pb", 25, in_condition=True)
        streampack.build(source, out, target="onnx", output_node="loop:2")


def test_the_manual_lists_the_ops_of_lists():
    page = (ROOT / "docs" / "tensorflow.md").read_text()
    assert [op for op in (*lists.MAKERS, *lists.USERS) if op not in page] == []


def test_an_output_inside_a_branch_or_a_loop(tmp_path, out):
    def function(x, n):
        (y,) = repeat(n, lambda i, y: [tf.sin(y)], x)
        return y + tf.cond(n > 0, lambda: tf.exp(tf.abs(x)), lambda: x)

    feeds, _ = freeze(tmp_path / "model.pb", function, INPUTS[0])
    streampack.build(tmp_path / "model.pb", out, target="onnx", output_node="cond/then/Abs")
    assert_matches(out, feeds, [np.abs(feeds["x0"])])
    with pytest.raises(ConversionError, match="an output cannot lie inside a loop"):
        streampack.build(tmp_path / "model.pb", out, target="onnx", output_node="while/body/Sin")
