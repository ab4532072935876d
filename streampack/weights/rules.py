"""Which tensors a --rule means: those of that name, or else the weights of the nodes of that name."""

from dataclasses import replace

from streampack.core.errors import UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import Tensor
from streampack.weights.select import glob_suggestion, matching, require_match

NODE_PREFIX = "node:"
# In a graph, and for --dtype int8, smaller tensors keep their dtype. They are biases, masks and epsilons,
# which save nothing and break easily.
MIN_RANK = 2
_MIN_ELEMENTS = 1024


def is_large(tensor: Tensor) -> bool:
    return len(tensor.shape) >= MIN_RANK and tensor.count >= _MIN_ELEMENTS


def with_users(model: Model, options: Options) -> Model:
    """With the nodes that use each tensor, if an option needs them. They outlast a graph that is dropped."""
    if not (model.graph and (options.rule or options.report)):
        return model
    return replace(model, users=model.graph.users(list(model.tensors)))


def apply_rules(model: Model, options: Options) -> dict[str, str]:
    """The choice for each tensor that a rule reaches."""
    weights_of: dict[str, list[str]] = {}
    for name in model.tensors if options.rule and model.users else ():
        for node in model.users.get(name, ()):
            weights_of.setdefault(node, []).append(name)
    ruled: dict[str, str] = {}
    passed_over: dict[str, list[str]] = {}
    for glob, choice in options.rules:
        nodes = matching(glob.removeprefix(NODE_PREFIX), weights_of)
        # Tensors come first, so that a rule from an earlier release means what it did.
        if not weights_of or matching(glob, model.tensors) or matching(glob, model.refused):
            names = [name for name in require_match("--rule", glob, model) if name in model.tensors]
            passed_over[glob] = nodes
        elif nodes:
            names = [name for node in nodes for name in weights_of[node]]
            names = [name for name in names if _is_large_float(model.tensors[name])] or names
        else:
            raise _no_match(glob, model, weights_of)
        ruled.update(dict.fromkeys(names, choice))
        if choice != "keep" and not any(model.tensors[name].dtype.is_castable for name in names):
            model.notes.append(f"--rule {glob!r} matches only tensors whose dtype never changes")
    unruled = {name for name in model.users if name not in ruled and name in model.tensors}
    for glob, nodes in passed_over.items():
        if missed := [
            node
            for node in nodes
            if any(name in unruled and _is_large_float(model.tensors[name]) for name in weights_of[node])
        ]:
            model.notes.append(
                f"--rule {glob!r} matches names of tensors, and so does not reach the weights of the nodes "
                f"{name_some(missed)}; {NODE_PREFIX + glob!r} does"
            )
    return ruled


def _is_large_float(tensor: Tensor) -> bool:
    return is_large(tensor) and tensor.dtype.is_castable


def _no_match(glob: str, model: Model, weights_of: dict[str, list[str]]) -> UsageError:
    if glob.startswith(NODE_PREFIX):
        hint = glob_suggestion(glob, [NODE_PREFIX + node for node in weights_of])
    else:
        hint = glob_suggestion(glob, [*model.tensors, *weights_of])
    hint = hint or "; 'streampack inspect' lists the tensors, and --report their nodes"
    return UsageError(f"--rule {glob!r} matches no tensor, and no node that has one{hint}")
