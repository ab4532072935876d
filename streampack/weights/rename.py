"""--rename."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from streampack.core.errors import UsageError
from streampack.core.limits import MAX_NAME
from streampack.core.model import Model

T = TypeVar("T")


def rename(model: Model, renames: Sequence[str]) -> Model:
    """Only the final names have to differ, so several renames can swap two."""
    names = {name: name for name in (*model.tensors, *model.refused)}
    for text in renames:
        pattern, _, replacement = text.rpartition("=")
        compiled = re.compile(pattern)
        if not any(map(compiled.search, names.values())):
            raise UsageError(
                f"--rename {pattern!r} matches no tensor; 'streampack inspect' lists their names"
            )
        names = {old: compiled.sub(replacement, new) for old, new in names.items()}
    holders: dict[str, str] = {}
    for old, new in names.items():
        if not new or len(new) > max(MAX_NAME, len(old)) or new.encode(errors="replace").decode() != new:
            raise UsageError(f"--rename gives {old!r} the name {new!r}, which is empty, too long or not text")
        if (other := holders.setdefault(new, old)) != old:
            raise UsageError(f"--rename gives both {other!r} and {old!r} the name {new!r}")

    def renamed(things: dict[str, T]) -> dict[str, T]:
        return {names.get(name, name): thing for name, thing in things.items()}

    has_effect = any(old != new for old, new in names.items())
    return replace(
        model,
        tensors=renamed(model.tensors),
        refused=renamed(model.refused),
        missing_chunks=renamed(model.missing_chunks),
        misfit=model.misfit or ("--rename changes the names of its tensors" if has_effect else ""),
    )


def new_name(name: str, renames: Sequence[str]) -> str:
    """What a tensor of this name will be called."""
    for pattern, _, replacement in (text.rpartition("=") for text in renames):
        name = re.sub(pattern, replacement, name)
    return name
