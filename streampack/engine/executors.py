"""Where units run: on this machine's threads, unless `cluster/` takes them elsewhere."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, Protocol, TypeVar

from streampack.core.options import Options
from streampack.core.parsers import MIN_MEMORY
from streampack.engine.direct import BUFFER, IN_FLIGHT, DirectWrites, is_worthwhile
from streampack.engine.output import Destination
from streampack.engine.spans import Outcome
from streampack.engine.units import Unit, run_spans, run_unit

T = TypeVar("T")

_LARGEST_WINDOW = 16 << 20
_LARGEST_ROOM = 256 << 20
# What a worker holds besides its window: a few copies of one chunk, and a buffer for direct writes.
_SCRATCH = 4 << 20
_LEAST_FOR_DIRECT_WRITES = 32 << 20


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
        self.max_memory = options.max_memory
        self.count = max(1, min(options.jobs, options.max_memory // (2 * _SCRATCH)))
        self._writes_directly = options.max_memory >= _LEAST_FOR_DIRECT_WRITES
        for_workers = options.max_memory - IN_FLIGHT * BUFFER * self._writes_directly
        # How much of the source all workers may hold, and how much each takes at once.
        self.room = min(_LARGEST_ROOM, for_workers - self.count * _SCRATCH)
        self.window = min(_LARGEST_WINDOW, max(MIN_MEMORY, for_workers // self.count - _SCRATCH))
        self.threads = ThreadPoolExecutor(self.count, "streampack")
        self._direct: DirectWrites | None = None

    def close(self) -> None:
        self.threads.shutdown()

    def local_width(self, least_memory: int) -> int:
        """How many tasks may be under way here, if each holds this many bytes that it cannot split."""
        return 2 * self.count if least_memory <= self.window else max(1, self.max_memory // least_memory)

    def width(self, least_memory: int) -> int:
        """The same for units."""
        return self.local_width(least_memory)

    def in_order(self, tasks: Iterable[Callable[[], T]], least_memory: int) -> Generator[T, None, None]:
        """The results of tasks that run on this machine, a few at a time."""
        pending: deque[Future[T]] = deque()
        try:
            for task in tasks:
                if len(pending) == self.local_width(least_memory):
                    yield pending.popleft().result()
                pending.append(self.threads.submit(task))
            while pending:
                yield pending.popleft().result()
        finally:
            abandon(pending)

    @contextmanager
    def writing(self, destination: Destination | None) -> Iterator[None]:
        """Around the units that have this destination."""
        if not (destination and self._writes_directly and is_worthwhile(destination)):
            yield
            return
        with closing(DirectWrites(destination, self.count)) as self._direct:
            try:
                yield
            finally:
                self._direct = None

    def submit(self, unit: Unit) -> Task:
        if unit.destination and self._direct:
            return _DirectTask(self.threads, unit, self._direct)
        return self.threads.submit(run_unit, unit)


class _DirectTask:
    """A unit whose last writes go on after its worker has turned to the next."""

    def __init__(self, threads: ThreadPoolExecutor, unit: Unit, direct: DirectWrites) -> None:
        writes = self._writes = list[Future[None]]()

        def run() -> list[Outcome]:
            with direct.writer(writes) as write:
                return run_spans(unit, write)

        self._computing = threads.submit(run)

    def result(self) -> list[Outcome]:
        if error := self.exception():
            raise error
        return self._computing.result()

    def cancel(self) -> bool:
        return self._computing.cancel()

    def exception(self) -> BaseException | None:
        errors = [self._computing.exception(), *(write.exception() for write in self._writes)]
        return next(filter(None, errors), None)


def abandon(futures: Iterable[Future[Any] | Task]) -> None:
    for future in [future for future in futures if not future.cancel()]:
        future.exception()
