"""Folding a factor and an offset for each channel into the convolution or product that comes before."""

import numpy as np

from streampack.core.dtypes import F32
from streampack.graph.building import weights
from streampack.graph.building.builder import Builder, weight
from streampack.graph.building.wires import Array, Value, Wire, is_small

# A larger factor could make a weight overflow where the result does not.
_LARGEST_FACTOR = 2.0**60


def per_channel(value: Value, constant: Value, channel_axis: int | None = None) -> Array | None:
    """The numbers of `constant`, if they can be folded into the op that makes `value`. Otherwise None.

    That needs one finite number for each channel, and an f32 convolution or Gemm that has no other reader.
    """
    step, shape = value.wire.maker, constant.shape
    if (
        not step
        or step.op not in ("Conv", "ConvTranspose", "Gemm")
        or value.wire.is_shared
        or value.wire.limits
        or value.dtype != F32
    ):
        return None
    if (
        constant.order
        or not constant.wire.is_constant
        or not shape
        or value.shape is None
        or len(shape) > value.rank
    ):
        return None
    axis, channels = (value.order or (0, 1))[1], (value.wire.shape or ())[1]
    if channel_axis is None:
        sizes = (1,) * (value.rank - len(shape)) + shape
        fits = sizes == tuple(channels if index == axis else 1 for index in range(value.rank))
    else:
        fits = shape == (channels,) and channel_axis % value.rank == axis
    is_plain = step.attributes.get("alpha", 1) == step.attributes.get("beta", 1) == 1
    has_plain_bias = is_plain and all(
        bias and bias.shape == (channels,) and bias.array is not None for bias in step.inputs[2:]
    )
    numbers = constant.wire.array if fits and has_plain_bias else None
    return numbers.ravel() if numbers is not None and np.isfinite(numbers).all() else None


def fold_offset(build: Builder, value: Value, offsets: Array, source: Wire | None = None) -> Value:
    """Add `offsets` to the bias of the op that makes `value`.

    `source` is the wire that holds the offsets. If the op has no bias yet, that wire is reused where it fits.
    """
    step = value.wire.maker
    assert step
    if step.inputs[2:]:
        bias = step.inputs[2]
        assert bias and bias.array is not None
        step.inputs[2] = _renamed(build.constant(bias.array + offsets, F32), bias.label)
    else:
        is_vector = source and source.shape == offsets.shape
        step.inputs.append(
            source if is_vector else _renamed(build.constant(offsets, F32), f"{step.label}/bias")
        )
    _renamed(value.wire, build.label)
    return value


def fold_factor(build: Builder, value: Value, factors: Array) -> Value | None:
    """Multiply the kernel and bias of the op that makes `value` by `factors`.

    None if that is not possible.
    """
    step = value.wire.maker
    kernel = step and step.inputs[1]
    assert step and kernel
    axis = 0 if step.op == "Conv" or step.attributes.get("transB") else 1
    if kernel.limits or kernel.shape is None or kernel.shape[axis] != len(factors):
        return None
    if np.abs(factors).max(initial=0) > _LARGEST_FACTOR:
        return None
    if (
        kernel.tensor
        and not is_small(kernel.shape)
        and (tensor := weights.scaled(kernel.tensor, axis, factors))
    ):
        step.inputs[1] = weight(tensor, kernel.label)
    elif kernel.array is not None:
        along_axis = factors.astype(np.float32).reshape(-1, *[1] * (len(kernel.shape) - axis - 1))
        step.inputs[1] = _renamed(build.constant(kernel.array * along_axis, F32), kernel.label)
    else:
        return None
    if step.inputs[2:] and (bias := step.inputs[2]) and bias.array is not None:
        step.inputs[2] = _renamed(build.constant(bias.array * factors, F32), bias.label)
    _renamed(value.wire, build.label)
    return value


def _renamed(wire: Wire, label: str) -> Wire:
    wire.label = label
    return wire
