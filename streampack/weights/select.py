"""--include, --exclude and --weights-only."""

import re
from collections.abc import Collection
from dataclasses import replace
from fnmatch import translate

from streampack.core.errors import SourceError, UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.spelling import suggestion


def matching(glob: str, names: Collection[str]) -> list[str]:
    """A tensor's exact name means that tensor alone, even if it holds brackets."""
    return [glob] if glob in names else list(filter(re.compile(translate(glob)).match, names))


def glob_suggestion(glob: str, names: Collection[str]) -> str:
    """For a glob that matches nothing. One that ends in a star is compared with the names' first parts."""
    stem = glob.removesuffix("*")
    if stem != glob and (depth := len(re.findall(r"[./]", stem))) and stem[-1] in "./":
        starts = (re.match(rf"([^./]*[./]){{{depth}}}", name) for name in names)
        names = dict.fromkeys(f"{start[0]}*" for start in starts if start)
    return suggestion(glob, names)


def require_match(option: str, glob: str, model: Model) -> list[str]:
    names = matching(glob, model.tensors.keys() | model.refused.keys() if model.refused else model.tensors)
    if not names:
        hint = glob_suggestion(glob, model.tensors) or "; 'streampack inspect' lists their names"
        raise UsageError(f"{option} {glob!r} matches no tensor{hint}")
    return names


def drop_graph(model: Model) -> Model:
    return (
        replace(model, graph=None, notes=model.notes + model.graph.notes_on_dropping())
        if model.graph
        else model
    )


def select(model: Model, options: Options) -> tuple[list[str], list[str]]:
    """The names that --include and --exclude leave out, and notes for the user."""
    chosen = set() if options.include else {*model.tensors, *model.refused}
    notes = []
    for glob in options.include:
        chosen.update(require_match("--include", glob, model))
    for glob in options.exclude:
        excluded = [*matching(glob, model.tensors), *matching(glob, model.refused)]
        chosen.difference_update(excluded)
        if not excluded:
            notes.append(f"--exclude {glob!r} matches no tensor")
    if refused := [name for name in model.refused if name in chosen]:
        others = f" (also unreadable: {name_some(refused[1:])})" if refused[1:] else ""
        raise SourceError(f"{model.refused[refused[0]]}. --exclude leaves it out{others}")
    if model.tensors and not chosen:
        raise UsageError("--include and --exclude leave no tensor")
    return [name for name in model.tensors if name not in chosen], notes


def is_selected(name: str, options: Options) -> bool:
    """For a pass that comes before `select`, and has to know whether a tensor will count."""
    is_included = not options.include or any(matching(glob, [name]) for glob in options.include)
    return is_included and not any(matching(glob, [name]) for glob in options.exclude)
