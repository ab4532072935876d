"""streampack's own output: a data file and a manifest are written, and any output folder is read."""

from pathlib import Path

from streampack.core.blobs import Blob
from streampack.core.format import Format, lazy
from streampack.core.options import Options


def _is_manifest(file: Blob) -> bool:
    from streampack.pack.manifest import MAGIC

    return file.head(len(MAGIC)) == MAGIC


def _locate(path: Path) -> list[Path]:
    from streampack.pack.folder import manifest_candidates

    return manifest_candidates(path)[:1] if path.is_dir() else []


FORMAT = Format(
    "pack",
    "its own output folders",
    detect=_is_manifest,
    read=lazy(f"{__name__}.reader:read"),
    locate=_locate,
    is_local_only=True,
    writer=lazy(f"{__name__}.writer:PackWriter"),
    writing_options=[Options.compute],
)
