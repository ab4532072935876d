"""Each op against TensorFlow itself, in every way that its inputs can reach it."""

import numpy as np
import pytest
import tensorflow as tf
from frozen import check
from tensorflow_cases import CASES

import streampack


def after_transposes(function):
    """So that its inputs wait for a transpose, as they do after a convolution."""
    return lambda *inputs: function(
        *(tf.transpose(x, np.roll(range(len(x.shape)), -1)) if len(x.shape) > 1 else x for x in inputs)
    )


@pytest.mark.parametrize("name", CASES)
def test_fixed_shapes(tmp_path, name):
    function, arrays = CASES[name]
    check(tmp_path, function, *arrays)


@pytest.mark.parametrize("name", CASES)
def test_pending_transposes(tmp_path, name):
    function, arrays = CASES[name]
    rolled = [array.transpose(np.roll(np.arange(array.ndim), 1)) for array in arrays]
    check(tmp_path, after_transposes(function), *rolled)


@pytest.mark.parametrize("name", CASES)
def test_constant_inputs(tmp_path, name):
    function, arrays = CASES[name]
    check(tmp_path, lambda: function(*map(tf.constant, arrays)))


@pytest.mark.parametrize("name", CASES)
def test_unknown_sizes(tmp_path, name):
    function, arrays = CASES[name]
    shapes = [[None] * (array.ndim - 1) + [*array.shape[-1:]] for array in arrays]
    check(tmp_path, function, *arrays, shapes=shapes)


@pytest.mark.parametrize("name", CASES)
def test_unknown_ranks(tmp_path, name):
    function, arrays = CASES[name]
    check(tmp_path, function, *arrays, shapes=[None] * len(arrays))
