"""--subtree: one part of a checkpoint, under the names that it would have alone."""

from dataclasses import replace
from typing import TypeVar

from streampack.core.errors import UsageError, name_some
from streampack.core.model import Model
from streampack.core.spelling import suggestion

T = TypeVar("T")


def choose_subtree(model: Model, subtree: str) -> Model:
    if model.graph:
        raise UsageError("--subtree renames tensors, which a graph forbids; use --include")
    names = [*model.tensors, *model.refused]
    # A group of a store is typed with slashes, and the members of an archive can have them.
    stem = subtree.strip("./")
    prefixes = f"{stem}.", f"{stem}/", f"{stem.replace('/', '.')}."
    prefix = next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)), None)
    if prefix is None:
        tops = list(dict.fromkeys(name.partition(".")[0] for name in names if "." in name))
        there = f"there are some under {name_some(tops)}" if tops else "no name here is nested"
        raise UsageError(f"--subtree {subtree!r} holds no tensor; {there}{suggestion(stem, tops)}")

    def inside(things: dict[str, T]) -> dict[str, T]:
        return {name.removeprefix(prefix): thing for name, thing in things.items() if name.startswith(prefix)}

    outside = {
        _branch(name, prefix): "outside --subtree"
        for name in (*names, *model.skipped)
        if not name.startswith(prefix)
    }
    skipped = {name: what for name, what in model.skipped.items() if name.startswith(prefix)}
    return replace(
        model,
        tensors=inside(model.tensors),
        refused=inside(model.refused),
        missing_chunks=inside(model.missing_chunks),
        skipped=outside | skipped,
        misfit=model.misfit or "--subtree changes the names of its tensors",
    )


def _branch(name: str, prefix: str) -> str:
    """The name's first parts, up to and including the first one that differs from the prefix."""
    parts, way = name.split("."), prefix.split(".")
    shared = next(
        (index for index, pair in enumerate(zip(parts, way, strict=False)) if pair[0] != pair[1]), len(parts)
    )
    return ".".join(parts[: shared + 1])
