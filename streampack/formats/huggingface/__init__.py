"""Folders of checkpoints, as Hugging Face's libraries and the common trainers write them."""

import json
import re

from streampack.core.blobs import Blob
from streampack.core.format import Format, lazy
from streampack.formats import safetensors
from streampack.formats.huggingface.assets import USUAL_ASSETS
from streampack.formats.huggingface.naming import STANDARD_PICKLES, STANDARD_SAFETENSORS


def _is_index(file: Blob) -> bool:
    """Any JSON is taken for an index, so that a damaged one gets a fitting message."""
    head = file.head(512)
    # A protobuf can start with a line feed and a brace too, but then goes on with control characters.
    start = re.fullmatch(r"\s*\{[^\0-\x08\x0e-\x1f]*", head.decode(json.detect_encoding(head), "ignore"))
    return start is not None or file.path.lower().endswith(".json")


FORMAT = Format(
    "huggingface",
    "a sharded checkpoint's index or folder",
    detect=_is_index,
    read=lazy(f"{__name__}.shards:read_index"),
    locate=lazy(f"{__name__}.locate:locate"),
    read_several=lazy(f"{__name__}.shards:read_folder"),
    usual_names=(
        *STANDARD_SAFETENSORS[:2],
        *STANDARD_PICKLES[:2],
        "adapter_model.safetensors",
        *USUAL_ASSETS,
    ),
)
SAFETENSORS_FORMAT = safetensors.FORMAT._replace(
    writer=lazy(f"{__name__}.writer:FolderWriter"),
    dtypes=("fp8", "w8a16"),
    rule_dtypes=("fp8", "w8a16"),
    uses_lfs=True,
)
