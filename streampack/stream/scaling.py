"""The first of int8's two passes: finding the scales.

They go to a scratch file, since a tensor can have nearly as many channels as elements. Tensors are
taken in groups, so that small ones share the workers and the second pass finds them in the page cache.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streampack.model.dtypes import F32
from streampack.model.tensors import Quantized, Scales, View
from streampack.stream.executors import Executor
from streampack.stream.fingerprints import CHUNK
from streampack.stream.scratch import new_scratch
from streampack.stream.spans import Job, Outcome, Span

if TYPE_CHECKING:
    from streampack.stream.workers import Digests

_GROUP_BYTES = 128 << 20


class Found(NamedTuple):
    scales: View
    fingerprint: bytes  # of the source, as this pass saw it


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

        from streampack.model.channels import scales_of

        scratch = new_scratch(
            self._folder,
            next(iter(group.values())),
            sum(scales.nbytes for scales in group),
            shared=self._is_shared,
        )
        jobs = [Job(name, scales.source, maxima_axis=scales.axis) for scales, name in group.items()]
        offsets = dict(
            zip(map(id, jobs), accumulate((scales.nbytes for scales in group), initial=0), strict=False)
        )

        def merge(span: Span, outcome: Outcome) -> None:
            for first, largest in outcome.maxima:
                offset = offsets[id(span.job)] + F32.nbytes(first)
                so_far = np.frombuffer(scratch.read(offset, largest.nbytes), np.float32)
                scratch.write(np.maximum(so_far, largest).data, offset)

        found = {}
        for scales, job, digests in zip(group, jobs, self._run(jobs, merge), strict=True):
            name, start = job.name, offsets[id(job)]
            for offset in range(start, start + scales.nbytes, CHUNK):
                largest = np.frombuffer(
                    scratch.read(offset, min(CHUNK, start + scales.nbytes - offset)), np.float32
                )
                scratch.write(scales_of(name, scales, largest).data, offset)
            found[scales] = Found(View(F32, scales.shape, scratch, start), digests.fingerprint)
        scratch.publish()
        return found
