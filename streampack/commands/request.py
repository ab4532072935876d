"""What one build is asked to do."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from streampack.core.blobs import StampsByPath
from streampack.core.options import Options


class Request(NamedTuple):
    source: Path
    folder: Path
    options: Options
    progress: Callable[[int, int], None] | None = None
    # Told the source's files before any weight is read. It may raise to stop the build.
    admit: Callable[[StampsByPath], None] = lambda files: None
