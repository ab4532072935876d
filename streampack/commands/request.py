"""What one build is asked to do."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from streampack.core import registry
from streampack.core.blobs import StampsByPath
from streampack.core.options import Options
from streampack.pack.folder import as_path
from streampack.pack.single_files import records_folder


class Request(NamedTuple):
    source: Path
    folder: Path
    options: Options
    progress: Callable[[int, int], None] | None = None
    # Told the source's files before any weight is read. It may raise to stop the build.
    admit: Callable[[StampsByPath], None] = lambda files: None


def parse_output(output: str | os.PathLike[str], given: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """The build's folder, and the options with the target that the output's name implies."""
    path, named = as_path(output, "the output folder"), given.get("target")
    for known in registry.built_in():
        is_file = (
            known.suffix and path.suffix.lower() == known.suffix and not os.fspath(output).endswith(os.sep)
        )
        if is_file and not path.is_dir() and (named is None or registry.target(named) is known):
            return records_folder(path), {**given, "target": known.name}
    return path, dict(given)


def assets_of(options: Options, entries: Iterable[Path]) -> list[Path]:
    """The files beside the source that the target may read, whether they exist or not."""
    names = registry.target(options.target).assets
    return [entry.parent / name for entry in islice(entries, 1) for name in names]
