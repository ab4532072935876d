"""Built models run in ONNX Runtime, and give exactly what the source gives with rounded weights."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import (
    initializers,
    layers,
    make_model,
    mlp,
    random,
    rounded,
    run,
    save,
    save_model,
    stored,
    value,
)

import streampack

X = random(99, 2, 40)
node = helper.make_node
STORAGE = {"keep": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def constant(name, array):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(array)))


def check(tmp_path, make, dtype, feeds=None, external=False, **options):
    """`make(w)` builds a model, and passes each weight that should be narrowed through `w`."""
    source = tmp_path / "source.onnx"
    onnx.save(
        make(lambda array: array),
        source,
        save_as_external_data=external,
        convert_attribute=True,
        size_threshold=0,
    )
    reference = save_model(tmp_path / "reference.onnx", make(lambda array: rounded(array, STORAGE[dtype])))
    report = streampack.build(source, tmp_path / "out", target="onnx", dtype=dtype, **options)
    for feed in feeds or [{"x": X}]:
        for found, expected in zip(
            run(tmp_path / "out/model.onnx", **feed), run(reference, **feed), strict=True
        ):
            np.testing.assert_array_equal(found, expected, strict=True)
    return report, onnx.load(tmp_path / "out/model.onnx")


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", STORAGE)
def test_only_large_weights_are_narrowed(tmp_path, dtype, external):
    def make(w):
        weights = {"w": w(random(0, 40, 40)), "w__float16": random(1, 40, 25), "long": random(2, 2000)}
        nodes = [node("MatMul", ["x", "w"], ["a"]), node("MatMul", ["a", "w__float16"], ["y"])]
        return make_model(
            nodes, weights | {"mask": np.float32(-3.4e38)}, [value("x", [2, 40])], [value("y", [2, 25])]
        )

    _, model = check(tmp_path, make, dtype, external=external)
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)
    assert (model.graph.input, model.graph.output) == (make(np.copy).graph.input, make(np.copy).graph.output)
    assert {name: dtype for name, (dtype, _, _) in stored(tmp_path / "out").items()} == {
        "w": np.dtype(STORAGE[dtype]).name,
        **dict.fromkeys(["w__float16", "long", "mask"], "float32"),
    }


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(("dtype", "opset"), [("keep", 17), ("f16", 17), ("bf16", 17), ("bf16", 11)])
def test_weights_in_constants_and_nested_subgraphs(tmp_path, dtype, opset, external):
    def make(w):
        def branch(seed):
            nodes = [node("MatMul", ["state", "w"], ["a"]), node("MatMul", ["a", "outer"], ["b"])]
            return helper.make_graph(
                nodes, "branch", [], [value("b")], initializers({"w": w(random(seed, 40, 40))})
            )

        body = helper.make_graph(
            [
                constant("c", w(random(3, 40, 40))),
                node("If", ["flag"], ["chosen"], then_branch=branch(1), else_branch=branch(2)),
                node("MatMul", ["chosen", "c"], ["next"]),
                node("Identity", ["go"], ["go_on"]),
            ],
            "body",
            [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL), value("state")],
            [value("go_on", [], TensorProto.BOOL), value("next")],
        )
        nodes = [
            constant("trips", 2),
            constant("yes", True),
            node("Loop", ["trips", "yes", "x"], ["y"], body=body),
        ]
        inputs = [value("x"), value("flag", [], TensorProto.BOOL)]
        return make_model(nodes, {"outer": w(random(4, 40, 40))}, inputs, opset=opset)

    check(tmp_path, make, dtype, [{"x": X, "flag": np.array(flag)} for flag in (True, False)], external)
    assert set(stored(tmp_path / "out")) >= {"outer", "c", "w", "w#2"}


def with_function(w, opset=17):
    by_reference = node("Constant", [], ["given"])
    by_reference.attribute.add(name="value", type=onnx.AttributeProto.TENSOR, ref_attr_name="weight")
    nodes = [
        constant("own", w(random(0, 40, 40))),
        by_reference,
        node("MatMul", ["a", "own"], ["b"]),
        node("MatMul", ["b", "given"], ["c"]),
    ]
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    function = helper.make_function("local", "Layer", ["a"], ["c"], nodes, imports[:1], ["weight"])
    call = node("Layer", ["x"], ["y"], domain="local", weight=numpy_helper.from_array(random(1, 40, 40)))
    return make_model([call], functions=[function], opset_imports=imports)


@pytest.mark.parametrize("dtype", STORAGE)
def test_weights_in_functions(tmp_path, dtype):
    report, _ = check(tmp_path, with_function, dtype)
    assert report.tensors == 2
    assert any("'y.weight' is kept" in note for note in report.notes) == (dtype != "keep")


def test_a_sparse_initializer(tmp_path):
    def make(w):
        model = make_model([node("MatMul", ["x", "w"], ["y"])])
        values, indices = initializers({"w": random(0, 800), "at": np.arange(0, 1600, 2)})
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [40, 40]))
        return model

    check(tmp_path, make, "f16")


def test_a_weight_that_is_an_output(tmp_path):
    def make(w):
        nodes = [constant("y", w(random(0, 40, 40)))]
        return make_model(nodes, {"w": w(random(1, 40, 40))}, outputs=[value("y"), value("w")])

    check(tmp_path, make, "f16")


@pytest.mark.parametrize("through_identity", [False, True])
def test_large_split_sizes_stay_inline(tmp_path, through_identity):
    def make(w):
        parts = [f"p{index}" for index in range(200)]
        nodes = [
            node("Identity", ["sizes"], ["same"]),
            node("Split", ["x", "same" if through_identity else "sizes"], parts),
            node("Concat", parts[::-1], ["y"], axis=0),
        ]
        return make_model(nodes, {"sizes": np.ones(200, np.int64)}, [value("x", [200])])

    check(tmp_path, make, "keep", [{"x": random(0, 200)}])


def test_a_rule_narrows_small_tensors_but_never_a_resize_scale(tmp_path):
    def make(w):
        nodes = [node("Add", ["x", "bias"], ["a"]), node("Resize", ["a", "", "scales"], ["y"])]
        return make_model(nodes, {"bias": w(random(0, 40)), "scales": np.array([1, 1.1], np.float32)})

    report, _ = check(tmp_path, make, "f16", rule="*=f16")
    assert report.notes[0] == "the dtype of 'scales' is kept: rounding would change a shape"


COMPUTED_SCALES = {
    "scales": [node("Concat", ["one", "factor"], ["s"], axis=0), node("Resize", ["a", "", "s"], ["y"])],
    "sizes": [
        node("Shape", ["a"], ["shape"]),
        node("Cast", ["shape"], ["as_float"], to=TensorProto.FLOAT),
        node("Mul", ["as_float", "factor"], ["scaled"]),
        node("Cast", ["scaled"], ["s"], to=TensorProto.INT64),
        node("Resize", ["a", "", "", "s"], ["y"]),
    ],
}


@pytest.mark.parametrize("form", COMPUTED_SCALES)
def test_a_rule_never_narrows_what_a_shape_is_computed_from(tmp_path, form):
    def make(w):
        weights = {"bias": w(random(0, 40)), "one": np.ones(1, np.float32), "factor": np.float32([1.6])}
        return make_model([node("Add", ["x", "bias"], ["a"]), *COMPUTED_SCALES[form]], weights)

    check(tmp_path, make, "f16", rule="*=f16")


def test_the_value_of_a_pad_is_no_shape(tmp_path):
    def make(w):
        weights = {"pads": np.ones(4, np.int64), "fill": w(np.float32([0.1]))}
        return make_model([node("Pad", ["x", "pads", "fill"], ["y"])], weights)

    assert not any("kept" in note for note in check(tmp_path, make, "f16", rule="fill=f16")[0].notes)


def test_a_subgraph_weight_that_shadows_an_outer_one(tmp_path):
    def make(w):
        def branch(seed):
            inner = initializers({"k": random(seed, 40, 40)})
            return helper.make_graph([node("Neg", ["k"], [f"n{seed}"])], "b", [], [value(f"n{seed}")], inner)

        nodes = [
            node("If", ["c"], ["z"], then_branch=branch(1), else_branch=branch(2)),
            node("Sum", ["z", "k", "other"], ["y"]),
        ]
        weights = {"k": random(0, 40, 40), "other": w(random(3, 40, 40))}
        return make_model(nodes, weights, inputs=[value("c", [], TensorProto.BOOL)])

    check(tmp_path, make, "f16", [{"c": np.array(True)}])


def test_e8m0_scales_keep_their_dtype(tmp_path):
    def make(w):
        scales = {"s": np.full((40, 40), 2.0**-27, ml_dtypes.float8_e8m0fnu)}
        return make_model([node("Cast", ["s"], ["y"], to=TensorProto.FLOAT)], scales, opset=24, ir_version=12)

    check(tmp_path, make, "f16")


def test_a_model_whose_only_standard_ops_are_in_functions(tmp_path):
    def make(w):
        model = with_function(w, opset=14)
        del model.opset_import[0]
        return model

    check(tmp_path, make, "f16")


def listing_weights_as_inputs(w, **fields):
    model = mlp({"w": w(random(0, 40, 40))}, **fields)
    model.graph.initializer.extend(initializers({"bias": random(1, 40)}))
    model.graph.input.extend([value("w", [40, 40]), value("bias", [40])])
    return model


@pytest.mark.parametrize("dtype", STORAGE)
def test_ir_3_gains_no_inputs(tmp_path, dtype):
    check(tmp_path, lambda w: listing_weights_as_inputs(w, ir_version=3, opset=8), dtype)
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    assert [item.name for item in session.get_inputs() + session.get_overridable_initializers()] == ["x"]


def test_an_overridable_weight_is_narrowed_only_by_a_rule(tmp_path):
    feeds = [{"x": X}, {"x": X, "w": random(5, 40, 40)}]
    report, _ = check(tmp_path, lambda w: listing_weights_as_inputs(np.copy), "f16", feeds)
    assert "callers can override it" in report.notes[0]
    report, model = check(tmp_path, listing_weights_as_inputs, "f16", rule="w=f16")
    assert "can no longer override 'w'" in report.notes[0]
    assert [item.name for item in model.graph.input] == ["x", "bias"]


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("source_type", [np.float64, np.float16, ml_dtypes.float8_e5m2])
def test_the_graph_keeps_computing_in_the_source_dtype(tmp_path, out, source_type, dtype):
    weight = random(0, 40, 40).astype(source_type)
    weight[0, 0] = np.inf
    model = make_model(
        [node("Cast", ["w"], ["y"], to=TensorProto.FLOAT)], {"w": weight}, opset=19, ir_version=9
    )
    streampack.build(save_model(tmp_path / "m.onnx", model), out, target="onnx", dtype=dtype)
    expected = rounded(weight, STORAGE.get(dtype, np.float32)).astype(np.float32)
    np.testing.assert_array_equal(
        ReferenceEvaluator(onnx.load(out / "model.onnx")).run(None, {})[0], expected
    )
    np.testing.assert_array_equal(run(out / "model.onnx", x=X)[0], expected)


def old_op(opset, op, *operands, **attributes):
    def make(w):
        weights = {f"operand{index}": np.array(operand, np.float32) for index, operand in enumerate(operands)}
        nodes = [node("MatMul", ["x", "w"], ["a"]), node(op, ["a", *weights], ["y"], **attributes)]
        model = make_model(nodes, weights | {"w": w(random(0, 40, 40))}, opset=opset, ir_version=6)
        helper.set_model_props(model, {"kept": "yes"})
        return model

    return make


OLD_OPS = {
    "Softmax": old_op(11, "Softmax"),
    "LogSoftmax": old_op(9, "LogSoftmax", axis=2),
    "Hardmax": old_op(11, "Hardmax"),
    "Unsqueeze": old_op(11, "Unsqueeze", axes=[0, 2]),
    "ReduceSum": old_op(11, "ReduceSum", axes=[1]),
    "Clip": old_op(7, "Clip", min=0.0),
    "Pad": old_op(7, "Pad", pads=[0, 0, 1, 1, 0, 0, 1, 1], value=2.0),
    "Slice": old_op(9, "Slice", starts=[1], ends=[3], axes=[2]),
    "Dropout": old_op(7, "Dropout", ratio=0.3),
    "Upsample": old_op(9, "Upsample", [1, 1, 1.7, 3], mode="linear"),
    "Resize nearest": old_op(10, "Resize", [1, 1, 1.7, 3]),
    "Resize linear": old_op(10, "Resize", [1, 1, 0.6, 1.7], mode="linear"),
    "another domain": old_op(11, "Gelu", domain="com.microsoft"),
}


@pytest.mark.parametrize("op", OLD_OPS)
def test_bf16_raises_the_opset_without_changing_results(tmp_path, op):
    def make(w):
        model = OLD_OPS[op](w)
        model.opset_import.insert(0, helper.make_opsetid("com.microsoft", 1))
        return model

    _, model = check(tmp_path, make, "bf16", [{"x": random(1, 2, 3, 5, 40)}])
    assert {entry.domain: entry.version for entry in model.opset_import} == {"": 13, "com.microsoft": 1}
    assert model.metadata_props[0].key == "kept"


@pytest.mark.parametrize("place", ["value_info", "output"])
def test_a_stale_rank_does_not_mislead_the_converter(tmp_path, place):
    def make(w):
        model = OLD_OPS["Softmax"](w)
        if place == "output":
            model.graph.input[0].CopyFrom(value("x", [2, 3, 5, 40]))
        getattr(model.graph, place).append(value("a", [30, 40]))
        return model

    check(tmp_path, make, "bf16", [{"x": random(1, 2, 3, 5, 40)}])


def test_bf16_with_a_domain_that_only_the_runtime_imports(tmp_path):
    check(tmp_path, OLD_OPS["another domain"], "bf16")


def overridable_scales(w):
    model = OLD_OPS["Resize nearest"](w)
    model.graph.input.append(value("operand0", [4]))
    return model


def on_f16(op, **attributes):
    nodes, outputs = [node(op, ["w"], ["y"], **attributes)], [value("y", dtype=TensorProto.FLOAT16)]
    return lambda w: make_model(nodes, {"w": random(0, 40, 40).astype("f2")}, outputs=outputs, opset=10)


def older_function(w):
    model = with_function(w, opset=12)
    model.opset_import[0].version = 13
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (overridable_scales, "other pixels"),
        (old_op(10, "Resize"), "other pixels"),
        (on_f16("Clip", min=0.0, max=6.0), "Clip a float32 operand"),
        (on_f16("Pad", pads=[1] * 4), "Pad a float32 operand"),
        (old_op(12, "SimplifiedLayerNormalization", [1] * 40), "is not a standard op"),
        (older_function, "the function 'Layer' has opset 12"),
        (old_op(10, "Resize", [1, 1, 0.6, 0.6]), "other pixels"),
        (
            old_op(11, "Resize", [], [1, 1, 2, 2], coordinate_transformation_mode="tf_half_pixel_for_nn"),
            "tf_half",
        ),
        (lambda w: with_function(w, opset=12), "local functions"),
    ],
)
def test_an_opset_that_cannot_be_raised_safely_is_refused(tmp_path, out, make, cause):
    source = save_model(tmp_path / "m.onnx", make(np.copy))
    with pytest.raises(streampack.ConversionError, match=f"bfloat16 needs opset 13.*{cause}"):
        streampack.build(source, out, target="onnx", dtype="bf16")


def test_a_loaded_model_keeps_its_values_through_rebuilds(tmp_path, out):
    weights = layers(3)
    source = save_model(tmp_path / "m.onnx", mlp(weights))
    streampack.build(source, out, target="onnx")
    session, expected = onnxruntime.InferenceSession(out / "model.onnx"), run(source, x=X)
    for incremental in (True, True, False):
        weights["w1"] += 1
        streampack.build(save_model(source, mlp(weights)), out, target="onnx", incremental=incremental)
        np.testing.assert_array_equal(run(out / "model.onnx", x=X), run(source, x=X))
        np.testing.assert_array_equal(session.run(None, {"x": X}), expected)


def test_it_needs_a_graph(tmp_path, out):
    with pytest.raises(streampack.UsageError, match="needs a graph"):
        streampack.build(save(tmp_path / "m", layers(1)), out, target="onnx")
    with pytest.raises(streampack.UsageError, match="--weights-only drops the graph"):
        streampack.build(save_model(tmp_path / "m", mlp(layers(1))), out, target="onnx", weights_only=True)
