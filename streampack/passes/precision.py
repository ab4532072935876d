"""--dtype and --rule: which tensors are stored in which dtype."""

from streampack.errors import name_some
from streampack.model import dtypes
from streampack.model.model import Model
from streampack.model.tensors import Cast
from streampack.options import Options
from streampack.passes.select import require_match

# In a graph, smaller tensors are biases, masks and epsilons: they save nothing and break easily.
_MIN_RANK = 2
_MIN_ELEMENTS = 1024


def choose_dtypes(model: Model, options: Options) -> Model:
    ruled: dict[str, str] = {}
    notes = list(model.notes)
    for glob, choice in options.rules:
        names = require_match("--rule", glob, model)
        ruled.update(dict.fromkeys(names, choice))
        if choice != "keep" and not any(model.tensors[name].dtype.is_castable for name in names):
            notes.append(f"--rule {glob!r} matches only tensors whose dtype never changes")

    wanted = {}
    for name, tensor in model.tensors.items():
        is_large = len(tensor.shape) >= _MIN_RANK and tensor.count >= _MIN_ELEMENTS
        dtype = dtypes.BY_OPTION.get(
            ruled.get(name, options.dtype if is_large or not model.graph else "keep")
        )
        if dtype and dtype != tensor.dtype and tensor.dtype.is_castable:
            wanted[name] = dtype

    for reason, names in _pinned(model, set(wanted), set(ruled)).items():
        notes.append(f"the dtype of {name_some(names)} is kept: {reason}")
        for name in names:
            del wanted[name]
    casts = {
        name: Cast(model.tensors[name].source, dtype, options.on_overflow) for name, dtype in wanted.items()
    }
    return Model({**model.tensors, **casts}, model.graph, notes)


def _pinned(model: Model, wanted: set[str], ruled: set[str]) -> dict[str, list[str]]:
    """The wanted tensors that the graph does not let us convert, by reason."""
    if model.graph is None or not wanted:
        return {}
    from streampack.model import graph

    shapes = graph.shape_operands(model.graph)
    main = model.graph.graph
    # Before IR 4 every initializer is listed as an input, and none is a real one.
    inputs = {value.name for value in main.input} if model.graph.ir_version >= 4 else set()
    pinned: dict[str, list[str]] = {}
    for name, slot in graph.placeholders(model.graph):
        if name not in wanted:
            continue
        if slot.role == "attribute":
            reason = "no Cast can restore an attribute or a sparse tensor"
        elif model.graph.training_info:
            reason = "the model's training graph updates its weights in place"
        elif slot.name in shapes:
            reason = "rounding would change a shape"
        elif name in inputs and name not in ruled:
            reason = "callers can override it as an input (a --rule converts it and removes that input)"
        else:
            continue
        pinned.setdefault(reason, []).append(name)
    return pinned
