"""Scaling and shifting the channels of one chunk."""

import numpy as np

from streampack.recipes.channels import ChannelFactors


def scaled(scaling: ChannelFactors, start: int, chunk: memoryview) -> memoryview:
    """As f32."""
    times, plus = (
        np.frombuffer(numbers, np.float32)[:, None] for numbers in (scaling.factors, scaling.offsets)
    )
    with np.errstate(all="ignore"):
        values = np.frombuffer(chunk, scaling.source.dtype.numpy()).astype(np.float32)
        for run in scaling.runs(start, len(values)):
            part = values[run.part].reshape(run.shape)
            part *= times[run.channels]
            if len(plus):
                part += plus[run.channels]
    return values.data.cast("B")
