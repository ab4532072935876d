"""PyTorch checkpoints, zip and legacy, read without torch and without running anything in them."""

from streampack.core.blobs import Blob
from streampack.core.format import Format, lazy

# The number that a legacy checkpoint's first pickle holds, in binary and in text.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little"), b"L119547037146038801333356L"


def is_legacy(head: bytes) -> bool:
    return any(magic in head[:32] for magic in _LEGACY_MAGIC)


def _detect(file: Blob) -> bool:
    from streampack.storage.archive import base_names

    names = base_names(file)
    return is_legacy(file.head(32)) if names is None else "data.pkl" in names


FORMAT = Format("pytorch", "PyTorch", detect=_detect, read=lazy(f"{__name__}.reader:read"))
