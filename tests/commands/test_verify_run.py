"""`verify --run`, against figures that the tests take from ONNX Runtime themselves."""

import json
import pickle
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from support import cli, data_file, flip_byte, layers, make_model, mlp, random, run, save, save_model, value

import streampack

X = random(7, 3, 40)


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "m.onnx", mlp(layers(2), inputs=[value("x", ["batch", 40])]))


def outputs(source, out, inputs=True, **options):
    streampack.build(source, out, **options)
    verification = streampack.verify(out, source, run=inputs)
    assert verification.problems == []
    return verification.outputs


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "f16", "target": "onnx"},
        {"dtype": "int8", "target": "c"},
        {"dtype": "bf16", "target": "c", "embed": "incbin"},
        {"compute": "f16", "target": "pack", "obfuscate": "key"},
    ],
    ids=str,
)
def test_the_error_is_that_of_the_runtime(source, out, tmp_path, options):
    (found,) = outputs(source, out, {"x": X}, **options)
    streampack.build(source, tmp_path / "plain", **options | {"target": "onnx", "embed": None})
    (expected,), (result,) = run(source, x=X), run(tmp_path / "plain/model.onnx", x=X)
    assert (found.name, found.dtype, found.shape) == ("y", "float32", [3, 40])
    assert found.largest_error == pytest.approx(np.abs(result - expected).max(), rel=1e-4)
    assert found.relative_error == pytest.approx(
        np.linalg.norm(result - expected) / np.linalg.norm(expected), rel=1e-4
    )
    assert found.relative_error > 1e-5


def test_the_command_line(source, out, tmp_path):
    streampack.build(source, out)
    assert "output y float32 [4, 40]: identical" in cli("verify", out, "--source", source, "--run").stdout
    streampack.build(source, out, dtype="f16")
    np.savez_compressed(tmp_path / "in é.npz", x=X.astype(">f8", order="F"))
    finished = cli("verify", out, "--source", source, "--run", tmp_path / "in é.npz", "--json")
    (expected,) = streampack.verify(out, source, run={"x": X}).outputs
    assert (finished.returncode, json.loads(finished.stdout)["outputs"]) == (0, [vars(expected)])
    np.save(tmp_path / "x.npy", X)
    assert streampack.verify(out, source, run=tmp_path / "x.npy").outputs == [expected]
    assert streampack.verify(out, source).outputs is None


@pytest.mark.parametrize("dtype", ["f16", "int8"])
def test_seeded_tokens_cover_their_table_and_the_mask_hides_none(tmp_path, out, dtype):
    nodes = [
        make_node("Cast", ["tokens"], ["rows"], to=TensorProto.INT32),
        make_node("Gather", ["table", "rows"], ["embedded"]),
        make_node("Gather", ["types", "token_type_ids"], ["typed"]),
        make_node("Add", ["embedded", "typed"], ["sum"]),
        make_node("Concat", ["past", "sum"], ["y"], axis=1),
        make_node("ReduceMax", ["tokens"], ["highest"], keepdims=0),
        make_node("ReduceMin", ["attention_mask"], ["lowest"], keepdims=0),
        # These fail unless the highest token is far above 1, and the mask is all ones.
        make_node("Sub", ["highest", "hundred"], ["above"]),
        make_node("Gather", ["ten", "above"], ["checked"]),
        make_node("Sub", ["lowest", "two"], ["last"]),
        make_node("Gather", ["one", "last"], ["also_checked"]),
    ]
    weights = {
        "table": random(0, 110, 40),
        "types": random(1, 2, 40),
        "ten": random(2, 10),
        "one": random(3, 1),
    }
    inputs = [
        value(name, ["n", "length"], TensorProto.INT64)
        for name in ("tokens", "token_type_ids", "attention_mask")
    ]
    inputs.append(value("past", ["n", "past_length", 40]))
    ends = [value("y"), value("highest", dtype=TensorProto.INT64), value("checked"), value("also_checked")]
    model = make_model(nodes, weights | {"hundred": np.int64(100), "two": np.int64(2)}, inputs, ends)
    source = save_model(tmp_path / "m.onnx", model)
    hidden, highest, *_ = found = outputs(source, out, dtype=dtype)
    assert (hidden.shape, highest.differing, highest.relative_error) == ([4, 32, 40], 0, None)
    assert 1e-5 < hidden.relative_error < 1e-2
    assert streampack.verify(out, source, run=True).outputs == found


def test_a_graph_that_takes_only_a_batch_of_one(tmp_path, out):
    nodes = [make_node("Reshape", ["x", "shape"], ["row"]), make_node("MatMul", ["row", "w0"], ["y"])]
    model = make_model(nodes, layers(1) | {"shape": np.int64([1, 40])}, [value("x", [None, 40])])
    assert outputs(save_model(tmp_path / "m.onnx", model), out)[0].shape == [1, 40]


def test_an_image_whose_channels_are_left_open(tmp_path, out):
    nodes = [make_node("Conv", ["x", "w"], ["c"]), make_node("Mul", ["c", "keep_prob"], ["y"])]
    model = make_model(nodes, {"w": random(0, 8, 3, 1, 1)}, [value("x", [None] * 4), value("keep_prob")])
    assert outputs(save_model(tmp_path / "m.onnx", model), out)[0].shape == [1, 8, 32, 32]


