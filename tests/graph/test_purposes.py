"""Constants that must not be rounded, however they reach the op that needs them exact."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from support import initializers, make_model, random, run, save_model, stored, value

import streampack

SIDE = 32
INT64, BOOL, FLOAT = TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT
NARROWINGS = [{"dtype": "f16"}, {"dtype": "bf16"}, {"dtype": "int8"}, {"compute": "f16"}]


def node(op, inputs, outputs="y", **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def branch(name, *nodes, weights=()):
    return helper.make_graph(nodes, name, [], [value(name)], initializers(dict(weights)))


LOOP_BODY = helper.make_graph(
    [node("Identity", "again", "go"), node("Identity", "state", "next")],
    "body",
    [value("turn", [], INT64), value("again", [], BOOL), value("state")],
    [value("go", [], BOOL), value("next")],
)
SCAN_BODY = helper.make_graph([node("Identity", "row", "same")], "body", [value("row")], [value("same")])
# From the constant c to the value v, which has the same numbers.
ROUTES = {
    "directly": [node("Identity", "c", "v")],
    "reshaped": [node("Unsqueeze", "c zero", "u"), node("Reshape", "u sides", "v")],
    "expanded": [node("Expand", "c sides", "e"), node("Tile", "e ones", "v")],
    "gathered": [node("Gather", "c rows", "v")],
    "by one-hot vectors": [node("OneHot", "rows side flags", "hot"), node("MatMul", "hot c", "v")],
    "joined": [node("Concat", "c c", "j", axis=0), node("Slice", "j zero side", "v")],
    "cast": [node("Cast", "c", "d", to=TensorProto.DOUBLE), node("Cast", "d", "v", to=FLOAT)],
    "scaled": [node("Mul", "c two", "m"), node("Div", "m two", "v")],
    "in a sequence": [node("SequenceConstruct", "c", "listed"), node("SequenceAt", "listed first", "v")],
    "from a branch": [
        node(
            "If",
            "yes",
            "v",
            then_branch=branch("a", node("Identity", "c", "a")),
            else_branch=branch("b", node("Neg", "c", "b")),
        )
    ],
    "around a loop": [node("Loop", "turns yes c", "v", body=LOOP_BODY)],
    "scanned": [node("Scan", "c", "v", body=SCAN_BODY, num_scan_inputs=1)],
    "through a function": [node("Same", "c", "v", domain="local")],
}
HELPERS = {
    "zero": [0],
    "side": [SIDE],
    "sides": [SIDE, SIDE],
    "ones": [1, 1],
    "first": np.int64(0),
    "turns": np.int64(2),
    "two": np.float32(2),
    "yes": np.True_,
    "flags": np.float32([0, 1]),
    "nought": np.float32(0),
    "pruning": np.eye(SIDE, dtype=np.uint8),
}

X = random(0, SIDE, SIDE)
MASK = random(1, SIDE, SIDE) + np.triu(np.full((SIDE, SIDE), -1e4, np.float32), 1)
ALIBI = -np.arange(SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE).T * 0.07 - 3000
# The constant, the ops that use it, a word of the note, and the error that is allowed.
USES = {
    "a mask": (MASK, [node("Add", "x v", "s"), node("Softmax", "s")], "mask", 3e-3),
    "the lowest mask": (
        np.where(MASK < -100, np.finfo(np.float32).min, MASK),
        [node("Add", "x v", "s"), node("Softmax", "s")],
        "mask",
        3e-3,
    ),
    "a large bias": (ALIBI, [node("Sub", "x v", "s"), node("Softmax", "s")], "mask", 3e-3),
    "indexes": (
        np.arange(3001, 3001 + SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE),
        [node("Cast", "v", "i", to=INT64), node("Gather", "integers i", "g"), node("Cast", "g", to=FLOAT)],
        "index",
        0,
    ),
    "bins": (X * 100, [node("Add", "x v", "s"), node("Floor", "s")], "index", 0),
    "buckets": (np.exp(X), [node("Log", "v", "l"), node("Div", "l x", "q"), node("Ceil", "q")], "index", 0),
    "thresholds": (X * 1.0001, [node("Greater", "x v", "g"), node("Cast", "g", to=FLOAT)], "comparison", 0),
    "ids": (X, [node("Equal", "x v", "g"), node("Cast", "g", to=FLOAT)], "comparison", 0),
    "angles": (X * 1000, [node("Sin", "v")], "angle", 3e-3),
    "frequencies": (X * 100, [node("Gemm", "x v", "a"), node("Sin", "a")], "angle", 3e-3),
    "a mask in a Gemm": (MASK, [node("Gemm", "x x v", "s"), node("Softmax", "s")], "mask", 3e-3),
    "divisors": (np.exp(X * 4) * 1e-4, [node("Div", "x v", "q"), node("Tanh", "q")], "divisors", 5e-3),
}


def model_of(nodes, constant):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    same = helper.make_function("local", "Same", ["a"], ["b"], [node("Identity", "a", "b")], opsets[:1])
    read = {name for op in nodes for name in op.input}
    helpers = {
        name: array for name, array in (HELPERS | {"integers": np.arange(5000)}).items() if name in read
    }
    return make_model(
        nodes,
        {"c": constant, **helpers},
        [value("x"), value("rows", None, INT64)],
        functions=[same] if any(op.domain for op in nodes) else [],
        opset_imports=opsets,
    )


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("use", USES)
@pytest.mark.usefixtures("no_waiting")
def test_the_constant_is_kept_with_one_note(tmp_path, out, use, route):
    constant, nodes, word, tolerance = USES[use]
    if (use, route) == ("the lowest mask", "scaled"):
        constant = constant / 2
    source = save_model(tmp_path / "m", model_of([*ROUTES[route], *nodes], constant))
    feeds = {"x": X, "rows": np.arange(SIDE)}
    (expected,) = run(source, **feeds)
    for options in NARROWINGS:
        if use == "divisors" and options == {"dtype": "bf16"}:
            continue  # it has the range of f32
        report = streampack.build(source, out, target="onnx", **options)
        assert stored(out)["c"][0] == "float32", options
        (note,) = (note for note in report.notes if "'c'" in note)
        assert "is kept" in note and (word in note or "compute" in options)
        np.testing.assert_allclose(run(out / "model.onnx", **feeds)[0], expected, rtol=0, atol=tolerance)


def test_the_mask_of_attention(tmp_path, out):
    model = make_model([node("Attention", "x x x c")], {"c": MASK}, opset=23, ir_version=11)
    source, x = save_model(tmp_path / "m", model), random(2, 1, 1, SIDE, 8)
    streampack.build(source, out, target="onnx", dtype="int8")
    np.testing.assert_array_equal(run(out / "model.onnx", x=x), run(source, x=x))


def test_indexes_that_a_product_looks_up(tmp_path, out):
    nodes = [node("MatMul", "x c", "v"), *USES["indexes"][1]]
    source = save_model(tmp_path / "m", model_of(nodes, USES["indexes"][0]))
    feeds = {"x": np.eye(SIDE, dtype=np.float32), "rows": np.arange(1)}
    for options in NARROWINGS:
        streampack.build(source, out, target="onnx", **options)
        np.testing.assert_array_equal(run(out / "model.onnx", **feeds), run(source, **feeds))


def test_sampling_coordinates(tmp_path, out):
    grid, x = np.tanh(random(1, 1, SIDE, SIDE, 2)), random(2, 1, 1, 900, 900)
    source = save_model(tmp_path / "m", make_model([node("GridSample", "x c")], {"c": grid}))
    for options in NARROWINGS:
        streampack.build(source, out, target="onnx", **options)
        np.testing.assert_array_equal(run(out / "model.onnx", x=x), run(source, x=x))


def test_a_constant_of_a_subgraph(tmp_path, out):
    inner = branch("a", node("Gather", "c rows", "a"), weights={"c": X * 1.0001})
    choice = node("If", "yes", "v", then_branch=inner, else_branch=branch("b", node("Identity", "x", "b")))
    model = make_model([choice, *USES["thresholds"][1]], {"yes": np.True_}, model_of([], X).graph.input)
    source, feeds = save_model(tmp_path / "m", model), {"x": X, "rows": np.arange(SIDE)}
    for options in NARROWINGS:
        streampack.build(source, out, target="onnx", **options)
        np.testing.assert_array_equal(run(out / "model.onnx", **feeds), run(source, **feeds))


NARROWED = {
    "an embedding that is added": [
        node("Gather", "c rows", "e"),
        node("Add", "e x", "s"),
        node("MatMul", "s x"),
    ],
    "an embedding whose padding is masked": [
        node("Gather", "c rows", "e"),
        node("Equal", "e nought", "padding"),
        node("Where", "padding x e", "s"),
        node("MatMul", "s x"),
    ],
    "a pruned weight": [
        node("Cast", "pruning", "m", to=FLOAT),
        node("Mul", "c m", "w"),
        node("MatMul", "x w"),
    ],
    "a layer before a softmax": [node("MatMul", "x c", "s"), node("Softmax", "s")],
    "a layer before a choice": [
        node("MatMul", "x c", "s"),
        node("ArgMax", "s", "i"),
        node("Gather", "x i"),
    ],
    "a weight that shares a function with a mask": [
        node("Same", "c", "w", domain="local"),
        node("Same", "x", "mask", domain="local"),
        node("MatMul", "x w", "s"),
        node("Add", "s mask", "m"),
        node("Softmax", "m"),
    ],
}


@pytest.mark.parametrize("case", NARROWED)
def test_weights_are_still_narrowed(tmp_path, out, case):
    source = save_model(tmp_path / "m", model_of(NARROWED[case], X * 30))
    for options, dtype in zip(NARROWINGS, ["float16", "bfloat16", "int8", "float16"], strict=True):
        report = streampack.build(source, out, target="onnx", **options)
        assert stored(out)["c"][0] == dtype
        assert not any("is kept" in note for note in report.notes)


@pytest.mark.parametrize(
    ("use", "constant"), [("thresholds", np.float32(X > 0)), ("a mask", X), ("a mask", MASK.round(-4))]
)
def test_what_f16_does_not_harm_is_narrowed(tmp_path, out, use, constant):
    source = save_model(tmp_path / "m", model_of([*ROUTES["gathered"], *USES[use][1]], constant))
    streampack.build(source, out, dtype="f16")
    assert stored(out)["c"][0] == "float16"


def test_a_rule_converts_it_with_a_warning(tmp_path, out):
    source = save_model(tmp_path / "m", model_of([*ROUTES["gathered"], *USES["indexes"][1]], X))
    report = streampack.build(source, out, rule="c=f16")
    assert report.notes == [
        "warning: a --rule narrows 'c', although rounding would change an index or another integer"
    ]
    assert stored(out)["c"][0] == "float16"
    assert streampack.verify(out, source).ok


@pytest.mark.parametrize(
    "nodes",
    [
        [node("DequantizeLinear", "a b", "w", axis=1, block_size=2)],
        [
            node("Gather", "a every", "rows"),
            node("Cast", "rows", "wide", to=FLOAT),
            node("Gather", "b every", "picked"),
            node("Concat", "picked picked", "j", axis=1),
            node("Mul", "wide j", "w"),
        ],
        [node("Cast", "a", "wide", to=FLOAT), node("Concat", "b b", "j", axis=1), node("Mul", "wide j", "w")],
    ],
)
def test_scales_in_a_graph_are_never_narrowed(tmp_path, out, nodes):
    weights = {"a": np.int8(random(1, SIDE, 2 * SIDE) * 30), "b": np.abs(X) / 100, "every": np.arange(SIDE)}
    model = make_model([*nodes, node("MatMul", "x w")], weights, opset=21, ir_version=10)
    source = save_model(tmp_path / "m", model)
    for options in [*NARROWINGS, {"rule": "b=f16"}]:
        streampack.build(source, out, target="onnx", **options)
        assert stored(out)["b"][0] == "float32"
        (found,), (expected,) = (
            ReferenceEvaluator(str(path)).run(None, {"x": X}) for path in (out / "model.onnx", source)
        )
        np.testing.assert_allclose(found, expected, atol=1e-2 if "compute" in options else 0)


@pytest.mark.parametrize("target", ["mace", "barracuda"])
def test_a_target_with_one_dtype_warns(tmp_path, out, target):
    nodes = [node("Add", "x c", "s"), node("Softmax", "s")]
    source = save_model(tmp_path / "m", make_model(nodes, {"c": ALIBI}, [value("x", [SIDE, SIDE])]))
    notes = streampack.build(source, out, target=target, dtype="f16").notes
    assert any(note.startswith("warning: this target narrows 'c', although a mask") for note in notes)
