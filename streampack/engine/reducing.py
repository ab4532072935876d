"""The pass that computes reductions, such as int8's scales, before the pass that needs them.

The results go to a scratch file, since they can be nearly as large as their sources. Tensors are taken in
groups, so that small ones share the workers and the second pass finds them in the page cache.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from streampack.core.errors import ConversionError
from streampack.core.recipes import Reduction
from streampack.core.tensors import View
from streampack.engine.executors import Executor
from streampack.engine.scratch import new_scratch
from streampack.engine.spans import Digests, Job, Outcome, Span

_GROUP_BYTES = 128 << 20


class UnfitValuesError(ConversionError):
    """A reduction found that a tensor's values do not suit the recipe that was chosen for them."""


class Reduced(NamedTuple):
    view: View
    fingerprint: bytes  # of the source, if this pass saw it
    objection: str | None  # as from Accumulator.finish


class Reducer:
    def __init__(
        self,
        due: Iterable[tuple[str, Sequence[Reduction]]],
        folder: Path | None,
        run: Callable[[Sequence[Job], Callable[[Span, Outcome], None]], list[Digests]],
        executor: Executor,
    ) -> None:
        """`due` has the name and the reductions of each tensor, in the order in which they will ask."""
        self._folder, self._run = folder, run
        self._is_shared = executor.IS_REMOTE
        # A cluster has more workers to keep busy, and no one page cache.
        in_flight = executor.width(0) * executor.WINDOWS_PER_UNIT * executor.window
        self._group_bytes = max(_GROUP_BYTES, 4 * in_flight) if executor.IS_REMOTE else _GROUP_BYTES
        self._waiting = (asked for asked in due if asked[1])
        self._next = next(self._waiting, None)
        self._found: dict[Reduction, Reduced] = {}

    def results(self, reductions: Sequence[Reduction]) -> dict[Reduction, Reduced]:
        if not all(reduction in self._found for reduction in reductions):
            self._found = self._compute(self._next_group())
        return {reduction: self._found[reduction] for reduction in reductions}

    def _next_group(self) -> dict[Reduction, str]:
        """Goes on from the first tensor that the last group did not cover."""
        group: dict[Reduction, str] = {}
        size = 0
        while self._next:
            name, reductions = self._next
            new = [reduction for reduction in reductions if reduction not in group]
            if new and size >= self._group_bytes:
                break
            group |= dict.fromkeys(new, name)
            size += sum(reduction.source.nbytes for reduction in new)
            self._next = next(self._waiting, None)
        return group

    def _compute(self, group: Mapping[Reduction, str]) -> dict[Reduction, Reduced]:
        *offsets, size = accumulate((reduction.nbytes for reduction in group), initial=0)
        scratch = new_scratch(self._folder, next(iter(group.values())), size, shared=self._is_shared)
        jobs = [Job(name, reduction.source, reduction=reduction) for reduction, name in group.items()]
        accumulators = {
            id(job): reduction.accumulator(job.name, scratch, offset)
            for job, reduction, offset in zip(jobs, group, offsets, strict=True)
        }

        objections = {}

        def add(span: Span, outcome: Outcome) -> None:
            if outcome.summary is not None:
                accumulators[id(span.job)].add(outcome.summary)
            # The workers are still busy with the following tensors.
            if span.stop == span.job.count_due:
                objections[id(span.job)] = accumulators.pop(id(span.job)).finish()

        found = {}
        for job, reduction, offset, digests in zip(jobs, group, offsets, self._run(jobs, add), strict=True):
            view = View(reduction.dtype, reduction.shape, scratch, offset)
            found[reduction] = Reduced(view, digests.fingerprint, objections[id(job)])
        scratch.publish()
        return found
