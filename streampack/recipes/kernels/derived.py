"""Scaling and shifting the channels of one chunk."""

import numpy as np

from streampack.recipes.channels import channel_runs
from streampack.recipes.derived import Derived


def scaled(tensor: Derived, start: int, chunk: memoryview) -> memoryview:
    values = np.frombuffer(chunk, tensor.rearranged.dtype.numpy()).astype(np.float32)
    factors, offsets = (
        np.frombuffer(numbers, np.float32)[:, None] for numbers in (tensor.factors, tensor.offsets)
    )
    shape, axis = (tensor.shape, tensor.axis) if len(factors) > 1 else ((1, tensor.count), 0)
    with np.errstate(all="ignore"):
        for run in channel_runs(shape, axis, start, len(values)):
            part = values[run.part].reshape(run.shape)
            part *= factors[run.channels]
            if len(offsets):
                part += offsets[run.channels]
    return values.data.cast("B")
