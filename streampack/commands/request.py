"""What one build is asked to do."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from streampack.commands.inputs import Inputs, find_inputs
from streampack.core import registry
from streampack.core.blobs import StampsByPath
from streampack.core.options import Options
from streampack.pack.folder import as_path
from streampack.pack.single_files import output_of, records_folder


class Request(NamedTuple):
    source: Path | Mapping[Any, Any]
    folder: Path
    options: Options
    progress: Callable[[int, int], None] | None = None
    # Told the inputs' files before any weight is read. It may raise to stop the build.
    admit: Callable[[Inputs, StampsByPath], None] = lambda inputs, files: None
    # For this many seconds, what a server has said is not asked again.
    max_age: float = 0

    def find_inputs(self) -> Inputs:
        return find_inputs(self.source, self.options, output_of(self.folder), self.max_age)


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
