"""Scaling and shifting the channels of one chunk."""

import numpy as np

from streampack.core.tensors import Tensor
from streampack.recipes.channels import channel_runs


def scaled(
    source: Tensor, axis: int, factors: bytes, offsets: bytes, start: int, chunk: memoryview
) -> memoryview:
    """As f32. There is one factor, or one for each index of the axis; and as many offsets, or none."""
    values = np.frombuffer(chunk, source.dtype.numpy()).astype(np.float32)
    times, plus = (np.frombuffer(numbers, np.float32)[:, None] for numbers in (factors, offsets))
    shape, axis = (source.shape, axis) if len(times) > 1 else ((1, source.count), 0)
    with np.errstate(all="ignore"):
        for run in channel_runs(shape, axis, start, len(values)):
            part = values[run.part].reshape(run.shape)
            part *= times[run.channels]
            if len(plus):
                part += plus[run.channels]
    return values.data.cast("B")
