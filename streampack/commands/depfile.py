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
from streampack.pack.stamps import Stamps
from streampack.storage.remote.urls import Url, path_of


def check_place(path: str) -> None:
    _side_file(path).check_place(Path(path))


def write(path: str, inputs: Inputs, options: Options, folder: Path) -> None:
    """The rule's target is the depfile itself. Unlike the outputs, it gets a new time from every build."""
    names = [_escaped(name) for name in sorted(set(_dependencies(inputs, options, folder)))]
    # The empty rules keep make going when one of the files is gone.
    rules = b"".join(b" \\\n  " + name for name in names) + b"\n" + b"".join(name + b":\n" for name in names)
    depfile = _side_file(path)
    depfile.write(Path(path), depfile.start + rules)
    with os_errors_as(OutputError, f"cannot write the depfile {path}"):
        os.utime(path)


def _side_file(path: str) -> SideFile:
    return SideFile("depfile", _escaped(path) + b":")


def _dependencies(inputs: Inputs, options: Options, folder: Path) -> Iterator[str]:
    """A folder's own time shows that a file was added or removed."""
    read = [*map(path_of, Stamps.load(folder).sources), *inputs.entries, *inputs.assets]
    given = [source.path for source in inputs.all if source.arrays is None]
    series = [source.series for source in inputs.all if source.series]
    for path in (*read, *given, *series, *registry.target(options.target).setup_files(options)):
        if not isinstance(path, Url):
            # A glob, of checkpoints or of templates, is stood in for by the folder that it searches.
            whole = path.absolute()
            yield str(next(place for place in (whole, *whole.parents) if place.exists()))
    for store in (path for path in read if not isinstance(path, Url) and path.is_dir()):
        yield from map(str, store.absolute().rglob("*"))


def _escaped(name: str) -> bytes:
    if re.search(r"[\n\r\t]|\\$", name):
        raise OutputError(f"--depfile: make has no way to spell the path {name!r}; rename it")
    # Backslashes only escape each other before a space.
    name = re.sub(r"(\\*) ", r"\1\1\\ ", name)
    return os.fsencode(name.replace("#", "\\#").replace("$", "$$"))
