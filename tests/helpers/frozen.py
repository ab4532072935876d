"""Making frozen graphs with TensorFlow, and comparing ours with what TensorFlow computes."""

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import streampack

v1, ops = tf.compat.v1, tf.raw_ops


def freeze(path, function, arrays, shapes=None):
    """Saves the graph, with the inputs x0... and the outputs y0... Returns the feeds and the results."""
    with tf.Graph().as_default() as graph:
        inputs = [
            v1.placeholder(array.dtype, shape, name=f"x{index}")
            for index, (array, shape) in enumerate(zip(arrays, shapes or map(np.shape, arrays), strict=True))
        ]
        results = tf.nest.flatten(function(*inputs))
        outputs = [tf.identity(result, name=f"y{index}") for index, result in enumerate(results)]
    path.write_bytes(graph.as_graph_def().SerializeToString())
    with v1.Session(graph=graph) as session:
        expected = session.run(outputs, dict(zip(inputs, arrays, strict=True)))
    return {f"x{index}": array for index, array in enumerate(arrays)}, expected


def freeze_keras(folder, model, arrays, batch):
    generator = np.random.default_rng(0)
    for variable in model.weights:  # Keras starts every batch norm and bias as nothing
        if len(variable.shape) == 1 and "seed" not in variable.name:
            is_scale = variable.name in ("gamma", "moving_variance")
            variable.assign(generator.uniform(-0.3, 0.3, variable.shape) + is_scale)
    specs = [tf.TensorSpec((batch, *x.shape[1:]), x.dtype, f"x{index}") for index, x in enumerate(arrays)]
    function = tf.function(lambda *inputs: model(inputs if inputs[1:] else inputs[0]))
    frozen = convert_variables_to_constants_v2(function.get_concrete_function(*specs))
    tf.io.write_graph(frozen.graph, str(folder), "model.pb", as_text=False)
    return {f"x{index}": array for index, array in enumerate(arrays)}, tf.nest.flatten(function(*arrays))


def assert_matches(out, feeds, expected, tolerance=1e-5):
    """Within `tolerance` of each output's largest value, and with the shapes that the model declares."""
    session = onnxruntime.InferenceSession(str(out / "model.onnx"))
    results = session.run(None, {given.name: np.asarray(feeds[given.name]) for given in session.get_inputs()})
    declared = onnx.load(out / "model.onnx", load_external_data=False).graph.output
    for found, wanted, info in zip(results, map(np.asarray, expected), declared, strict=True):
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * largest, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)
        if info.type.tensor_type.HasField("shape"):
            sizes = zip(info.type.tensor_type.shape.dim, wanted.shape, strict=True)
            assert all(axis.dim_value == size for axis, size in sizes if axis.HasField("dim_value"))


def check(folder, function, *arrays, shapes=None, tolerance=1e-5, **options):
    """Returns the counts of the ONNX ops."""
    feeds, expected = freeze(folder / "model.pb", function, arrays, shapes)
    outputs = [f"y{index}" for index in range(len(expected))]
    streampack.build(folder / "model.pb", folder / "out", target="onnx", output_node=outputs, **options)
    assert_matches(folder / "out", feeds, expected, tolerance)
    return streampack.inspect(folder / "out").ops
