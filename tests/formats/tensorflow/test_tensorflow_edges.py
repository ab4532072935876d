"""Each op's edge cases against TensorFlow's own kernels, with inputs and with constants."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from frozen import v1
from tensorflow_edges import EDGES

import streampack

pytestmark = pytest.mark.tensorflow


@cache
def traced(family):
    """The family's graph, with inputs of unknown shapes; their values; and each output's case and result."""
    feeds, outputs = {}, {}
    with tf.Graph().as_default() as graph:
        for name, edge in EDGES[family].items():
            inputs = [v1.placeholder(array.dtype) for array in edge.arrays]
            feeds |= {x.op.name: (edge, array) for x, array in zip(inputs, edge.arrays, strict=True)}
            for result in tf.nest.flatten(edge.function(*inputs)):
                outputs[tf.identity(result, name="y").op.name] = name
    # Grappler would replace some ops by others.
    config = v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
    with v1.Session(graph=graph, config=config) as session:
        values = {f"{name}:0": array for name, (_, array) in feeds.items()}
        results = session.run([f"{name}:0" for name in outputs], values)
    expected = {
        y: (name, np.asarray(result)) for (y, name), result in zip(outputs.items(), results, strict=True)
    }
    return graph.as_graph_def(), feeds, expected


def with_inputs_as(form, graph, feeds):
    copy = v1.GraphDef()
    copy.CopyFrom(graph)
    for node in (node for node in copy.node if node.name in feeds):
        edge, array = feeds[node.name]
        del node.attr["shape"]
        if form == "constants":
            node.op = "Const"
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array))
        else:
            sizes = array.shape if form == "fixed shapes" or edge.needs_sizes else [None] * array.ndim
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(sizes).as_proto())
    return copy


def agrees(found, wanted, info, slack):
    declared = info.type.tensor_type
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    if declared.HasField("shape") and any(
        axis.HasField("dim_value") and axis.dim_value != size
        for axis, size in zip(declared.shape.dim, wanted.shape, strict=True)
    ):
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    tolerance = {2: 1e-3, 4: 1e-5, 8: 1e-12}[wanted.itemsize]
    largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    # TensorFlow flushes subnormal numbers to zero.
    margin = max(slack * min(largest, 100), float(np.finfo(wanted.dtype).tiny))
    return np.allclose(found, wanted, rtol=tolerance, atol=margin, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fixed shapes", "unknown sizes", "constants"])
@pytest.mark.parametrize("family", EDGES)
def test_edge_cases_match_tensorflow(tmp_path, out, family, form):
    graph, feeds, expected = traced(family)
    (tmp_path / "model.pb").write_bytes(with_inputs_as(form, graph, feeds).SerializeToString())
    streampack.build(tmp_path / "model.pb", out, target="onnx", output_node=list(expected))
    session = onnxruntime.InferenceSession(str(out / "model.onnx"))
    results = session.run(None, {given.name: feeds[given.name][1] for given in session.get_inputs()})
    declared = onnx.load(out / "model.onnx", load_external_data=False).graph.output
    wrong = {
        name: (found, wanted)
        for found, info, (name, wanted) in zip(results, declared, expected.values(), strict=True)
        if not agrees(found, wanted, info, EDGES[family][name].slack)
    }
    assert not wrong, list(wrong)
