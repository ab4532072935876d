"""Units as bytes, and what a worker does with them. The scheduler passes them on unopened."""

import io
import os
import pickle
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from xxhash import xxh3_64

from streampack.core.blobs import Blob, Stamp
from streampack.core.errors import ClusterError, StreampackError, os_errors_as
from streampack.core.layouts import Literal
from streampack.core.version import __version__
from streampack.engine.scratch import Scratch
from streampack.storage.files import ChunkFolder, HeldFile, LocalFile, chunk_stamps, joint_stamp


class StaysHereError(Exception):
    """The unit reads what only this process has."""


def packed(function: Callable[..., object], *arguments: object) -> bytes:
    pickler = pickle.Pickler(content := io.BytesIO())
    pickler.dispatch_table = {
        LocalFile: lambda file: (_same_file, (str(Path(file.path).absolute()), file.stamp)),
        HeldFile: lambda file: (_same_file, (str(Path(file.path).absolute()), file.stamp)),
        ChunkFolder: lambda file: (_same_folder, (str(Path(file.path).absolute()), file.stamp)),
        Scratch: lambda file: (_found_file, (file.location,)) if file.location else _stay(file),
        Literal: _stay,
    }
    pickler.dump((function, arguments))
    return content.getvalue()


def _stay(_: object) -> NoReturn:
    raise StaysHereError


def _cannot_see(path: str) -> Any:
    return os_errors_as(ClusterError, f"cannot see {path}, which must have this path on every machine")


def _found_file(path: str) -> Blob:
    with _cannot_see(path), open(path, "rb", buffering=0) as file:
        return LocalFile(path, Stamp.of(os.fstat(file.fileno())))


def _same_file(path: str, stamp: Stamp) -> Blob:
    """With this machine's stamp: each numbers the devices, and perhaps the inodes, in its own way."""
    file = _found_file(path)
    if file.stamp._replace(inode=stamp.inode, device=stamp.device) != stamp:
        raise ClusterError(f"sees another file at {path}; the machines must share it, not each have a copy")
    return file


@lru_cache(maxsize=1024)
def _same_folder(path: str, stamp: Stamp) -> ChunkFolder:
    """An array can have millions of files, so not each of its units compares them."""
    with _cannot_see(path):
        found = joint_stamp(chunk_stamps(path))
    if found._replace(inode=stamp.inode) != stamp:
        raise ClusterError(f"sees other files in {path}; the machines must share them, not each have a copy")
    return ChunkFolder(path, stamp)


def check_access(lease: str | None, *files: Blob) -> None:
    """The files were checked as they were unpacked."""
    if lease and not os.access(lease, os.W_OK):
        raise ClusterError(
            f"cannot see or write the output folder {os.path.dirname(lease)}, "
            "which must have this path on every machine"
        )


@cache
def code_digest() -> str:
    """Of the whole package, since two checkouts can differ under one version number."""
    digest, root = xxh3_64(), Path(__file__).parents[2]
    for path in sorted(root.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def serve(digest: str, request: bytes) -> bytes:
    try:
        if digest != code_digest():
            raise ClusterError(f"has other code under the version {__version__}; install the same")
        function, arguments = pickle.loads(request)
        return pickle.dumps(function(*arguments))
    except StreampackError as error:
        return pickle.dumps(error)


def entry_point() -> Callable[[bytes], tuple[str, bytes | str]]:
    """Gives the worker's address, and its answer or a fault.

    A nested function travels as code, so it also runs where streampack is missing or is another release.
    """
    version, digest = __version__, code_digest()

    def streampack_unit(request: bytes) -> tuple[str, bytes | str]:
        from distributed import get_worker

        address = get_worker().address
        try:
            found = import_module("streampack").__version__
        except ImportError:
            return address, f"lacks streampack; install version {version} there"
        if found != version:
            return address, f"has streampack {found}, and this is {version}; install the same version"
        try:
            from streampack.engine.cluster.transport import serve

            return address, serve(digest, request)
        except Exception as error:  # dask leaves the client waiting if it cannot carry an exception
            return address, f"failed with {error!r}"

    return streampack_unit
