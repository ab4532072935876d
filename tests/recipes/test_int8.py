import ml_dtypes
import numpy as np
import pytest
from int8_reference import quantized, restored
from onnx import TensorProto, helper, numpy_helper
from support import (
    cli,
    contents,
    data_file,
    layers,
    make_model,
    mlp,
    random,
    run,
    save,
    save_model,
    stored,
    value,
)
from toolchain import C99, call
from writers import WRITERS

import streampack
from streampack.engine import reducing


def gather_model(weight, axis):
    node = helper.make_node("Gather", ["w", "x"], ["y"], axis=axis)
    dtype = helper.np_dtype_to_tensor_dtype(weight.dtype)
    return make_model([node], {"w": weight}, [value("x", None, TensorProto.INT64)], [value("y", None, dtype)])


@pytest.mark.parametrize(
    "shape", [(1100, 1300), (3, 700_001), (700_001, 3), (5, 301, 7, 103), (2, 1, 600_000)], ids=str
)
def test_any_axis_in_any_number_of_windows(tmp_path, out, shape):
    weight = random(0, *shape) * np.exp(random(1, *shape))
    for axis in range(len(shape)):
        source = save_model(tmp_path / "m", gather_model(weight, axis))
        streampack.build(source, out, target="pack", dtype="int8", max_memory="1M")
        assert stored(out) == quantized({"w": weight}, axis)
        streampack.build(source, tmp_path / f"{axis}", target="pack", dtype="int8")
        assert data_file(out).read_bytes() == data_file(tmp_path / f"{axis}").read_bytes()


@pytest.mark.parametrize("source", ["safetensors", "torch transposed", "torch deflated", "zarr 3 sharded"])
def test_without_a_graph(tmp_path, out, source, monkeypatch):
    monkeypatch.setattr(reducing, "_GROUP_BYTES", 20_000)
    floats = [np.float64, np.float32, np.float16] + [ml_dtypes.bfloat16] * (not source.startswith("zarr"))
    large = {f"w{index}": random(index, 40, 50).astype(dtype) for index, dtype in enumerate(floats * 2)}
    large["w0"][3] = 0
    large |= {"zeros": np.zeros((40, 40), np.float32), "again": large["w1"].copy()}
    others = {"bias": random(0, 2000), "small": random(1, 30, 30), "ids": np.ones((40, 40), np.int64)}
    WRITERS[source](tmp_path / "m", large | others)
    streampack.build(tmp_path / "m", out, dtype="int8")
    assert stored(out) == quantized(large) | contents(others)
    assert streampack.verify(out, tmp_path / "m").ok
    assert streampack.diff(out, tmp_path / "m").equal
    links = {
        info.name: (info.scales, info.scale_axis) for info in streampack.inspect(out).tensors if info.scales
    }
    assert links == {name: (f"{name}.scale", 0) for name in large}


def test_the_extremes_of_float32(tmp_path, out):
    limits = np.finfo(np.float32)
    weight = np.float32([[limits.max, -limits.max], [1e-45, 0], [limits.tiny * 200, 0], [-0.0, 0]])
    streampack.build(save(tmp_path / "m", {"w": weight}), out, rule="w=int8")
    with streampack.open(out) as pack:
        assert (pack["w.scale"] >= limits.tiny).all()
        np.testing.assert_allclose(
            pack["w"] * pack["w.scale"][:, None], weight, rtol=1e-6, atol=limits.tiny / 2
        )


@pytest.mark.parametrize(
    ("bad", "cause"), [(np.nan, "NaN"), (-np.nan, "NaN"), (-np.inf, "infinity"), (1e300, "infinity or")]
)
def test_what_int8_cannot_hold_is_named(tmp_path, out, bad, cause):
    streampack.build(save(tmp_path / "m", layers(2)), out, dtype="int8")
    weights = layers(2) | {"odd": np.ones((700, 800), np.float64 if bad == 1e300 else np.float32)}
    weights["odd"][-1, -1] = bad
    result = cli("build", save(tmp_path / "m", weights), "-o", out, "--dtype", "int8", "--incremental")
    assert result.returncode == 2 and f"tensor 'odd' holds {cause}" in result.stderr
    assert stored(out) == quantized(layers(2))