def test_both_models_draw_the_same_noise(tmp_path, out):
    nodes = [
        make_node("MatMul", ["x", "w0"], ["h"]),
        make_node("RandomNormalLike", ["h"], ["noise"]),
        make_node("Add", ["h", "noise"], ["y"]),
    ]
    source = save_model(tmp_path / "m.onnx", make_model(nodes, layers(1), [value("x", [2, 40])]))
    assert 1e-5 < outputs(source, out, dtype="f16")[0].relative_error < 1e-3


def test_a_cut_graph_and_linked_data_are_compared_with_an_exact_copy(source, out, tmp_path):
    (found,) = outputs(source, out, {"h0": X}, dtype="f16", input_node="h0=?,40")
    error = X @ (layers(2)["w1"].astype(np.float16) - layers(2)["w1"])
    assert found.largest_error == pytest.approx(np.abs(error).max(), rel=1e-2)

    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    onnx.save(onnx.load(source), tmp_path / "blobs/m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert outputs(tmp_path / "snapshot/m.onnx", out, dtype="f16") == outputs(source, out, dtype="f16")


def test_labels_and_sequences(tmp_path, out):
    # Rounding to f16 makes the second column equal to the first, which then wins.
    weight = np.ones((32, 32), np.float32)
    weight[:, 1] += 1e-4
    nodes = [
        make_node("MatMul", ["x", "w"], ["y"]),
        make_node("ArgMax", ["y"], ["label"], axis=1),
        make_node("SequenceConstruct", ["y", "y"], ["twice"]),
    ]
    ends = [
        value("label", dtype=TensorProto.INT64),
        helper.make_tensor_sequence_value_info("twice", TensorProto.FLOAT, None),
    ]
    source = save_model(tmp_path / "m.onnx", make_model(nodes, {"w": weight}, [value("x", [2, 32])], ends))
    label, twice = outputs(source, out, {"x": np.ones((2, 32))}, rule="w=f16")
    assert (label.differing, twice.shape, twice.differing) == (2, [128], 4)


def test_an_overflow_is_a_problem(source, out):
    save_model(source, mlp({"w": random(0, 40, 40) * 3e4}, inputs=[value("x", [1, 40])]))
    streampack.build(source, out, dtype="f16", on_overflow="inf")
    finished = cli("verify", out, "--source", source, "--run", "--json")
    result = json.loads(finished.stdout, parse_constant=pytest.fail)
    assert (finished.returncode, result["outputs"][0]["relative_error"]) == (1, None)
    assert "output 'y' differs by infinity or NaN" in result["problems"][0]


def test_findings_are_not_hidden(source, out, tmp_path):
    streampack.build(source, out)
    retrained = save_model(tmp_path / "new.onnx", mlp(layers(2) | {"w1": layers(2)["w1"] * 2}))
    verification = streampack.verify(out, retrained, run=True)
    assert verification.problems[0] == "tensor 'w1' differs from the source"
    assert verification.outputs[0].relative_error == pytest.approx(0.5)
    verification = streampack.verify(out, save(tmp_path / "weights", layers(2)), run=True)
    assert (verification.ok, verification.outputs) == (False, None)
    flip_byte(data_file(out), 9)
    verification = streampack.verify(out, source, run=True)
    assert (verification.ok, verification.outputs) == (False, None)


class Creates:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickle_is_run(source, out, tmp_path):
    streampack.build(source, out)
    np.savez(tmp_path / "objects.npz", x=np.array([Creates(tmp_path / "ran")]))
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(Creates(tmp_path / "ran")))
    (tmp_path / "short.npz").write_bytes((tmp_path / "objects.npz").read_bytes()[:99])
    causes = {"objects": "never run", "pickle": "no npz file", "short": "damaged", "absent": "cannot read"}
    for name, cause in causes.items():
        with pytest.raises(streampack.SourceError, match=cause):
            streampack.verify(out, source, run=tmp_path / f"{name}.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "lacks the graph's input 'x'"),
        ({"X": X}, "no input of the graph; did you mean 'x'"),
        ({"x": X.T}, r"has the shape \[40, 3\], and the graph takes \[\?, 40\]"),
        ({"x": X.astype(float) * 1e300}, "do not fit the graph's float32"),
        (3, "is not a path"),
    ],
)
def test_inputs_that_do_not_fit(source, out, inputs, cause):
    streampack.build(source, out)
    with pytest.raises(streampack.UsageError, match=cause):
        streampack.verify(out, source, run=inputs)


def test_what_cannot_run_says_why(source, out, tmp_path, monkeypatch):
    def refusal(source, **options):
        streampack.build(source, out, **options)
        with pytest.raises(streampack.UsageError) as caught:
            streampack.verify(out, source, run=True)
        return str(caught.value)

    assert "--target safetensors has only weights" in refusal(source, target="safetensors")
    assert "--target barracuda has a Barracuda model" in refusal(source, target="barracuda")
    assert "--run INPUTS.npz" in refusal(save_model(tmp_path / "open.onnx", mlp(layers(1))))
    unknown = make_model([make_node("Mine", ["x", "w0"], ["y"], domain="mine")], layers(1), [value("x", [1])])
    unknown.opset_import.add(domain="mine", version=1)
    assert "cannot run the source" in refusal(save_model(tmp_path / "unknown.onnx", unknown))
    with pytest.raises(streampack.UsageError, match="needs --source"):
        streampack.verify(out, run=True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "streampack[run]" in refusal(source)
