"""Reading Sloika's pickles, and writing the C header that Flappie compiles in."""

import re

from streampack.core.blobs import Blob
from streampack.core.format import Format, lazy
from streampack.core.option import Option, boolean


def _is_pickle(file: Blob) -> bool:
    return re.match(rb"\x80[\x02-\x05]|ccopy_reg\n|\([ci]sloika", file.head(16)) is not None


ID = Option("id", "", lambda option, value: str(value), "goes into the header's names", "ID")
SCALE = Option("scale", False, boolean, "multiply the filters by 1.4826, the MAD factor", negatable=True)
FORMAT = Format(
    "flappie",
    "Sloika",
    detect=_is_pickle,
    is_guessed=True,
    read=lazy(f"{__name__}.sloika:read"),
    writer=lazy(f"{__name__}.writer:FlappieWriter"),
    writing_options=[ID, SCALE],
)
