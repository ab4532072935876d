"""--dtype and --rule: which tensors are stored in which dtype."""

from dataclasses import replace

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
        names = [name for name in require_match("--rule", glob, model) if name in model.tensors]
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

    if model.graph and wanted:
        from streampack.passes.pinning import pinned

        for name in pinned(model.graph, {name: model.tensors[name] for name in wanted}, ruled, notes):
            del wanted[name]
    casts = {
        name: Cast(model.tensors[name].source, dtype, options.on_overflow) for name, dtype in wanted.items()
    }
    return replace(model, tensors={**model.tensors, **casts}, notes=notes)
