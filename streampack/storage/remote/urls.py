"""A URL as a path, so that the code which finds a model in a folder finds it on a server too."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, NamedTuple, Self

from streampack.core import registry
from streampack.core.blobs import Stamp
from streampack.core.errors import DeniedError, SourceError, UnreachableError
from streampack.core.option import is_url
from streampack.storage.remote.addresses import TYPED
from streampack.storage.remote.hosts import Host, Snapshot, Version, snapshot, stamp_of


class Place(NamedTuple):
    host: Host
    key: str


class Url(PosixPath):
    """It has no credentials. Its answers are those of the thread's snapshot."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self, **_: object) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return self.version() is not None

    def is_dir(self) -> bool:
        if not (place := self.place()):
            return False
        host, key = place
        if host.is_folder(key):
            return True
        return not (key and self.is_file()) and bool(self.listing())

    def iterdir(self) -> Any:
        """A server that lists no folders is asked for the names that the formats usually have."""
        if (names := self.listing()) is not None:
            return (self / name for name in names)
        from streampack.storage.remote.requests import in_parallel

        guesses = [self / name for known in registry.built_in() for name in known.usual_names]
        answers = in_parallel(partial(_guess, snapshot()), guesses)
        found = [path for path, answer in zip(guesses, answers, strict=True) if answer is True]
        denials = [answer for answer in answers if isinstance(answer, DeniedError)]
        # Beside a single file, a denial may only mean that its link is signed for that file.
        if denials and not found and str(self) in TYPED:
            raise denials[0]
        return iter(found)

    def stat(self, **_: object) -> os.stat_result:
        if (version := self.version()) is None:
            raise FileNotFoundError(2, "No such file")
        return os.stat_result((0, 0, 0, 0, 0, 0, version.size, 0, 0, 0))

    def read_bytes(self) -> bytes:
        from streampack.storage.remote.blob import RemoteFile

        if not (place := self.place()) or not (version := self.version()):
            raise FileNotFoundError(2, "No such file")
        return snapshot().answer(
            ("content", self), lambda: RemoteFile.of(*place, version).read(0, version.size)
        )

    def place(self, seen: Snapshot | None = None) -> Place | None:
        """None for a parent that lies above any host."""
        scheme, *parts = self.parts or ("",)
        if (known := registry.SCHEMES.get(scheme.removesuffix(":"))) is None or len(parts) < known.host_parts:
            return None
        root, key = "/".join(parts[: known.host_parts]), "/".join(parts[known.host_parts :])
        return Place((seen or snapshot()).host(f"{scheme}//{root}"), key)

    def listing(self) -> Mapping[str, bool] | None:
        from streampack.storage.remote.requests import with_retries

        if not (place := self.place()):
            return {}
        return snapshot().answer(
            ("listing", self), lambda: with_retries(str(self), partial(place.host.listing, place.key))
        )

    def version(self, seen: Snapshot | None = None) -> Version | None:
        from streampack.storage.remote.requests import with_retries

        if not (place := self.place(seen)) or not place.key:
            return None
        ask = partial(place.host.version, place.key, afresh=False)
        return (seen or snapshot()).answer(("version", self), lambda: with_retries(str(self), ask))

    def stamp(self) -> Stamp | None:
        with suppress(SourceError):
            return (version := self.version()) and stamp_of(version)
        return None


def _guess(seen: Snapshot, url: Url) -> bool | DeniedError:
    """Whether the file exists. Servers say in many ways that they do not know a name."""
    try:
        return url.version(seen) is not None
    except DeniedError as error:
        return error
    except UnreachableError:
        raise
    except SourceError:
        return False


def path_of(text: str | os.PathLike[str]) -> Path:
    """For a blob's path, or another that has been a `Path` before."""
    return Url(text) if is_url(os.fspath(text)) else Path(text)


def names_in(folder: Path) -> list[str]:
    return (
        sorted(path.name for path in folder.iterdir())
        if isinstance(folder, Url)
        else sorted(os.listdir(folder))
    )


def lexists(path: Path) -> bool:
    return path.exists() if isinstance(path, Url) else os.path.lexists(path)


def can_list(folder: Path) -> bool:
    return not isinstance(folder, Url) or folder.listing() is not None
