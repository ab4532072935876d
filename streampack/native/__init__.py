"""The optional extension module, which has twins in C of the hottest numpy kernels."""

import os
from functools import cache
from typing import TYPE_CHECKING

from streampack.core.errors import UsageError

if TYPE_CHECKING:
    from streampack.native import _native as extension
else:
    try:
        from streampack.native import _native as extension
    except ImportError:
        extension = None

__all__ = ["extension", "is_active", "takes", "why_inactive"]

VARIABLE = "STREAMPACK_KERNELS"


@cache
def why_inactive() -> str | None:
    """Also chooses the instruction set, so it comes before any use of `extension`."""
    asked = os.environ.get(VARIABLE, "").strip().lower()
    available = extension.instruction_sets() if extension else []
    if asked == "numpy":
        return f"{VARIABLE}=numpy turns the C kernels off"
    if asked and asked not in available:
        choices = ", ".join([*available, "numpy"])
        raise UsageError(f"{VARIABLE}={asked} names no kernels that can run here; choose from {choices}")
    if not available:
        return (
            "the C kernels are missing; install a C compiler and Python's headers, and then streampack again"
        )
    extension.use(asked or available[0])
    return None


def is_active() -> bool:
    return why_inactive() is None


def takes(*dtypes: str) -> bool:
    """Whether the twins are active, and know these dtypes."""
    return is_active() and all(map(extension.takes, dtypes))
