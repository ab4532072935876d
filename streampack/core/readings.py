"""The weight values that passes read, which become part of the key of what the passes give.

A function that a pass calls to look at values is marked with `@declared`. While `recording`, each of its
calls is noted with a digest of the answer. Any other read of a source makes the record incomplete, so a pass
that forgets to declare one is only run more often.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Reading(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    digest: bytes

    def still_holds(self) -> bool:
        return _digest(self.function(*self.arguments)) == self.digest


class Record:
    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.is_complete = True


_RECORD: ContextVar[Record | None] = ContextVar("record", default=None)


@contextmanager
def recording(record: Record | None) -> Iterator[None]:
    token = _RECORD.set(record)
    try:
        yield
    finally:
        _RECORD.reset(token)


def declared(function: F) -> F:
    """It must return bytes or a JSON value. The less that says about the values, the more often it holds."""

    @wraps(function)
    def noting(*arguments: Any) -> Any:
        if (record := _RECORD.get()) is None:
            return function(*arguments)
        # A pass that catches an error from here has learnt something that no reading shows.
        was_complete, record.is_complete = record.is_complete, False
        with recording(None):
            answer = function(*arguments)
        # The caller may go on to change its dicts.
        kept = tuple(dict(given) if isinstance(given, Mapping) else given for given in arguments)
        record.readings.append(Reading(noting, kept, _digest(answer)))
        record.is_complete = was_complete
        return answer

    vars(noting)["is_declared"] = True
    return cast(F, noting)


def note_read() -> None:
    """Goes before every way of reading a source."""
    if record := _RECORD.get():
        record.is_complete = False


def _digest(answer: object) -> bytes:
    from xxhash import xxh3_128_digest  # A build with nothing to do imports this module, but no hashes.

    return xxh3_128_digest(answer if isinstance(answer, bytes) else json.dumps(answer).encode())
