"""Running small steps on the workers' threads, and taking their results in order."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from streampack.engine.workers import Workers

_BATCH_BYTES = 2 << 20
_BATCH_STEPS = 256


class Step(NamedTuple):
    size: int  # of the bytes that it handles
    work: Callable[[], Any]  # runs on any thread
    take: Callable[[Any], object]  # is given the result, after those of all earlier steps


def then(action: Callable[[], object]) -> Step:
    """A step that only waits for its turn."""
    return Step(0, lambda: None, lambda _: action())


class Runner:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.done = self.due = 0

    def run(self, steps: Iterable[Step], least_memory: int = 0) -> None:
        """When this returns or raises, no thread is still at work."""
        tasks = (partial(_run_batch, batch) for batch in _batches(steps))
        with closing(self._workers.executor.in_order(tasks, least_memory)) as batches:
            for batch in batches:
                for step, result in batch:
                    step.take(result)
                    self.done += step.size
                self._workers.show_rendered(self.done, max(self.done, self.due))


def _run_batch(batch: list[Step]) -> list[tuple[Step, Any]]:
    return [(step, step.work()) for step in batch]


def _batches(steps: Iterable[Step]) -> Iterator[list[Step]]:
    batch, size = [], 0
    for step in steps:
        batch.append(step)
        size += step.size
        if size >= _BATCH_BYTES or len(batch) == _BATCH_STEPS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
