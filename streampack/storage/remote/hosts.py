"""What a server has to offer, and what one build has seen of the servers that it reads from."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast

from streampack.core import registry
from streampack.core.blobs import Stamp
from streampack.core.errors import SourceError, UnreachableError, UsageError

T = TypeVar("T")
_THREAD = threading.local()
_SMALLEST_REQUEST, _LARGEST_REQUEST = 2 << 20, 16 << 20


class Version(NamedTuple):
    """Of a file."""

    size: int
    validator: str
    # Equal strong validators mean equal bytes. A weak one, such as a date, only shows most changes.
    is_strong: bool
    # What else chooses the file, such as a query.
    variant: str = ""


def stamp_of(version: Version) -> Stamp:
    """A digest of the validator stands in for the inode."""
    from hashlib import blake2b

    return Stamp(
        version.size,
        0,
        0,
        int.from_bytes(blake2b(f"{version.validator}\n{version.variant}".encode(), digest_size=16).digest()),
        -1,
    )


class TransientError(Exception):
    """The same request may succeed later."""

    def __init__(self, cause: str, retry_after: float = 0, *, is_connecting: bool = False) -> None:
        super().__init__(cause)
        self.retry_after, self.is_connecting = retry_after, is_connecting


class Host:
    """A server, a bucket or a repository. A key is a path in it. Its methods make one attempt each."""

    # Whether a file keeps its bytes for as long as this object is used.
    IS_PINNED = False

    def __init__(self, root: str) -> None:
        """`root` is its URL, which has no credentials."""
        self.root = root
        self.request_size = _SMALLEST_REQUEST

    def note_reply(self, size: int, waiting: float, receiving: float) -> None:
        """A server that is slow to answer gets fewer and larger requests, which take as long as the wait."""
        if size >= _SMALLEST_REQUEST // 2:
            fitting = min(max(size * waiting / max(receiving, 1e-6), _SMALLEST_REQUEST), _LARGEST_REQUEST)
            self.request_size = int((3 * self.request_size + fitting) / 4)

    def listing(self, key: str) -> Mapping[str, bool] | None:
        """For each name in a folder, whether it is a folder. None if that cannot be asked."""
        return None

    def is_folder(self, key: str) -> bool:
        """For a key that has no listing."""
        return False

    def version(self, key: str, *, afresh: bool) -> Version | None:
        """None if there is no such file. Unless `afresh`, an earlier listing may give the answer."""
        raise NotImplementedError

    def get(
        self, key: str, version: Version, start: int, stop: int
    ) -> AbstractContextManager[Iterator[bytes]]:
        """The bytes of this range, in pieces. It fails if the file is known to be of another version."""
        raise NotImplementedError

    def changed(self, key: str) -> SourceError:
        return SourceError(f"{self.root}/{key}: changed while it was being read; try again once it is saved")


class Snapshot:
    """Each question goes to a server once, so that all parts of a build see the same revision."""

    def __init__(self) -> None:
        self.taken = time.monotonic()
        self._answers: dict[object, Any] = {}

    def answer(self, question: object, ask: Callable[[], T]) -> T:
        """A failure is remembered too, so that watch mode does not keep asking."""
        if question not in self._answers:
            try:
                self._answers[question] = ask()
            except SourceError as error:
                self._answers[question] = error
        if isinstance(found := self._answers[question], SourceError):
            raise found.with_traceback(None)
        return cast(T, found)

    def raise_any_outage(self) -> None:
        """For a caller that would take a file which it could not ask about for a missing one."""
        for found in list(self._answers.values()):
            if type(found) is UnreachableError:
                raise found.with_traceback(None)

    def host(self, root: str) -> Host:
        def create() -> Host:
            module, _, name = registry.SCHEMES[root.partition(":")[0]].host_class.partition(":")
            try:
                host: Host = getattr(import_module(module), name)(root)
            except ImportError as error:
                raise UsageError(
                    f"reading {root} needs the package {error.name}; install streampack's extra 'remote'"
                ) from None
            return host

        return self.answer(root, create)


def snapshot() -> Snapshot:
    """That of the build which runs on this thread."""
    if not hasattr(_THREAD, "snapshot"):
        _THREAD.snapshot = Snapshot()
    return cast(Snapshot, _THREAD.snapshot)


def look_again(max_age: float = 0) -> None:
    """Forget what the servers said, unless that was less than this many seconds ago."""
    if time.monotonic() - snapshot().taken >= max_age:
        _THREAD.snapshot = Snapshot()