def test_rules(tmp_path, out):
    weights = layers(3) | {"tiny": random(5, 2, 3), "bias": random(6, 9)}
    source = save(tmp_path / "m", weights)

    def converted(*rules):
        report = streampack.build(source, out, dtype="int8", rule=rules, incremental=True, explain=True)
        return {reason.name for reason in report.reasons if reason.kind == "tensor"}, report.notes

    converted()
    assert converted("w1=f16") == ({"w1"}, [])
    names, notes = converted("w1=f16", "[tb]i*=int8")
    assert names == {"tiny", "tiny.scale"} and "the dtype of 'bias' is kept" in notes[0]
    assert converted() == (set(), [])
    weights["w2"][-1, -1] = 9
    save(source, weights)
    assert converted() == ({"w2", "w2.scale"}, [])
    streampack.compact(out)
    streampack.build(source, tmp_path / "clean", dtype="int8")
    assert data_file(out).read_bytes() == data_file(tmp_path / "clean").read_bytes()


def test_a_name_that_the_scales_need(tmp_path, out):
    source = save(tmp_path / "m", {"w": random(0, 40, 40), "w.scale": random(1, 1)})
    with pytest.raises(streampack.UsageError, match=r"would take the name of the tensor 'w\.scale'"):
        streampack.build(source, out, dtype="int8")
    streampack.build(source, out, dtype="int8", exclude="*.scale")
    assert stored(out) == quantized({"w": random(0, 40, 40)})


def test_an_interrupted_build_resumes(tmp_path, out, monkeypatch):
    monkeypatch.setattr("streampack.engine.resume.CHECKPOINT_BYTES", 1)
    weights = layers(3, (1000, 1000))
    source = save(tmp_path / "m", weights)

    def interrupt(done, due):
        if done > 20e6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streampack.build(source, out, dtype="int8", max_memory="1M", progress=interrupt)
    assert streampack.build(source, out, dtype="int8").bytes_resumed > 4e6
    assert stored(out) == quantized(weights)


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(), [output], **attributes)


