"""--depfile: the files that a build read, as a rule for make, Ninja, CMake or Meson."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from streampack.commands.inputs import Inputs
from streampack.commands.side_files import SideFile
from streampack.core import registry
from streampack.core.errors import OutputError, os_errors_as
from streampack.core.options import Options
from streampack.formats import checkpoints
from streampack.pack.stamps import Stamps
from streampack.storage.remote.urls import Url, path_of

# make reads these as syntax, and no way of quoting them suits Ninja and CMake too. With "=", for one, the
# rule would silently become an assignment.
_UNSPELLABLE = re.compile(r"[=:;%|\[\\\n\r\t]")


def check_place(path: str) -> None:
    _side_file(path).check_place(Path(path))


def write(path: str, inputs: Inputs, options: Options, folder: Path) -> None:
    """The rule's target is the depfile itself. Unlike the outputs, it gets a new time from every build."""
    names = sorted(set(map(_prerequisite, _dependencies(inputs, options, folder))))
    # The empty rules keep make going when one of the files is gone.
    rules = b"".join(b" \\\n  " + name for name in names) + b"\n" + b"".join(name + b":\n" for name in names)
    depfile = _side_file(path)
    depfile.write(Path(path), depfile.start + rules)
    with os_errors_as(OutputError, f"cannot write the depfile {path}"):
        os.utime(path)


def _side_file(path: str) -> SideFile:
    return SideFile("depfile", _escaped(path) + b":")


def _dependencies(inputs: Inputs, options: Options, folder: Path) -> Iterator[Path]:
    """A folder's own time shows that a file was added or removed."""
    read = [*map(path_of, Stamps.load(folder).sources), *inputs.entries, *inputs.assets]
    given = [source.path for source in inputs.all if source.arrays is None]
    series = [source.series for source in inputs.all if source.series]
    candidates = [
        candidate
        for path in series
        if not isinstance(path, Url)
        for candidate in checkpoints.candidates(path)
    ]
    for path in (*read, *given, *series, *candidates, *registry.target(options.target).setup_files(options)):
        if not isinstance(path, Url):
            # A glob, of checkpoints or of templates, is stood in for by the folder that it searches.
            whole = path.absolute()
            places = [place for place in (whole, *whole.parents) if place.exists()]
            yield places[0]
            # Build tools follow links. When one is pointed at an older file, only its folder gets a new time.
            yield from (place.parent for place in places if place.is_symlink())
    for store in (path for path in read if not isinstance(path, Url) and path.is_dir()):
        yield from store.absolute().rglob("*")


def _prerequisite(path: Path) -> bytes:
    """make takes "?" as a wildcard that finds the file. Ninja finds none, and so always runs the command."""
    name = str(path)
    # To make, "a(b)" is a member of an archive, even if a wildcard found it.
    if name.endswith(")") and "(" in name:
        if not path.is_dir():
            raise _unspellable(name)
        name += "/."
    return _escaped(_UNSPELLABLE.sub("?", name))


def _unspellable(name: str) -> OutputError:
    return OutputError(f"--depfile: make has no way to spell the path {name!r}; rename it")


def _escaped(name: str) -> bytes:
    if re.search(r"[\n\r\t]|\\$", name):
        raise _unspellable(name)
    # Backslashes only escape each other before a space.
    name = re.sub(r"(\\*) ", r"\1\1\\ ", name)
    return os.fsencode(name.replace("#", "\\#").replace("$", "$$"))
