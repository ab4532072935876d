"""ONNX's own node tests, for MACE and Barracuda. Run with -s to see the counts."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from lowering_cases import computed, faults_in
from mace_evaluator import error
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from support import save_model

import streampack
from streampack import ConversionError
from streampack.formats.barracuda.lowering import TABLE as BARRACUDA_OPS
from streampack.formats.mace.lowering import TABLE as MACE_OPS
from streampack.graph.building.replay import NO_LOWERING

pytestmark = pytest.mark.tensorflow

RANDOM = {"Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
BFLOAT16_TOLERANCE = 2**-6  # as in ONNX's own runner


def as_array(given):
    return numpy_helper.to_array(given) if isinstance(given, TensorProto) else given


def with_weights(model, arrays):
    """All inputs but the first, so that they can be filters, axes and sizes. None if there are no others."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.input[1:]
    for info in model.graph.input[1:]:
        if info.type.HasField("tensor_type"):
            result.graph.initializer.append(numpy_helper.from_array(np.asarray(arrays[info.name]), info.name))
        else:
            result.graph.input.append(info)
    return result if len(result.graph.input) < len(model.graph.input) else None


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each with its form, its file, its nodes, its inputs and its outputs."""
    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    folder, found = tmp_path_factory.mktemp("cases"), []
    for case in everything:
        inputs, outputs = (list(map(as_array, side)) for side in case.data_sets[0])
        arrays = dict(zip((info.name for info in case.model.graph.input), inputs, strict=True))
        for form, model in (("inputs", case.model), ("weights", with_weights(case.model, arrays))):
            if model:
                feeds = {info.name: arrays[info.name] for info in model.graph.input}
                source = save_model(folder / f"{case.name}.{form}.onnx", model)
                found.append((case, form, source, nodes_of(model), feeds, outputs))
    return found


def nodes_of(model):
    return {
        next(filter(None, node.output)): f"{node.domain}.{node.op_type}".removeprefix(".")
        for node in model.graph.node
    }


def agrees(found, expected, tolerance):
    if expected.dtype.kind in "biu":
        return np.array_equal(found, np.atleast_1d(expected))
    tolerance = BFLOAT16_TOLERANCE if expected.dtype.name == "bfloat16" else tolerance
    numbers = np.array(expected, float, ndmin=1)
    special = ~np.isfinite(numbers)
    return error(found, numbers) < tolerance and np.array_equal(
        found[special], numbers[special], equal_nan=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "table", "least"),
    [("mace", MACE_OPS, (395, 385)), ("barracuda", BARRACUDA_OPS, (820, 700))],
    ids=["mace", "barracuda"],
)
@pytest.mark.usefixtures("no_waiting", "remove_large_files")
def test_each_case_agrees_or_is_refused_with_its_op_and_a_reason(
    cases, tmp_path, monkeypatch, target, table, least
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    counts, lowered, lacking, wrong = Counter(), set(), set(), []
    for case, form, source, nodes, feeds, outputs in cases:
        out = tmp_path / source.stem
        try:
            streampack.build(source, out, target=target, jobs=1)
        except ConversionError as refusal:
            lacking.update(op for op, reason in faults_in(refusal, nodes) if reason == NO_LOWERING)
            counts[form, "refused"] += 1
            continue
        feeds, expected = {name: np.asarray(x) for name, x in feeds.items()}, list(map(np.asarray, outputs))
        pairs = zip(computed(target, out, feeds, expected), expected, strict=True)
        if RANDOM & {*nodes.values()}:
            counts[form, "random, and so only run"] += 1
        elif all(agrees(*pair, case.rtol) for pair in pairs):
            counts[form, "agree"] += 1
            lowered.update(nodes.values())
        else:
            wrong.append((case.name, form))
    print(f"\n{target}: {dict(sorted(counts.items()))}")
    assert not wrong, wrong
    assert lowered >= table.keys() - RANDOM
    assert not lacking & table.keys()
    assert counts["inputs", "agree"] >= least[0]
    assert counts["weights", "agree"] >= least[1]