# The nodes, the shapes of x and w, and the axis of w that has the output channels.
USES = {
    "Conv": ([node("Conv", "x w")], (1, 12, 6, 6), (16, 12, 3, 3), 0),
    "ConvTranspose": ([node("ConvTranspose", "x w", group=2)], (1, 16, 4, 4), (16, 12, 3, 3), 1),
    "Gemm": ([node("Gemm", "x w")], (2, 40), (40, 50), 1),
    "Gemm transposed": ([node("Gemm", "x w", transB=1)], (2, 50), (40, 50), 0),
    "Gemm first": ([node("Gemm", "w x", transA=1)], (40, 2), (40, 50), 1),
    "MatMul": ([node("MatMul", "x w")], (2, 40), (40, 50), 1),
    "MatMul batched": ([node("MatMul", "x w")], (2, 20), (3, 20, 30), 2),
    "MatMul first": ([node("MatMul", "w x")], (30, 2), (3, 20, 30), 1),
    "tied": (
        [node("Identity", "w", "i"), node("Transpose", "i", "t"), node("MatMul", "x t")],
        (2, 50),
        (40, 50),
        0,
    ),
    "GRU": ([node("GRU", "x w w", hidden_size=20)], (3, 1, 20), (1, 60, 20), 1),
    "Mul": ([node("Mul", "x w")], (1, 40, 50), (1, 40, 50), 1),
}


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("use", USES)
def test_the_channel_axis_of_each_op(tmp_path, out, use, opset):
    nodes, x_shape, w_shape, axis = USES[use]
    x, w = random(0, *x_shape), random(1, *w_shape) / 5
    source = save_model(tmp_path / "m", make_model(nodes, {"w": w}, opset=opset, ir_version=10))
    streampack.build(source, out, target="onnx", dtype="int8")
    assert stored(out) == quantized({"w": w}, axis)
    assert "DequantizeLinear" in streampack.inspect(out).ops
    (expected,) = run(save_model(tmp_path / "r", make_model(nodes, {"w": restored(w, axis)})), x=x)
    # ONNX Runtime fuses some of these into kernels that round the activations too.
    np.testing.assert_allclose(run(out / "model.onnx", x=x)[0], expected, atol=2e-2 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_graph_restores_the_source_type(tmp_path, out, dtype):
    weight = random(0, 40, 50).astype(dtype)
    streampack.build(save_model(tmp_path / "m", gather_model(weight, -1)), out, target="onnx", dtype="int8")
    np.testing.assert_array_equal(
        run(out / "model.onnx", x=np.arange(50))[0], restored(weight, 1), strict=True
    )


def test_constants_in_subgraphs_and_functions(tmp_path, out):
    def branch(seed):
        constant = helper.make_node(
            "Constant", [], ["c"], value=numpy_helper.from_array(random(seed, 40, 50))
        )
        return helper.make_graph([constant, node("Identity", "c", "r")], "branch", [], [value("r")])

    body = [helper.make_node("Constant", [], ["f"], value=numpy_helper.from_array(random(2, 40, 50)))]
    function = helper.make_function("local", "F", [], ["f"], body, [helper.make_opsetid("", 17)])
    nodes = [
        node("If", "x", then_branch=branch(0), else_branch=branch(1)),
        node("F", "", "z", domain="local"),
    ]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    model = make_model(
        nodes,
        {},
        [value("x", [], TensorProto.BOOL)],
        [value("y"), value("z")],
        functions=[function],
        opset_imports=opsets,
    )
    report = streampack.build(save_model(tmp_path / "m", model), out, target="onnx", dtype="int8")
    assert report.notes == ["the dtype of 'f' is kept: a local function cannot hold scales"]
    for seed, condition in enumerate([True, False]):
        y, z = run(out / "model.onnx", x=np.array(condition))
        assert np.array_equal(y, restored(random(seed, 40, 50), 0)) and np.array_equal(z, random(2, 40, 50))


PRINT_RESTORED = """
#include <stdio.h>
#include "model.h"
int main(void)
{
    model_pack pack;
    model_tensor tensor;
    size_t index, at;
    if (model_open(&pack, ".") != MODEL_OK)
        return 1;
    for (index = 0; model_tensor_at(&pack, index, &tensor) == MODEL_OK; index++)
        for (at = 0; tensor.scales && at < tensor.nbytes; at++) {
            const size_t columns = (size_t)tensor.shape[1];
            const float scale = tensor.scales[tensor.scale_axis ? at % columns : at / columns];
            printf("%a\\n", (double)(((const signed char *)tensor.data)[at] * scale));
        }
    return 0;
}
"""


@pytest.mark.parametrize(
    "options", [{}, {"embed": "incbin"}, {"embed": "array", "obfuscate": "key"}], ids=str
)
def test_the_c_api_exposes_the_scales(tmp_path, out, need_tool, options):
    need_tool("cc")
    weights = layers(2)
    source = save_model(tmp_path / "m", mlp(weights))
    streampack.build(source, out, dtype="int8", **options)
    (tmp_path / "main.c").write_text(PRINT_RESTORED)
    call(*C99, tmp_path / "main.c", *out.glob("*.c"), "-I", out, "-o", tmp_path / "main", cwd=out)
    printed = [float.fromhex(line) for line in call(tmp_path / "main", cwd=out).split()]
    assert printed == np.ravel([restored(weight, 1) for weight in weights.values()]).tolist()
    assert streampack.verify(out, source).ok
