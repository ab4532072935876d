"""Saving models with TensorFlow, and comparing ours with what their signatures compute."""

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from frozen import assert_matches

import streampack


def save_function(path, function, *specs, **variables):
    """The signature has the inputs x0... The function also gets the variables, as keywords."""
    module = tf.Module()
    module.weights = {name: tf.Variable(array, name=name) for name, array in variables.items()}
    named = [tf.TensorSpec(spec.shape, spec.dtype, f"x{index}") for index, spec in enumerate(specs)]
    module.serve = tf.function(
        lambda *inputs: tf.nest.flatten(function(*inputs, **module.weights)), input_signature=named
    )
    tf.saved_model.save(module, str(path), module.serve)
    return module


def export_keras(path, model):
    generator = np.random.default_rng(0)
    for variable in model.weights:  # Keras starts every batch norm and bias as nothing.
        if len(variable.shape) == 1:
            is_scale = variable.name in ("gamma", "moving_variance")
            variable.assign(generator.uniform(-0.3, 0.3, variable.shape) + is_scale)
    model.export(str(path), verbose=False)
    return path


def computed(path, *cases, signature="serving_default"):
    """The feeds and TensorFlow's results for each case, which has the inputs in alphabetical order."""
    loaded = tf.saved_model.load(str(path))
    function = loaded.signatures[signature]
    names = sorted(function.structured_input_signature[1])
    feeds = [dict(zip(names, map(np.asarray, case), strict=True)) for case in cases]
    return [(given, function(**{name: tf.constant(x) for name, x in given.items()})) for given in feeds]


def assert_agrees(out, runs, tolerance=1e-5):
    # The checker wants a rank for each output, which a loop or a condition can leave open.
    if all(output.shape is not None for output in streampack.inspect(out).outputs):
        onnx.checker.check_model(out / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(str(out / "model.onnx"))
    names = [output.name for output in session.get_outputs()]
    for feeds, results in runs:
        assert {*names} == results.keys()
        assert {given.name for given in session.get_inputs()} == feeds.keys()
        assert_matches(out, feeds, [results[name] for name in names], tolerance)
