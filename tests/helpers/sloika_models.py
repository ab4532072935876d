"""Pickles with the shape of Sloika's, written by the real pickle module and numpy."""

import pickle
from types import SimpleNamespace


class Layer:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def variable(array):
    return Layer(container=SimpleNamespace(storage=[array]), name=None)


def with_variables(**arrays):
    return Layer(**{name: variable(array) for name, array in arrays.items()})


def flipflop(numbers, size, version=(2, 0)):
    """`numbers` gives an array of a shape."""
    conv = with_variables(W=numbers(size, 1, 5), b=numbers(size))
    conv.stride = 2
    grus = [
        with_variables(iW=numbers(3 * size, size), sW=numbers(3 * size, size), b=numbers(3 * size))
        for _ in range(5)
    ]
    layers = [gru if index % 2 else Layer(sublayers=[gru]) for index, gru in enumerate(grus)]
    return Layer(
        sublayers=[conv, *layers, with_variables(W=numbers(40, size), b=numbers(40))], version=version
    )


def save(path, root, protocol=4):
    with path.open("wb") as file:
        pickle.dump(root, file, protocol)
    return path
