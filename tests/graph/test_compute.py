"""--compute f16. ONNX Runtime's CPU widens most f16 ops, so ONNX's evaluator shows what true f16 does."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import cli, initializers, layers, make_model, mlp, random, run, save_model, stored, value

import streampack

F16, F32 = TensorProto.FLOAT16, TensorProto.FLOAT
W = random(1, 40, 40) / 6
X = random(0, 4, 40)


def node(op, inputs, outputs="y", **attributes):
    return helper.make_node(op, [name.strip("_") for name in inputs.split()], outputs.split(), **attributes)


def f32(*values):
    return np.float32(values[0] if len(values) == 1 else values)


@pytest.fixture
def check(tmp_path, out):
    def compare(model, feeds=None, tolerance=4e-3, true_f16=True, **options):
        """Returns the op types that have an f16 result."""
        feeds = feeds or {"x": X}
        source = save_model(tmp_path / "m.onnx", model)
        streampack.build(source, out, target="onnx", compute="f16", **options)
        result, expected = onnx.load(out / "model.onnx"), run(source, **feeds)
        assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
        all_found = [run(out / "model.onnx", **feeds)]
        all_found += [ReferenceEvaluator(result).run(None, feeds)] if true_f16 else []
        for found, wanted in (pair for outputs in all_found for pair in zip(outputs, expected, strict=True)):
            np.testing.assert_allclose(
                found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), strict=True
            )
        return half_ops(result.graph)

    return compare


def half_ops(graph):
    found = []
    for op in graph.node:
        found += [op.op_type] if op.op_type != "Cast" and "__f16" in op.output[0] else []
        found += [inner for attribute in op.attribute for inner in half_ops(attribute.g)]
    return found


def dtypes(out):
    return {name: dtype for name, (dtype, _, _) in stored(out).items()}


def test_a_chain_has_two_casts(check, out):
    nodes = [node("Gemm", "x w b", "h"), node("Relu", "h", "r"), node("MatMul", "r w")]
    model = make_model(nodes, {"w": W, "b": random(2, 40)})
    model.graph.value_info.extend([value("h", [4, 40]), value("w", [40, 40])])
    assert check(model) == ["Gemm", "Relu", "MatMul"]
    assert streampack.inspect(out).ops["Cast"] == 2
    assert dtypes(out) == {"w": "float16", "b": "float16"}


def test_existing_casts_keep_their_meaning(check):
    nodes = [
        node("Cast", "x", "narrow", to=F16),
        node("Cast", "narrow", "wide", to=F32),
        node("MatMul", "wide w", "h"),
        node("Cast", "h", "same", to=F32),
        node("Cast", "same", "double", to=TensorProto.DOUBLE),
        node("CastLike", "double h", "like"),
        node("Add", "like h"),
    ]
    assert check(make_model(nodes, {"w": W}, outputs=[value("y"), value("same")])) == ["MatMul", "Add"]


@pytest.mark.parametrize(("opset", "inputs"), [(10, "r scales"), (13, "r _ scales")])
def test_resize_scales_stay_exact(check, opset, inputs):
    nodes = [node("Mul", "s one", "scales"), node("Relu", "x", "r"), node("Resize", inputs, mode="linear")]
    weights = {"s": f32(1, 1, 1, 1.0004), "one": f32(1)}
    feeds = {"x": random(0, 1, 1, 1, 5000)}
    assert check(make_model(nodes, weights, opset=opset), feeds, true_f16=False) == ["Relu", "Resize"]


def test_a_computed_length_stays_exact(check):
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "sizes", to=F32),
        node("Mul", "sizes k", "scaled"),
    ]
    nodes += [
        node("Cast", "scaled", "wanted", to=TensorProto.INT64),
        node("ConstantOfShape", "wanted", "zeros"),
    ]
    nodes += [node("Cosh", "zeros")]
    assert check(make_model(nodes, {"k": f32(1.0004)}), {"x": random(0, 5001)}) == ["Cosh"]


LOWEST = np.finfo(np.float32).min
CAUSAL = np.triu(np.full((80, 80), LOWEST, np.float32), 1)
MASKS = {
    "multiplied": ([node("Mul", "hidden lowest", "mask"), node("Add", "s mask", "m")], {"lowest": LOWEST}),
    "selected": (
        [node("Cast", "hidden", "flags", to=TensorProto.BOOL), node("Where", "flags lowest s", "m")],
        {"lowest": f32(-1e9)},
    ),
    "a large constant": ([node("Add", "s causal", "m")], {"causal": CAUSAL}),
    "filled": (
        [
            node("Shape", "s", "shape"),
            node("ConstantOfShape", "shape", "full", value=numpy_helper.from_array(f32([LOWEST]))),
            node("Trilu", "full one", "mask"),
            node("Add", "s mask", "m"),
        ],
        {"one": np.int64(1)},
    ),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_stays_f32_up_to_its_softmax(check, mask):
    masking, constants = MASKS[mask]
    nodes = [node("MatMul", "x w", "s"), *masking, node("Softmax", "m", "p"), node("MatMul", "p v")]
    weights = {"w": random(1, 40, 80) / 6, "v": random(2, 80, 40), **constants}
    hidden = np.float32(random(3, 80, 80) > 0)
    hidden[0] = 1  # a row of infinities would give NaN
    model = make_model(nodes, weights, [value("x"), value("hidden")])
    assert check(model, {"x": random(0, 80, 40), "hidden": hidden}, dtype="f16") == ["MatMul", "MatMul"]


NORMS = {
    "layer": [
        node("Pow", "h two", "q"),
        node("ReduceMean", "q", "v", axes=[-1]),
        node("Add", "v eps", "e"),
        node("Sqrt", "e", "d"),
        node("Div", "h d", "n"),
    ],
    "RMS": [
        node("Mul", "h h", "q"),
        node("ReduceMean", "q", "v", axes=[-1]),
        node("Add", "v eps", "e"),
        node("Sqrt", "e", "d"),
        node("Reciprocal", "d", "i"),
        node("Mul", "h i", "n"),
    ],
    "clipped": [node("Abs", "h", "a"), node("Clip", "a eps", "d"), node("Div", "h d", "n")],
}


@pytest.mark.parametrize("norm", NORMS)
def test_epsilons_and_variances(check, norm):
    nodes = [node("Relu", "x", "h"), *NORMS[norm], node("MatMul", "n w")]
    x = X * f32(0, 1, 1000, 0.01)[:, None]
    half = check(make_model(nodes, {"w": W, "two": f32(2), "eps": f32(1e-12)}), {"x": x})
    assert [op for op in half if op != "Abs"] == ["Relu", "MatMul"]


def test_positions_stay_f32_up_to_their_sine(check):
    nodes = [
        node("Cast", "x", "p", to=F32),
        node("Mul", "p rates", "a"),
        node("Sin", "a", "s"),
        node("MatMul", "s w"),
    ]
    model = make_model(nodes, {"w": W, "rates": np.abs(random(2, 40))}, [value("x", None, TensorProto.INT64)])
    assert check(model, {"x": np.arange(70_000, 70_004)[:, None]}) == ["MatMul"]


ANGLES = {
    "expanded rates": [
        node("Expand", "rates sizes", "wide"),
        node("MatMul", "x wide", "a"),
    ],
    "computed rates": [node("Mul", "rates k", "e"), node("Exp", "e", "r"), node("Mul", "x r", "a")],
    "a phase": [node("Mul", "x rates", "t"), node("Add", "t k", "a")],
}


@pytest.mark.parametrize("angle", ANGLES)
def test_float_positions_and_their_rates_stay_f32(check, angle):
    nodes = [*ANGLES[angle], node("Cos", "a", "s"), node("MatMul", "s w")]
    weights = {"w": W, "rates": np.abs(random(2, 1, 40)), "sizes": np.array([1, 40]), "k": f32(-0.3)}
    assert check(make_model(nodes, weights), {"x": f32(997.3, 4001.7)[:, None]}) == ["MatMul"]


@pytest.mark.parametrize("limit", [[node("Identity", "high", "top")], [node("Sub", "one low", "top")]])
def test_a_probability_is_kept_from_one(check, limit):
    nodes = [*limit, node("Sigmoid", "x", "s"), node("Clip", "s low top", "p"), node("Sub", "one p", "q")]
    nodes += [node("Div", "p q", "odds"), node("Log", "odds")]
    model = make_model(nodes, {"one": f32(1), "low": f32(1e-4), "high": f32(1 - 1e-4)})
    assert check(model, {"x": f32(-10, 0.5, 10)}) == ["Sigmoid"]


@pytest.mark.parametrize(
    "making", [node("Cast", "integer", "huge", to=F32), node("Mul", "thousand thousand", "huge")]
)
def test_a_huge_constant_that_is_computed(check, making):
    nodes = [making, node("Mul", "x huge", "m"), node("Abs", "m", "a"), node("Tanh", "a", "t")]
    model = make_model([*nodes, node("MatMul", "t w")], {"w": W, "integer": 10**6, "thousand": f32(1000)})
    assert check(model) == ["MatMul"]


def test_a_large_weight_that_is_tiny_throughout(check, out):
    tiny = random(1, 40, 400) * 1e-8
    tiny[:20] = 0
    assert check(mlp({"w": tiny})) == []
    assert dtypes(out) == {"w": "float32"}


@pytest.mark.parametrize(
    ("between", "dtype", "options"),
    [
        (node("Cast", "w", "v", to=F32), np.float64, {}),
        (node("Cast", "w", "v", to=F32), np.float32, {}),
        (node("Transpose", "w", "v"), np.float32, {"keep_f32": "Transpose"}),
    ],
)
def test_an_overflow_is_found_behind_other_ops(check, between, dtype, options):
    large = random(1, 80, 80).astype(dtype)
    large[70, 4] = 1e5
    model, feeds = make_model([between, node("MatMul", "x v")], {"w": large}), {"x": random(0, 2, 80)}
    with pytest.raises(streampack.ConversionError, match=r"tensor 'w' overflows"):
        check(model, feeds, **options)
    assert check(model, feeds, rule="w=keep", **options) == []


def test_a_kept_op_gets_its_weight_unrounded(check):
    nodes = [node("Transpose", "w", "t"), node("MatMul", "x t")]
    assert check(make_model(nodes, {"w": W}), tolerance=1e-6, keep_f32="MatMul") == []


BATCH_FIRST = node("Transpose", "j", "t", perm=[1, 0, 2])
JOINED = [node("Relu", "x", "r"), node("Concat", "r r", "j", axis=0)]
TRANSPOSED = {
    "an input": [node("Transpose", "x", "t", perm=[1, 0, 2]), node("MatMul", "t w")],
    "an f16 value": [*JOINED, BATCH_FIRST, node("MatMul", "t w")],
    "the second operand": [*JOINED, node("Transpose", "j", "t", perm=[1, 2, 0]), node("MatMul", "w t")],
    "scaled": [*JOINED, BATCH_FIRST, node("Mul", "t two", "s"), node("MatMul", "s w")],
    "in two steps": [
        *JOINED,
        node("Transpose", "j", "u", perm=[1, 2, 0]),
        node("Transpose", "u", "t", perm=[0, 2, 1]),
        node("MatMul", "t w"),
    ],
}


@pytest.mark.parametrize("keep_f32", [None, "MatMul"])
@pytest.mark.parametrize("case", TRANSPOSED)
def test_a_transposed_batch_loads(tmp_path, out, check, case, keep_f32):
    model = make_model(TRANSPOSED[case], {"w": W, "two": f32(2)}, [value("x", [2, 5, 40])])
    streampack.build(save_model(tmp_path / "m", model), out, target="onnx", compute="f16", keep_f32=keep_f32)
    loading = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", loading, out / "model.onnx"], check=False).returncode == 0
    check(model, {"x": random(0, 2, 5, 40)}, keep_f32=keep_f32)
    assert dtypes(out)["w"] == ("float32" if keep_f32 else "float16")


# From scores between -30 and 30 to ordinary results, by way of values that f16 cannot hold.
EXTREMES = {
    "the log of a softmax": [node("Softmax", "s", "p"), node("Log", "p")],
    "reshaped, with an epsilon": [
        node("Softmax", "s", "p"),
        node("Transpose", "p", "t"),
        node("Add", "t eps", "e"),
        node("Log", "e"),
    ],
    "the log of a sigmoid's complement": [
        node("Div", "s five", "d"),
        node("Sigmoid", "d", "p"),
        node("Sub", "one p", "q"),
        node("Log", "q"),
    ],
    "a mixture": [node("Softmax", "s", "p"), node("MatMul", "p identity", "m"), node("Log", "m")],
    "a softplus by hand": [node("Exp", "s", "e"), node("Add", "e one", "a"), node("Log", "a")],
    "a softmax by hand": [node("Exp", "s", "e"), node("ReduceSum", "e", "t"), node("Div", "e t")],
    "a reciprocal": [node("Softmax", "s", "p"), node("Reciprocal", "p", "r"), node("Mul", "r p")],
    "an exponential as the output": [node("Exp", "s")],
    "a magnitude": [
        node("Mul", "s hundred", "h"),
        node("Mul", "h h", "q"),
        node("Add", "q one", "a"),
        node("Sqrt", "a"),
    ],
    "the best of a beam": [node("Softmax", "s", "p"), node("TopK", "p all", "t i"), node("Log", "t")],
    "a Gemm between": [node("Softmax", "s", "p"), node("Gemm", "p identity", "m"), node("Log", "m")],
    "attention by hand": [
        node("Exp", "s", "e"),
        node("MatMul", "e identity", "m"),
        node("ReduceSum", "e", "t"),
        node("Div", "m t", "q"),
        node("Tanh", "q"),
    ],
    "a norm by Einsum": [
        node("Mul", "s hundred", "h"),
        node("Einsum", "h h", "q", equation="ij,ij->i"),
        node("Sqrt", "q"),
    ],
    "Softplus": [node("Softplus", "s")],
    "LogSoftmax": [node("LogSoftmax", "s")],
    "ReduceL2": [node("Mul", "s hundred", "h"), node("ReduceL2", "h")],
}


@pytest.mark.parametrize("case", EXTREMES)
def test_exponentials_stay_f32_until_they_are_undone(check, case):
    identity = np.eye(40, dtype=np.float32)
    constants = {"one": f32(1), "five": f32(5), "hundred": f32(100), "eps": f32(1e-10), "identity": identity}
    model = make_model(
        [node("MatMul", "x w", "s"), *EXTREMES[case]], {"w": identity, "all": [40], **constants}
    )
    assert "MatMul" in check(model, {"x": np.arange(-30, 30, 1.5, np.float32)[None]})


def test_a_batch_norm_with_tiny_variances(check):
    variances = np.where(np.arange(40) % 2, 1, 1e-9).astype(np.float32)
    weights = {"w": W, "g": np.sqrt(variances), "b": random(2, 40), "var": variances}
    nodes = [node("BatchNormalization", "x g b b var", "n", epsilon=1e-12), node("MatMul", "n w")]
    assert check(make_model(nodes, weights)) == ["MatMul"]


def test_a_computed_bias_stays_f32_up_to_its_softmax(check):
    nodes = [node("Cast", "at", "p", to=F32), node("Mul", "p slope", "bias"), node("MatMul", "x w", "s")]
    nodes += [node("Add", "s bias", "m"), node("Softmax", "m")]
    model = make_model(nodes, {"w": W, "slope": f32(0.7)}, [value("x"), value("at", None, TensorProto.INT64)])
    assert check(model, {"x": X, "at": np.arange(5000, 5040)}) == ["MatMul"]


def test_weights_that_stay_f32_are_named(tmp_path, out):
    weights = {"given": W, "faint": W * 1e-9, "w": W}
    source = save_model(tmp_path / "m", mlp(weights, inputs=[value("x"), value("given", [40, 40])]))
    notes = streampack.build(source, out, compute="f16").notes
    assert any(note.startswith("the dtype of 'given' is kept: callers can override it") for note in notes)
    assert any(note.startswith("the dtype of 'faint'") for note in notes)


def test_with_int8_on_an_old_opset(check):
    nodes = [node("MatMul", "x w", "h"), node("Clip", "h", "c", min=0.0, max=6.0)]
    model = make_model([*nodes, node("Pad", "c", pads=[0, 1, 0, 1])], {"w": W}, opset=10)
    assert check(model, tolerance=2e-2, true_f16=False, dtype="int8") == ["MatMul"]


def test_int8_leaves_a_mask_alone(check, out):
    nodes = [node("MatMul", "x w", "s"), node("Add", "s bias", "m"), node("Softmax", "m")]
    model = make_model(nodes, {"w": random(1, 40, 80) / 6, "bias": CAUSAL + random(2, 80, 80)})
    assert check(model, {"x": random(0, 80, 40)}, 2e-2, true_f16=False, dtype="int8") == ["MatMul"]
    assert dtypes(out) == {"w": "int8", "w.scale": "float32", "bias": "float32"}


def test_subgraphs_read_outer_values_and_shadow_names(check, out):
    def branch(nodes, weights):
        return helper.make_graph(nodes, "branch", [], [value("b")], initializers(weights))

    choice = node(
        "If",
        "flag",
        "chosen",
        then_branch=branch([node("MatMul", "state w", "b")], {}),
        else_branch=branch([node("MatMul", "h w", "b")], {"w": W.T}),
    )
    flag, count = value("flag", [], TensorProto.BOOL), value("i", [], TensorProto.INT64)
    body = helper.make_graph(
        [choice, node("Add", "chosen h", "next"), node("Identity", "again", "go")],
        "body",
        [count, value("again", [], TensorProto.BOOL), value("state")],
        [value("go", [], TensorProto.BOOL), value("next"), value("chosen")],
    )
    nodes = [node("Tanh", "x", "h"), node("Loop", "n yes h", "last all", body=body), node("Relu", "last")]
    weights = {"w": W, "n": np.int64(3), "yes": np.True_}
    model = make_model(nodes, weights, [value("x"), flag], [value("y"), value("all")])
    for condition in (True, False):
        half = check(model, {"x": X, "flag": np.array(condition)}, true_f16=False)
        assert sorted(half) == ["Add", "MatMul", "MatMul", "Relu", "Tanh"]
    assert dtypes(out)["w"] == dtypes(out)["w#2"] == "float16"


def test_a_huge_value_that_a_loop_carries(check):
    flags = [value(name, [], TensorProto.BOOL) for name in ("again", "go")]
    steps = [
        node("Identity", "again", "go"),
        node("Neg", "state", "flipped"),
        node("Add", "flipped huge", "next"),
    ]
    body = helper.make_graph(
        steps,
        "body",
        [value("i", [], TensorProto.INT64), flags[0], value("state")],
        [flags[1], value("next")],
    )
    nodes = [node("Loop", "n yes x", "last", body=body), node("Abs", "last")]
    assert check(make_model(nodes, {"n": np.int64(3), "yes": np.True_, "huge": f32(1e9)})) == []


@pytest.mark.parametrize("name", ["second", "Gemm", "y", "sec*"])
def test_a_weight_shared_with_an_op_that_is_kept(check, out, name):
    nodes = [node("MatMul", "x w", "h"), node("Gemm", "h w", name="second")]
    assert check(make_model(nodes, {"w": W}), keep_f32=name) == ["MatMul"]
    assert dtypes(out) == {"w": "float32"}


@pytest.mark.parametrize("options", [{}, {"dtype": "int8"}, {"keep_f32": "Gemm"}], ids=str)
def test_a_weight_that_overflows_is_an_error_with_a_way_out(check, options):
    large = random(1, 40, 400)
    large[3, 4] = 1e5
    nodes = [node("Tanh", "x", "h"), node("MatMul", "h w"), node("Gemm", "h w", "z")]
    model = make_model(nodes, {"w": large}, outputs=[value("y"), value("z")])
    with pytest.raises(streampack.ConversionError, match=r"tensor 'w' .*overflows.*--rule NAME=keep"):
        check(model, **options)
    assert check(model, rule="w=keep", **options) == ["Tanh"]


def test_with_int8_storage(check, out):
    assert check(mlp({"w": W}), tolerance=2e-2, true_f16=False, dtype="int8") == ["MatMul"]
    assert dtypes(out) == {"w": "int8", "w.scale": "float32"}


def test_functions_are_inlined(check, out):
    body = [node("Constant", "", "c", value=numpy_helper.from_array(W)), node("MatMul", "a c", "b")]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    functions = [helper.make_function("local", "Layer", ["a"], ["b"], body, opsets[:1])]
    nodes = [node("Layer", "x", "h", domain="local"), node("Layer", "h", domain="local")]
    model = make_model(nodes, functions=functions, opset_imports=opsets)
    assert check(model) == ["MatMul", "MatMul"]
    assert dtypes(out) == {"c": "float16"}
    assert check(model, keep_f32="Layer") == []


def test_an_unknown_op_and_nodes_out_of_order(check):
    nodes = [
        node("MatMul", "g w"),
        node("Gelu", "h", "g", domain="com.microsoft"),
        node("MatMul", "x w", "h"),
    ]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    assert check(make_model(nodes, {"w": W}, opset_imports=opsets), true_f16=False) == ["MatMul", "MatMul"]


def test_a_weight_that_callers_can_override(check):
    model = mlp({"w": W}, inputs=[value("x"), value("w", [40, 40])])
    assert check(model) == check(model, {"x": X, "w": W.T.copy()}) == ["MatMul"]


def test_a_rule_converts_only_its_tensor(tmp_path, out):
    source = save_model(tmp_path / "m", mlp(layers(3)))
    streampack.build(source, out, dtype="f16")
    assert streampack.build(source, out, compute="f16", incremental=True).converted == 0
    assert streampack.build(source, out, compute="f16", incremental=True, rule="w1=keep").converted == 1
    assert streampack.verify(out, source).ok


def test_storage_alone_is_said_once(tmp_path, out):
    def said(*options):
        source = save_model(tmp_path / "m", mlp(layers(3)))
        return cli("build", source, "-o", out, "--incremental", *options).stderr.count("narrows storage only")

    assert [said("--dtype", "f16"), said("--dtype", "f16"), said("--dtype", "f16", "--compute", "f16")] == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep_f32": "Conv"}, "'Conv' matches no op type"),
        ({"keep_f32": "MatMul", "compute": None}, "needs --compute"),
        ({"dtype": "bf16"}, "not with --dtype bf16"),
        ({"weights_only": True}, "needs a graph"),
        ({"target": "safetensors"}, "does not use --compute"),
    ],
)
def test_bad_usage(tmp_path, out, options, cause):
    with pytest.raises(streampack.UsageError, match=cause):
        streampack.build(save_model(tmp_path / "m", mlp(layers(1))), out, **{"compute": "f16"} | options)
