"""PyTorch checkpoints, zip and legacy, read without torch and without running anything in them."""

import os
import re
from pathlib import Path

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.format import Format, lazy
from streampack.storage.remote.urls import names_in

# A distributed checkpoint is a folder. It gets its metadata last, and has its tensors in the other files.
METADATA, _DATA = ".metadata", ".distcp"
# The number that a legacy checkpoint's first pickle holds, in binary and in text.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little"), b"L119547037146038801333356L"


def is_legacy(head: bytes) -> bool:
    return any(magic in head[:32] for magic in _LEGACY_MAGIC)


def _detect(file: Blob) -> bool:
    from streampack.storage.archive import base_names

    names = base_names(file)
    return is_legacy(file.head(32)) if names is None else "data.pkl" in names


def metadata_files(path: Path) -> list[Path]:
    """Those of the distributed checkpoint that this folder is, or that this file is a part of."""
    if not (path.is_dir() or (_is_part(path.name) and path.is_file())):
        return []
    folder = path if path.is_dir() else path.parent
    names = sorted(filter(_is_part, names_in(folder)))
    if not any(name.endswith(_DATA) for name in names):
        return []
    # A save without collectives has one for each process.
    found = [METADATA] if METADATA in names else [name for name in names if name.endswith(METADATA)]
    if not found:
        raise SourceError(
            f"{folder} is a distributed checkpoint without its {METADATA}: the save is unfinished, "
            "or a copy has left out that hidden file"
        )
    return [folder / name for name in found]


def _is_part(name: str) -> bool:
    return re.fullmatch(rf"(__\d+)?\{METADATA}|__\d+_\d+\{_DATA}", name) is not None


FORMAT = Format("pytorch", "PyTorch", detect=_detect, read=lazy(f"{__name__}.reader:read"))
DISTRIBUTED_FORMAT = Format(
    "pytorch-distributed",
    "PyTorch's distributed checkpoints",
    detect=lambda file: file.path.endswith(METADATA) and _is_part(os.path.basename(file.path)),
    read=lazy(f"{__name__}.distributed:read"),
    locate=lambda path: [] if path.is_dir() else metadata_files(path),
    read_several=lazy(f"{__name__}.distributed:read_several"),
)
