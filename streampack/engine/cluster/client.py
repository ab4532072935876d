"""The client's side: connecting, handing out units, and making sense of failures."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from threading import Thread
from typing import Any

from streampack.core.blobs import Blob
from streampack.core.errors import ClusterError, StreampackError
from streampack.core.options import Options
from streampack.engine.cluster import transport
from streampack.engine.cluster.leases import Lease, copy_seams, lease_file, run_leased
from streampack.engine.executors import Executor, Task
from streampack.engine.output import Destination
from streampack.engine.spans import Outcome
from streampack.engine.units import Unit, run_unit
from streampack.storage.files import current_stamp

# In seconds.
CONNECT_TIMEOUT = 10
WORKER_TIMEOUT = 30  # without any worker
SILENCE_TIMEOUT = 60  # without an answer from the scheduler
_CHECK_TIMEOUT = 10
_POLL = 0.5
# Enough that no worker waits for the client, which takes the results in order.
_UNITS_PER_THREAD = 3


class Cluster(Executor):
    IS_REMOTE = True
    # The scheduler takes a few milliseconds for each.
    WINDOWS_PER_UNIT = 4

    def __init__(self, options: Options, sources: Sequence[Blob], folder: Path | None) -> None:
        """Fails unless the workers see the sources and, if it is to be written, the folder."""
        super().__init__(options)
        self._address, self._sources = options.scheduler, sources
        self._entry_point = transport.entry_point()
        self._leases: Iterator[Lease] = iter(())
        self._workers: dict[str, int] = {}
        self._counted = 0.0
        self._units_here = 0
        self._client = _connect(str(options.scheduler))
        try:
            with lease_file(folder) if folder else nullcontext() as lease:
                self._check_workers(transport.packed(transport.check_access, lease and str(lease), *sources))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        # Without a scheduler, dask logs a traceback as it gives up.
        logger = logging.getLogger("distributed.client")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            wait([_in_background(self._client.close)], 2)
        finally:
            logger.disabled = was_disabled
        super().close()

    def width(self, least_memory: int) -> int:
        if self._units_here:  # each holds memory and scratch files
            return self.local_width(least_memory)
        return _UNITS_PER_THREAD * sum(self._live_workers().values())

    @contextmanager
    def writing(self, destination: Destination | None) -> Iterator[None]:
        with lease_file(Path(destination.folder)) if destination else nullcontext() as path:
            if path:
                self._leases = (Lease(str(path), number) for number in count())
            yield

    def submit(self, unit: Unit) -> Task:
        # A file that is truncated under a mapping would end the worker's process.
        unit = unit._replace(mapped=False)
        if unit.destination is None:
            return self._start(lambda outcomes: outcomes, run_unit, unit)
        lease = next(self._leases)
        folder = str(Path(unit.destination.folder).absolute())

        def finish(answer: tuple[list[Outcome], bytes]) -> list[Outcome]:
            copy_seams(unit, lease, answer[1])
            return answer[0]

        return self._start(finish, run_leased, unit._replace(destination=Destination(folder, "")), lease)

    def _start(
        self, finish: Callable[[Any], list[Outcome]], function: Callable[..., Any], *given: Any
    ) -> Task:
        try:
            future = self._send(transport.packed(function, *given))
        except transport.StaysHereError:
            here = self.threads.submit(function, *given)
            self._units_here += 1
            return _Task(lambda: finish(self._local_answer(here)), here)
        return _Task(lambda: finish(self._answer(future)), None)

    def _send(self, request: bytes, **placing: Any) -> Any:
        with self._faults_named():
            return self._client.submit(self._entry_point, request, pure=False, **placing)

    def _local_answer(self, future: Future[Any]) -> Any:
        self._units_here -= 1
        return future.result()

    def _answer(self, future: Any) -> Any:
        fetched = _in_background(future.result)
        while not wait([fetched], _POLL).done:
            self._live_workers()
        with self._faults_named():
            worker, content = fetched.result()
        future.release()
        answer = ClusterError(content) if isinstance(content, str) else pickle.loads(content)
        if isinstance(answer, ClusterError):
            for file in self._sources:
                if current_stamp(file.path) != file.stamp:
                    raise file.changed()
            raise ClusterError(f"the worker {worker} {answer}")
        if isinstance(answer, StreampackError):
            raise answer
        return answer

    def _is_done(self, future: Any, seconds: float) -> bool:
        with self._faults_named(), suppress(TimeoutError):
            future.exception(max(seconds, 0.001))
            return True
        return False

    def _check_workers(self, request: bytes) -> None:
        """Before anything is written. One that is busy or joins later is checked by its first unit."""
        checks = [self._send(request, workers=[worker], priority=1) for worker in self._live_workers()]
        deadline = time.monotonic() + _CHECK_TIMEOUT
        for check in checks:
            if self._is_done(check, deadline - time.monotonic()):
                self._answer(check)

    def _live_workers(self) -> dict[str, int]:
        """Their threads, as of a moment ago. Waits for one, since lost workers are often restarted."""
        started = time.monotonic()
        while not self._workers or time.monotonic() - self._counted > _POLL:
            with self._faults_named():
                self._workers = _in_background(self._client.nthreads).result(SILENCE_TIMEOUT)
            self._counted = time.monotonic()
            if not self._workers:
                if self._counted - started > WORKER_TIMEOUT:
                    raise ClusterError(
                        f"the scheduler at {self._address} has had no worker for {WORKER_TIMEOUT} s; "
                        f"start one with 'dask worker {self._address}'"
                    )
                time.sleep(_POLL / 5)
        return self._workers

    @contextmanager
    def _faults_named(self) -> Iterator[None]:
        from distributed import KilledWorker

        try:
            yield
        except KilledWorker as error:
            raise ClusterError(
                f"{error.allowed_failures + 1} workers died on one unit of work, the last at "
                f"{error.last_worker.address}; their logs may show too little memory, or another Python"
            ) from None
        except (Exception, CancelledError) as error:  # dask has many kinds, some of them bare
            if self._client.status != "running" or isinstance(error, OSError | CancelledError):
                raise ClusterError(
                    f"lost the scheduler at {self._address}; start it, and build again"
                ) from error
            raise ClusterError(f"the cluster at {self._address} failed: {error!r}") from error


@dataclass
class _Task:
    result: Callable[[], list[Outcome]]
    # A remote one is never waited for: the end of the lease stops it, and dask drops it with its future.
    local: Future[Any] | None

    def cancel(self) -> bool:
        return self.local.cancel() if self.local else True

    def exception(self) -> BaseException | None:
        return self.local.exception() if self.local else None


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ClusterError(
            "--scheduler needs dask.distributed; install streampack with its extra 'dask'"
        ) from None
    connect = partial(Client, address, timeout=CONNECT_TIMEOUT, set_as_default=False, name="streampack")
    try:
        return _in_background(connect).result(CONNECT_TIMEOUT + 2)
    except Exception as error:  # a wrong address fails in many ways
        raise ClusterError(
            f"cannot reach a scheduler at {address}; start one with 'dask scheduler', "
            "and give the address that it prints, not that of a worker or the dashboard"
        ) from error


def _in_background(call: Callable[[], Any]) -> Future[Any]:
    """dask waits for ever if its peer accepts and then says nothing. This thread can be left behind."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
