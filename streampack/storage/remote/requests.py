"""Making requests several at a time, and again when they fail."""

import os
import random
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

from streampack.core.errors import UnreachableError
from streampack.storage.remote.hosts import TransientError

T = TypeVar("T")
U = TypeVar("U")

CONNECTIONS = 16
# In seconds.
TIMEOUT = 30.0
FIRST_WAIT, _LONGEST_WAIT = 0.5, 300.0
# A server that has never answered is more likely a typing error than a passing fault.
_ATTEMPTS, _FIRST_CONTACT_ATTEMPTS = 8, 3


class Attempts:
    """Waits twice as long after each failure, or as long as the server asks."""

    def __init__(self, what: str, stop: threading.Event | None = None) -> None:
        """`stop` ends a wait. Without one, this may be the first request to its server."""
        self._what, self._stop, self.failures = what, stop, 0

    def failed(self, error: TransientError) -> None:
        self.failures += 1
        is_first_contact = error.is_connecting and self._stop is None
        is_over = self.failures >= (_FIRST_CONTACT_ATTEMPTS if is_first_contact else _ATTEMPTS)
        # Threads that failed together should not all come back at once.
        wait = max(error.retry_after, FIRST_WAIT * 2 ** (self.failures - 1) * random.uniform(0.75, 1.25))
        if is_over or (self._stop or threading.Event()).wait(min(wait, _LONGEST_WAIT)):
            raise UnreachableError(
                f"cannot read {self._what} after {self.failures} attempts: {error}; check the address and "
                "the network. The same command goes on from where this one ended"
            ) from None


def with_retries(what: str, request: Callable[[], T]) -> T:
    attempts = Attempts(what)
    while True:
        try:
            return request()
        except TransientError as error:
            attempts.failed(error)


def start(request: Callable[[], T]) -> "Future[T]":
    """Requests start in the order of these calls. None may wait for another."""
    future: Future[T] = Future()
    _queue().put((future, request))
    return future


def in_parallel(request: Callable[[T], U], arguments: Iterable[T]) -> list[U]:
    futures = [start(partial(request, argument)) for argument in arguments]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@cache
def _queue() -> "SimpleQueue[tuple[Future[Any], Callable[[], Any]]]":
    """Its threads are daemons, unlike an executor's, so that a silent server cannot hold up Ctrl-C."""
    queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    def serve() -> None:
        while True:
            _run(*queue.get())

    for _ in range(CONNECTIONS):
        threading.Thread(target=serve, name="streampack-fetch", daemon=True).start()
    return queue


# A forked child has none of the threads.
os.register_at_fork(after_in_child=_queue.cache_clear)


def _run(future: "Future[T]", request: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)
