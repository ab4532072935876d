"""A narrow table is looked up, or multiplied with, without ever being restored whole."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from int8_reference import restored
from onnx import TensorProto, helper
from support import make_model, random, rounded, run, save_model, value

import streampack

IDS = value("ids", None, TensorProto.INT64)
TABLE = random(0, 3000, 64)


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(), [output], **attributes)


def loaded(path):
    """The graph as ONNX Runtime runs it with its default options."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(str(path), options)
    return onnx.load(options.optimized_model_filepath, load_external_data=False).graph


def restores_the_table(graph):
    tables = {tensor.name: tensor for tensor in graph.initializer if np.prod(tensor.dims) >= TABLE.size}
    return any(tensor.data_type == TensorProto.FLOAT for tensor in tables.values()) or any(
        op.op_type in ("Cast", "DequantizeLinear") and op.input[0] in tables for op in graph.node
    )


@pytest.mark.parametrize("dtype", ["f16", "bf16", "int8"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("axes", [(0, 0), (1, 1), (-1, -1), (0, 2), (2, 0), (1, 2)])
@pytest.mark.usefixtures("no_waiting")
def test_rows_equal_those_of_the_restored_table(tmp_path, out, axes, order, dtype):
    table = random(0, 10, 11, 12)
    nodes = [node("Identity", "w", "i"), node("Transpose", "i", "t", perm=order)]
    nodes += [node("Gather", "t ids", name, axis=axis) for name, axis in zip("yz", axes, strict=True)]
    source = save_model(tmp_path / "m", make_model(nodes, {"w": table}, [IDS], [value("y"), value("z")]))
    streampack.build(source, out, target="onnx", dtype=dtype)
    if dtype == "int8":
        table = restored(table, streampack.inspect(out).tensors[0].scale_axis)
    else:
        table = rounded(table, np.float16 if dtype == "f16" else ml_dtypes.bfloat16)
    for ids in map(np.int64, (3, [1, -1, 1], [[0, 9], [4, -10]], [])):
        for found, axis in zip(run(out / "model.onnx", ids=np.asarray(ids)), axes, strict=True):
            np.testing.assert_array_equal(found, table.transpose(order).take(ids, axis), strict=True)


LOOKUP = [node("Gather", "w ids", "e"), node("Tanh", "e", "h")]
HEADS = {
    "none": [node("Identity", "h")],
    "MatMul": [node("Transpose", "w", "t"), node("MatMul", "h t")],
    "Gemm": [node("Gemm", "h w", transB=1)],
}


@pytest.mark.parametrize(
    ("head", "options"),
    [
        *((head, {"dtype": "int8"}) for head in HEADS),
        *(("none", {"dtype": dtype}) for dtype in ("f16", "bf16")),
        ("none", {"compute": "f16"}),
        ("none", {"compute": "f16", "dtype": "int8"}),
    ],
    ids=str,
)
def test_onnx_runtime_holds_no_table_in_f32(tmp_path, out, head, options):
    model = make_model([*LOOKUP, *HEADS[head]], {"w": TABLE}, [value("ids", [5], TensorProto.INT64)])
    source, ids = save_model(tmp_path / "m", model), np.arange(5)
    streampack.build(source, out, target="onnx", **options)
    assert restores_the_table(loaded(source)) and not restores_the_table(loaded(out / "model.onnx"))
    (found,), (expected,) = run(out / "model.onnx", ids=ids), run(source, ids=ids)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
    assert streampack.inspect(out).live_bytes < 0.52 * TABLE.nbytes


@pytest.mark.parametrize(("axis", "steps"), [(0, ""), (-2, "two"), (1, "")])
def test_a_table_is_sliced_first(tmp_path, out, axis, steps):
    nodes = [node("Slice", f"w one ids axis {steps}", "s"), node("Neg", "s")]
    model = make_model(nodes, {"w": TABLE, "one": [1], "two": [2], "axis": [axis]}, [IDS])
    streampack.build(save_model(tmp_path / "m", model), out, target="onnx", dtype="int8")
    expected = -restored(TABLE, 0).take(range(1, 9, 2 if steps else 1), axis)
    np.testing.assert_array_equal(run(out / "model.onnx", ids=np.array([9]))[0], expected)
    assert not restores_the_table(loaded(out / "model.onnx"))


def test_a_transposed_weight_that_is_no_table_keeps_its_activations_exact(tmp_path, out):
    x, source = (
        random(1, 2, 64),
        save_model(tmp_path / "m", make_model([node("Gemm", "x w", transB=1)], {"w": TABLE})),
    )
    streampack.build(source, out, target="onnx", dtype="int8")
    np.testing.assert_allclose(run(out / "model.onnx", x=x)[0], x @ restored(TABLE, 0).T, atol=1e-4)


def test_a_lookup_in_a_subgraph_and_a_table_that_is_an_output(tmp_path, out):
    branches = {
        f"{name}_branch": helper.make_graph([node("Gather", "w ids", name)], name, [], [value(name)])
        for name in ("then", "else")
    }
    nodes, ids = [node("If", "yes", **branches)], np.array([7, 2])
    for outputs in (["y"], ["y", "w"]):
        model = make_model(nodes, {"w": TABLE, "yes": np.True_}, [IDS], list(map(value, outputs)))
        streampack.build(save_model(tmp_path / "m", model), out, target="onnx", dtype="int8")
        assert ("DequantizeLinear" in streampack.inspect(out).ops) == ("w" in outputs)
        expected = [restored(TABLE, 0)[ids], restored(TABLE, 0)]
        for found, wanted in zip(run(out / "model.onnx", ids=ids), expected, strict=False):
            np.testing.assert_array_equal(found, wanted)


def test_a_folder_that_restores_whole_tables_still_verifies(tmp_path, out, monkeypatch):
    source = save_model(tmp_path / "m", make_model([*LOOKUP, *HEADS["MatMul"]], {"w": TABLE}, [IDS]))
    with monkeypatch.context() as patch:
        patch.setattr("streampack.graph.fitting.restore_late", lambda *_: None)
        patch.setattr("streampack.commands.build.release", lambda: ["an earlier one"])
        streampack.build(source, out, target="onnx", dtype="int8")
    result = streampack.verify(out, source)
    assert result.ok and "this release would write it otherwise" in result.notes[0]
    report = streampack.build(
        source, out, target="onnx", dtype="int8", incremental=True, report=tmp_path / "r"
    )
    assert report.converted == 0 and "model.onnx" in report.files_written
