"""The first of int8's two passes: finding the scales.

They go to a scratch file, since a tensor can have nearly as many channels as elements. Tensors are
taken in groups, so that small ones share the workers and the second pass finds them in the page cache.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streampack.core.dtypes import F32
from streampack.core.errors import ConversionError
from streampack.core.tensors import Quantized, Scales, View
from streampack.engine.executors import Executor
from streampack.engine.scratch import new_scratch
from streampack.engine.spans import Job, Outcome, Span

if TYPE_CHECKING:
    from streampack.engine.workers import Digests

_GROUP_BYTES = 128 << 20
_CHANNELS_AT_ONCE = 1 << 16


class TooWideError(ConversionError):
    """A tensor has a range that int8 cannot span."""


class Found(NamedTuple):
    scales: View
    fingerprint: bytes  # of the source, as this pass saw it
    is_too_wide: bool


class Scaler:
    def __init__(
        self,
        due: Sequence[Job],
        folder: Path | None,
        run: "Callable[[Sequence[Job], Callable[[Span, Outcome], None]], list[Digests]]",
        executor: Executor,
    ) -> None:
        """`due` are the jobs with work left, in the order in which they will ask."""
        self._folder, self._run = folder, run
        self._is_shared = executor.IS_REMOTE
        # A cluster has more workers to keep busy, and no one page cache.
        in_flight = executor.width(0) * executor.WINDOWS_PER_UNIT * executor.window
        self._group_bytes = max(_GROUP_BYTES, 4 * in_flight) if executor.IS_REMOTE else _GROUP_BYTES
        self._waiting = (job for job in due if isinstance(job.tensor, Quantized | Scales))
        self._found: dict[Scales, Found] = {}
        self._next = next(self._waiting, None)

    def scales_for(self, tensor: Quantized | Scales) -> Found:
        if tensor.scales not in self._found:
            self._found = self._find(self._next_group())
        return self._found[tensor.scales]

    def _next_group(self) -> dict[Scales, str]:
        """Goes on from the first job that the last group did not cover."""
        group: dict[Scales, str] = {}
        size = 0
        while self._next and isinstance(tensor := self._next.tensor, Quantized | Scales):
            if tensor.scales not in group:
                if size >= self._group_bytes:
                    break
                group[tensor.scales] = self._next.name
                size += tensor.source.nbytes
            self._next = next(self._waiting, None)
        return group

    def _find(self, group: dict[Scales, str]) -> dict[Scales, Found]:
        import numpy as np

        from streampack.recipes.channels import is_too_wide, sample_stride, scales_of

        scratch = new_scratch(
            self._folder,
            next(iter(group.values())),
            sum(scales.nbytes for scales in group),
            shared=self._is_shared,
        )
        jobs = [
            Job(name, scales.source, maxima_axis=scales.axis, pick_stride=sample_stride(scales.source.count))
            for scales, name in group.items()
        ]
        samples = {id(job): bytearray() for job in jobs}
        offsets = dict(
            zip(map(id, jobs), accumulate((scales.nbytes for scales in group), initial=0), strict=False)
        )

        def merge(span: Span, outcome: Outcome) -> None:
            samples[id(span.job)] += outcome.picked
            for first, largest in outcome.maxima:
                offset = offsets[id(span.job)] + F32.nbytes(first)
                so_far = np.frombuffer(scratch.read(offset, largest.nbytes), np.float32)
                scratch.write(np.maximum(so_far, largest).data, offset)

        found = {}
        for scales, job, digests in zip(group, jobs, self._run(jobs, merge), strict=True):
            name, start = job.name, offsets[id(job)]
            view = scales.source
            sample = np.frombuffer(samples.pop(id(job)), view.dtype.numpy())
            inner = prod(view.shape[scales.axis + 1 :])
            channels = np.arange(len(sample)) * job.pick_stride // inner % scales.count
            sample_scales = np.empty(len(sample))
            for first in range(0, scales.count, _CHANNELS_AT_ONCE):
                count, offset = min(_CHANNELS_AT_ONCE, scales.count - first), start + F32.nbytes(first)
                largest = np.frombuffer(scratch.read(offset, F32.nbytes(count)), np.float32)
                scratch.write((part := scales_of(name, scales, largest)).data, offset)
                is_here = (first <= channels) & (channels < first + count)
                sample_scales[is_here] = part[channels[is_here] - first]
            found[scales] = Found(
                View(F32, scales.shape, scratch, start),
                digests.fingerprint,
                is_too_wide(sample.astype(float), sample_scales),
            )
        scratch.publish()
        return found
