"""Each op that is folded gives what ONNX Runtime does, in every opset. The others stay in the graph."""

import warnings
from functools import cache

import numpy as np
import onnxruntime
import pytest
from folding_cases import CASES, X
from onnx import ValueInfoProto, defs, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from support import make_model

from streampack.core import dtypes
from streampack.formats.barracuda.lowering import TABLE as BARRACUDA
from streampack.formats.mace.lowering import TABLE as MACE
from streampack.graph.building.builder import Builder
from streampack.graph.building.evaluating import FOLDED
from streampack.graph.building.wires import OPSET, Step, UnsupportedError, Wire

# ONNX Runtime reads these.
OPSETS = range(7, 26)


def folded(op, arrays, attributes, count=1, opset=OPSET):
    """The results, or None if the op stays."""
    inputs = [
        None if x is None else Wire(dtypes.BY_NAME[x.dtype.name], x.shape, "x", numbers=x) for x in arrays
    ]
    results = Builder().add(Step(op, "y", inputs, attributes, opset=opset), count)
    return [wire.numbers for wire in results] if results[0].is_constant else None


def by_runtime(op, arrays, attributes, count, opset):
    """The results, or None if ONNX Runtime does not run the op."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(arrays)]
    node = helper.make_node(op, names, [f"y{index}" for index in range(count)], **attributes)
    weights = [numpy_helper.from_array(x, name) for x, name in zip(arrays, names, strict=True) if name]
    model = make_model([node], weights, [], [ValueInfoProto(name=name) for name in node.output], opset, 10)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, {})
    except Exception:
        return None


def is_close(found, wanted):
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    tolerance = 2e-3 if wanted.dtype == np.float16 else 1e-5
    return np.allclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


@cache
def versions(op):
    schemas = (defs.get_schema(op, opset) for opset in OPSETS if defs.has(op, opset))
    return {max(schema.since_version, OPSETS[0]): schema for schema in schemas}


def in_each_opset(op, inputs, settings, count):
    """Each version of the op that has all these settings, as attributes or as inputs."""
    settings = {name: value for name, value in settings.items() if value is not None}
    for opset, schema in versions(op).items():
        attributes = {name: value for name, value in settings.items() if name in schema.attributes}
        arrays, rest = list(inputs), {name: settings[name] for name in settings.keys() - attributes.keys()}
        for formal in schema.inputs[len(inputs) :]:
            given = rest.pop(formal.name.lower(), [] if formal.name == "roi" and opset < 13 else None)
            is_float = formal.name == "roi" or any(isinstance(number, float) for number in np.ravel(given))
            array = None if given is None else np.array(given, "f4" if is_float else "i8")
            arrays.append(array.reshape(1) if formal.name == "K" else array)
        while arrays and arrays[-1] is None:
            arrays.pop()
        if not rest:
            yield op, arrays, attributes, count, opset


def node_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    for case in cases:
        node, inputs = case.model.graph.node[0], case.data_sets[0][0]
        are_numbers = all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub" for x in inputs)
        if len(case.model.graph.node) == 1 and node.op_type in FOLDED and are_numbers:
            given = dict(zip((info.name for info in case.model.graph.input), inputs, strict=True))
            arrays = [np.asarray(given[name]) if name else None for name in node.input]
            attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
            for opset in versions(node.op_type):
                yield node.op_type, arrays, attributes, len(node.output), opset


def test_every_folded_op_gives_what_onnx_runtime_does():
    compared, wrong = set(), []
    for case in (*(form for given in CASES for form in in_each_opset(*given)), *node_cases()):
        try:
            found = folded(*case)
        except UnsupportedError:  # This version of the op lacks a type or an attribute.
            continue
        if found and (wanted := by_runtime(*case)):
            compared.add(case[0])
            if not all(map(is_close, found, wanted)):
                wrong.append(case)
    assert not wrong
    assert compared == FOLDED


def test_the_ops_that_targets_lower_and_that_shapes_need_are_folded():
    # A batch norm becomes a factor and an offset, an LSTM has a state, and Multinomial is random.
    others = {"BatchNormalization", "LSTM", "Multinomial"}
    lowered = {op for op in (*MACE, *BARRACUDA) if not op.startswith("Random")} - others
    assert lowered | {"Equal", "Mod", "Range", "Shape", "Size", "Where"} <= FOLDED


def test_an_op_that_is_not_listed_stays():
    assert folded("Det", [X[:, :, :3]], {}) is None
    assert folded("RandomUniformLike", [X], {}) is None


def test_old_broadcasting_stays():
    assert folded("Add", [X[0, :, :3], X[0, 0, :3]], {"broadcast": 1, "axis": 0}, opset=6) is None


def fail(*_):
    raise RuntimeError


@pytest.mark.parametrize("run", [fail, lambda *_: [X[0]], lambda *_: [X, X]], ids=["error", "shape", "count"])
def test_a_fault_of_the_evaluator_leaves_the_op(monkeypatch, run):
    assert folded("Exp", [X], {})
    monkeypatch.setattr(ReferenceEvaluator, "run", run)
    assert folded("Exp", [X], {}) is None


def test_a_misfit_is_described_by_types_and_shapes():
    with pytest.raises(UnsupportedError, match=r"do not fit .*: float32 \[2, 3, 4\], float32 \[3\]$"):
        folded("Add", [X, X[0, :, 0]], {})
    with pytest.raises(UnsupportedError, match=r"Exp does not take bool$"):
        folded("Exp", [X > 0], {})
