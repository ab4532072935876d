"""ONNX's own node tests, with their inputs turned into weights. Run with -s to see the counts."""

import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import streampack

NEWEST_IR = 13  # that ONNX Runtime reads
# Its results are random.
RANDOM = ("Bernoulli", "RandomUniformLike", "RandomNormalLike")
# Cases whose f16 results differ by more than rounding would suggest, and why.
EXCEPTIONS = {
    "test_softmax_large_number": "its inputs 10000 to 10003 are all one value in f16",
    **{
        f"test_attention_4d_with_past_and_present_qk_matmul_bias_{rank}d_mask_causal": (
            "it outputs its masked scores, which are the type's lowest value"
        )
        for rank in (3, 4)
    },
}


def with_weights(case):
    """The model, and the inputs that cannot be weights: sequences and optionals."""
    model, feeds = onnx.ModelProto(), {}
    model.CopyFrom(case.model)
    model.ir_version = min(max(model.ir_version, 4), NEWEST_IR)
    remaining = []
    for info, given in zip(case.model.graph.input, case.data_sets[0][0], strict=True):
        if info.type.HasField("tensor_type"):
            tensor = given if isinstance(given, TensorProto) else numpy_helper.from_array(np.asarray(given))
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].name = info.name
        else:
            remaining.append(info)
            feeds[info.name] = given
    del model.graph.input[:]
    model.graph.input.extend(remaining)
    return model, feeds


def run(path, feeds):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(str(path), settings)
    return [(output.name, output.type) for output in session.get_outputs()], session.run(None, feeds)


def disagreement(found, expected, tolerance):
    if isinstance(expected, list | tuple):
        if len(found) != len(expected):
            return "another length"
        return next(
            filter(None, (disagreement(*pair, tolerance) for pair in zip(found, expected, strict=True))), None
        )
    found, expected = np.asarray(found), np.asarray(expected)
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"{found.dtype}{found.shape} for {expected.dtype}{expected.shape}"
    if expected.dtype.kind != "f":
        return None if np.array_equal(found, expected) else "other values"
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(all="ignore"):
        is_close = np.allclose(found, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
        return None if is_close else f"an error of {np.nanmax(np.abs(found - expected)) / largest:.1e}"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Those that ONNX Runtime runs, each with its file and its results."""
    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    folder, runnable = tmp_path_factory.mktemp("cases"), {}
    for case in everything:
        model, feeds = with_weights(case)
        onnx.save(model, path := folder / f"{case.name}.onnx")
        try:
            runnable[case.name] = model, path, feeds, run(path, feeds)
        except Exception:
            path.unlink()
    print(f"\nONNX Runtime runs {len(runnable)} of {len(everything)} cases")
    assert len(runnable) > 1000
    return runnable


@pytest.mark.slow
@pytest.mark.parametrize(("compute", "tolerance"), [(None, 0), ("f16", 5e-3)])
@pytest.mark.usefixtures("no_waiting")
def test_each_case_loads_and_agrees(cases, out, monkeypatch, compute, tolerance):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    failures, counts = {}, Counter()
    for name, (model, path, feeds, (outputs, expected)) in cases.items():
        try:
            streampack.build(path, out, target="onnx", compute=compute, jobs=1)
            found_outputs, found = run(out / "model.onnx", feeds)
        except Exception as error:
            failures[name] = str(error)[:300]
            continue
        assert found_outputs == outputs, name
        counts["with f16 ops"] += b"__f16" in (out / "model.onnx").read_bytes()
        if "training_dropout" in name or any(node.op_type in RANDOM for node in model.graph.node):
            counts["random, and so only run"] += 1
        elif fault := disagreement(found, expected, tolerance):
            failures[name] = fault
        else:
            counts["agree"] += 1
    print(f"\n--compute {compute}: {dict(counts)}, and {len(failures)} exceptions")
    assert set(failures) == set(EXCEPTIONS if compute else ()), failures
    assert all(fault.startswith("an error of") for fault in failures.values())
    assert counts["with f16 ops"] > 500 if compute else not counts["with f16 ops"]
