"""--include, --exclude and --weights-only."""

import re
from collections.abc import Iterable
from fnmatch import translate

from streampack.errors import UsageError, name_some
from streampack.model.model import Model
from streampack.options import Options


def matching(glob: str, names: Iterable[str]) -> list[str]:
    """A name always matches itself, even if it holds brackets."""
    pattern = re.compile(translate(glob))
    return [name for name in names if name == glob or pattern.match(name)]


def require_match(option: str, glob: str, model: Model) -> list[str]:
    names = matching(glob, model.tensors)
    if not names:
        raise UsageError(f"{option} {glob!r} matches no tensor; 'streampack inspect' lists their names")
    return names


def drop_graph(model: Model) -> Model:
    if model.graph is None:
        return model
    from streampack.model.graph import slots

    strings = [slot.name for slot in slots(model.graph) if slot.tensor.string_data]
    notes = [f"string tensors are part of the graph, and were dropped with it: {name_some(strings)}"]
    return Model(model.tensors, None, model.notes + (notes if strings else []))


def select(model: Model, options: Options, *, needs_graph: bool) -> Model:
    chosen = set() if options.include else set(model.tensors)
    notes = list(model.notes)
    for glob in options.include:
        chosen.update(require_match("--include", glob, model))
    for glob in options.exclude:
        excluded = matching(glob, model.tensors)
        chosen.difference_update(excluded)
        if not excluded:
            notes.append(f"--exclude {glob!r} matches no tensor")
    left_out = [name for name in model.tensors if name not in chosen]
    if left_out and not chosen:
        raise UsageError("--include and --exclude leave no tensor")
    if left_out and model.graph and needs_graph:
        raise UsageError(
            f"the graph needs {name_some(left_out)}, which --include or --exclude leaves out; "
            "add --weights-only to drop the graph"
        )
    tensors = {name: tensor for name, tensor in model.tensors.items() if name in chosen}
    return Model(tensors, None if left_out else model.graph, notes)
