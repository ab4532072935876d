"""Barracuda's .nn files, which Unity's older runtime loads."""

from streampack.core.blobs import Blob
from streampack.core.format import Format, lazy


def _detect(file: Blob) -> bool:
    """A .nn file has no magic bytes, but starts with its version as an int64."""
    return file.size > 8 and 16 <= int.from_bytes(file.head(8), "little") <= 20


FORMAT = Format(
    "barracuda",
    "Barracuda",
    detect=_detect,
    read=lazy(f"{__name__}.reader:read"),
    writer=lazy(f"{__name__}.writer:BarracudaWriter"),
)
