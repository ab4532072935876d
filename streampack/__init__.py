"""A streaming, incremental converter for very large neural-network models.

The names in `__all__`, and those of `streampack.plugin`, are the public API. Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from streampack.core.errors import (
    ClusterError,
    ConversionError,
    DeltaError,
    FolderBusyError,
    OutputError,
    PackError,
    SourceError,
    StreampackError,
    UsageError,
)
from streampack.core.version import __version__ as __version__

if TYPE_CHECKING:
    from streampack.commands.apply import apply
    from streampack.commands.build import build
    from streampack.commands.compact import compact
    from streampack.commands.delta import delta
    from streampack.commands.diff import diff
    from streampack.commands.inspect import inspect
    from streampack.commands.reports import (
        BuildReport,
        Compaction,
        Delta,
        Difference,
        Inspection,
        Update,
        Verification,
    )
    from streampack.commands.verify import verify
    from streampack.commands.watching.loop import watch
    from streampack.pack.reader import Pack, open

__all__ = [
    "BuildReport",
    "ClusterError",
    "Compaction",
    "ConversionError",
    "Delta",
    "DeltaError",
    "Difference",
    "FolderBusyError",
    "Inspection",
    "OutputError",
    "Pack",
    "PackError",
    "SourceError",
    "StreampackError",
    "Update",
    "UsageError",
    "Verification",
    "apply",
    "build",
    "compact",
    "delta",
    "diff",
    "inspect",
    "open",
    "verify",
    "watch",
]

# Imported on first use: a build with nothing to do must not pay for numpy or protobuf.
_LAZY = {
    "build": "commands.build",
    "watch": "commands.watching.loop",
    "compact": "commands.compact",
    "delta": "commands.delta",
    "apply": "commands.apply",
    "diff": "commands.diff",
    "inspect": "commands.inspect",
    "verify": "commands.verify",
    "BuildReport": "commands.reports",
    "Compaction": "commands.reports",
    "Delta": "commands.reports",
    "Update": "commands.reports",
    "Difference": "commands.reports",
    "Inspection": "commands.reports",
    "Verification": "commands.reports",
    "Pack": "pack.reader",
    "open": "pack.reader",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'streampack' has no attribute {name!r}")
        return getattr(import_module(f"streampack.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
