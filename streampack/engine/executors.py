"""Where units run: on this machine's threads, unless `cluster/` takes them elsewhere."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

from streampack.core.options import Options
from streampack.core.parsers import MIN_MEMORY
from streampack.engine.spans import Outcome
from streampack.engine.units import Destination, Unit, run_unit

_LARGEST_WINDOW = 16 << 20
# What a worker holds besides its window: a few copies of one chunk.
_SCRATCH = 4 << 20


class Task(Protocol):
    def result(self) -> list[Outcome]: ...

    def cancel(self) -> bool:
        """False if it has to be waited for."""

    def exception(self) -> BaseException | None: ...


class Executor:
    # Its workers may go on after we have given up on them.
    IS_REMOTE = False
    WINDOWS_PER_UNIT = 1

    def __init__(self, options: Options) -> None:
        self._max_memory = options.max_memory
        self._count = max(1, min(options.jobs, options.max_memory // (2 * _SCRATCH)))
        self.window = min(_LARGEST_WINDOW, max(MIN_MEMORY, options.max_memory // self._count - _SCRATCH))
        self.threads = ThreadPoolExecutor(self._count, "streampack")

    def close(self) -> None:
        self.threads.shutdown()

    def local_width(self, least_memory: int) -> int:
        """How many tasks may be under way here, if each holds this many bytes that it cannot split."""
        return 2 * self._count if least_memory <= self.window else max(1, self._max_memory // least_memory)

    def width(self, least_memory: int) -> int:
        """The same for units."""
        return self.local_width(least_memory)

    @contextmanager
    def writing(self, destination: Destination | None) -> Iterator[None]:
        """Around the units that have this destination."""
        yield

    def submit(self, unit: Unit) -> Task:
        return self.threads.submit(run_unit, unit)
