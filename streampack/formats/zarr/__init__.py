"""zarr stores. streampack reads v2 and v3, and writes v3."""

from streampack.core.format import Format, lazy
from streampack.core.option import Option, boolean

STRICT_CHUNKS = Option(
    "strict_chunks", False, boolean, "a missing zarr chunk is an error, not the fill value"
)
FORMAT = Format(
    "zarr",
    "zarr",
    locate=lazy(f"{__name__}.store:locate"),
    is_local_only=True,
    read_several=lazy(f"{__name__}.reader:read"),
    reading_options=[STRICT_CHUNKS],
    writer=lazy(f"{__name__}.writer:ZarrWriter"),
)
