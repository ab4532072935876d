"""The declaration of a format: all that the rest of streampack knows about it."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from streampack.core.blobs import Blob
from streampack.core.option import Option
from streampack.core.options import Options


class Format(NamedTuple):
    """It has a reader, a writer or both. docs/architecture.md shows how to add one."""

    name: str  # as --target spells it
    title: str = ""  # for the list of what streampack reads

    # Whether a file is of this format. It should read only a little.
    detect: Callable[[Blob], bool] | None = None
    # The format has no signature, so that `detect` could accept a file of another one.
    is_guessed: bool = False
    # Takes a Blob, SourceFiles and Options, and gives a Model.
    read: Callable[..., Any] | None = None
    # Given a folder, or a file that may stand for one, the paths where reading starts. Empty if it has none.
    locate: Callable[[Path], list[Path]] | None = None
    # Like `read`, but takes those paths if they are several.
    read_several: Callable[..., Any] | None = None
    # It can only be read from a disk, and not from a URL.
    is_local_only: bool = False
    # The names that `locate` looks for, to be tried one by one on a server that lists no folders.
    usual_names: Sequence[str] = ()
    reading_options: Sequence[Option[Any]] = ()

    # Takes Options, and gives a Writer.
    writer: Callable[[Options], Any] | None = None
    # Those that a target may only be given if it lists them here.
    writing_options: Sequence[Option[Any]] = ()
    # The values of --dtype that it takes besides the common ones.
    dtypes: Sequence[str] = ()
    # Those that --rule takes too. Any of a format that has some, in either option, implies it as the target.
    rule_dtypes: Sequence[str] = ()
    # An output whose name ends like this is that one file, and not a folder.
    suffix: str = ""
    # Its folders are uploaded to model hubs, so their .gitattributes has to send the weights to Git LFS.
    uses_lfs: bool = False
    # Fills in the options that others imply.
    complete: Callable[[Options], Options] = lambda options: options
    # The files besides the source that decide the output. A change to one calls for a new build.
    setup_files: Callable[[Options], list[Path]] = lambda options: []

    # For `build --help`: what an example does, and the words after `build`.
    examples: Mapping[str, str] = {}


def lazy(reference: str) -> Callable[..., Any]:
    """Stands for "module:name" until it is called, so that declaring a format imports none of its code."""
    module, _, name = reference.partition(":")
    return lambda *arguments: getattr(import_module(module), name)(*arguments)
