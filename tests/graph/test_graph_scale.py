"""The work of a build is linear in the number of ops. Lines that run are counted, since times are noisy."""

import gc
import sys
from collections import Counter
from pathlib import Path

import large_graphs as graphs
import numpy as np
import onnx
import pytest
from onnx import shape_inference
from support import random, run, save_model

import streampack
from streampack.graph import dataflow, walk
from streampack.graph.building.wires import Step
from streampack.graph.lowering.net import Op

PACKAGE = str(Path(streampack.__file__).parent)
OPS = 120
HALF = {"target": "onnx", "dtype": "f16", "compute": "f16"}
EMBEDDED = {"target": "c", "dtype": "int8", "embed": "incbin"}


def built(folder, model, **options):
    folder.mkdir(exist_ok=True)
    source = save_model(folder / ("m.onnx" if isinstance(model, onnx.ModelProto) else "m.pb"), model)
    streampack.build(source, folder / "out", **options)
    return folder / "out"


def lines_run(folder, model, **options):
    counts = Counter()

    def count(frame, event, _):
        counts[frame.f_code.co_filename, frame.f_lineno] += 1
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        built(folder, model, **options)
    finally:
        sys.settrace(before)
    return counts


def assert_linear(folder, build_of):
    """With three times the ops, a quadratic line runs nine times as often."""
    small, large = (lines_run(folder / str(ops), **build_of(ops)) for ops in (OPS, 3 * OPS))
    assert not {line: (small[line], count) for line, count in large.items() if count > 4 * small[line] + OPS}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (graphs.residual, {"target": "c", "dtype": "f16", "obfuscate": "key"}),
        (graphs.residual, HALF),
        (graphs.residual, {"target": "mace-cpp"}),
        (graphs.wide, {"target": "onnx", "dtype": "int8"}),
        (graphs.wide, {"target": "mace"}),
        (graphs.constants, EMBEDDED),
        (graphs.branches, EMBEDDED),
        (graphs.branches, HALF),
        (graphs.many_results, EMBEDDED),
        (graphs.resizes, {"target": "onnx", "dtype": "int8"}),
        (graphs.reshapes, {"target": "barracuda"}),
        (graphs.frozen, {"target": "onnx", "dtype": "f16"}),
        (graphs.frozen, {"target": "barracuda"}),
    ],
    ids=lambda given: given.__name__ if callable(given) else "-".join(given.values()),
)
def test_no_line_runs_quadratically_often(tmp_path, make, options):
    assert_linear(tmp_path, lambda ops: {"model": make(ops), **options})


def test_cutting_at_many_nodes_is_linear(tmp_path):
    def build_of(ops):
        names = [f"layer{index}/Add" for index in range(ops // 3)]
        return {"model": graphs.residual(ops), "target": "onnx", "output_node": names}

    assert_linear(tmp_path, build_of)


@pytest.mark.parametrize("options", [{"output_node": "y"}, {"dtype": "bf16"}])
def test_onnxs_quadratic_tools_get_a_limited_number_of_subgraphs(tmp_path, monkeypatch, options):
    model = graphs.branches(30)
    model.opset_import[0].version = 11
    monkeypatch.setattr(walk, "MAX_SUBGRAPHS", 20)
    built(tmp_path, model, target="onnx", **options)
    monkeypatch.setattr(walk, "MAX_SUBGRAPHS", 19)
    with pytest.raises(streampack.ConversionError, match="it has 20 subgraphs, and the limit is 19"):
        built(tmp_path, model, target="onnx", **options)
    built(tmp_path, model, target="onnx", dtype="f16")


@pytest.mark.parametrize("options", [HALF, {"target": "onnx", "dtype": "int8"}])
def test_a_name_that_all_subgraphs_use_stays_short(tmp_path, options):
    out = built(tmp_path, graphs.branches(OPS), **options)
    assert b"_" * 8 not in (out / "model.onnx").read_bytes()
    feeds = {"v0": random(0, *graphs.ROW), "condition": np.array(False)}
    np.testing.assert_allclose(run(out / "model.onnx", **feeds), run(tmp_path / "m.onnx", **feeds), atol=2e-3)


@pytest.mark.parametrize("target", ["mace", "barracuda"])
def test_repeated_layers_are_inferred_once(tmp_path, monkeypatch, target):
    asked, infer = [], shape_inference.infer_node_outputs
    monkeypatch.setattr(
        shape_inference, "infer_node_outputs", lambda *given: asked.append(1) or infer(*given)
    )
    built(tmp_path, graphs.frozen(OPS), target=target)
    assert 0 < len(asked) < 20


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (graphs.branches, HALF),
        (graphs.residual, {"target": "onnx", "dtype": "int8", "output_node": "y"}),
        (graphs.frozen, {"target": "mace"}),
        (graphs.frozen, {"target": "barracuda"}),
    ],
)
def test_a_pass_leaves_no_graph_for_the_garbage_collector(tmp_path, make, options):
    def count():
        return sum(type(item) in (dataflow.Op, Step, Op) for item in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = count()
        built(tmp_path, make(OPS), **options)
        assert count() - before < 10
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options", [HALF | {"output_node": "y"}, EMBEDDED, {"target": "mace"}, {"target": "barracuda"}]
)
def test_a_chain_may_be_deeper_than_the_stack(tmp_path, options):
    built(tmp_path, graphs.repeated(2 * sys.getrecursionlimit()), **options)
