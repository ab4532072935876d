"""numpy's npy files, and npz archives of them."""

from streampack.core.blobs import Blob
from streampack.core.format import Format, lazy

NPY_MAGIC = b"\x93NUMPY"


def _detect(file: Blob) -> bool:
    from streampack.storage.archive import base_names

    if (names := base_names(file)) is None:
        return file.head(len(NPY_MAGIC)) == NPY_MAGIC
    return not names or any(name.lower().endswith(".npy") for name in names)


FORMAT = Format("numpy", "npy, npz", detect=_detect, read=lazy(f"{__name__}.reader:read"))
