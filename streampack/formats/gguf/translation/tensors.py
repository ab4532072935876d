"""Finding each tensor that a plan asks for in a checkpoint, which must hold no others."""

import re
from collections.abc import Mapping
from dataclasses import replace

from streampack.core.dtypes import F32
from streampack.core.errors import ConversionError, name_some
from streampack.core.tensors import Tensor
from streampack.formats.gguf.translation.plans import Architecture, Origin, Weight
from streampack.recipes.cast import Cast, in_dtype

# A model's class puts these before the names of its parts, and a base model has none.
_PREFIX = re.compile(r"((language_model|model|transformer|bert)\.)*")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def gather(
    source: Mapping[str, Tensor], weights: Mapping[str, Weight], architecture: Architecture, notes: list[str]
) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """Also gives, for each tensor, the checkpoint's names of those that it is made from."""
    full_names: dict[str, str] = {}
    for name in source:
        if (other := full_names.setdefault(_short(name), name)) != name:
            raise ConversionError(
                f"the tensors {other!r} and {name!r} stand for the same weight; --exclude one"
            )
    tensors, origins, missing = {}, {}, []
    for name, weight in weights.items():
        if origin := next(
            (origin for origin in weight.origins if all(n in full_names for n in origin.names)), None
        ):
            origins[name] = [full_names[short] for short in origin.names]
            tensors[name] = _transformed(origin, _checked(origins[name], source, origin))
        elif not weight.is_optional:
            missing += [short for short in weight.origins[0].names if short not in full_names]
    if missing:
        raise ConversionError(f"the checkpoint lacks {name_some(missing)}, which its config.json calls for")

    used = {name for names in origins.values() for name in names}
    rest = {short: name for short, name in full_names.items() if name not in used}
    unused = [name for short, name in rest.items() if re.fullmatch(architecture.unused, short)]
    known = f"{architecture.buffers}|{architecture.unused}"
    if unknown := [name for short, name in rest.items() if not re.fullmatch(known, short)]:
        raise ConversionError(
            f"llama.cpp's {architecture.name}, as config.json describes it, has no place for "
            f"{name_some(unknown)}; if the model does without, leave that out with --exclude"
        )
    if unused:
        notes.append(f"left out {name_some(unused)}, which llama.cpp has no use for")
    return tensors, origins


def _short(name: str) -> str:
    module, dot, last = _PREFIX.sub("", name, count=1).rpartition(".")
    return module + dot + _OLD_NAMES.get(last, last)


def _transformed(origin: Origin, tensors: list[Tensor]) -> Tensor:
    """A merged or decoded tensor ends in a cast. That stays at the end, where another type can replace it."""
    if not (casts := [tensor for tensor in tensors if isinstance(tensor, Cast)]):
        return origin.transform(tensors)
    dtype = tensors[0].source.dtype if len(tensors) == 1 else F32
    return replace(casts[0], source=origin.transform([in_dtype(tensor, dtype) for tensor in tensors]))


def _checked(names: list[str], source: Mapping[str, Tensor], origin: Origin) -> list[Tensor]:
    tensors = [source[name] for name in names]
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.shape != origin.shape:
            raise ConversionError(
                f"tensor {name!r} has the shape {list(tensor.shape)}, "
                f"and config.json calls for {list(origin.shape)}"
            )
        if not tensor.dtype.is_castable or tensor.dtype != tensors[0].dtype:
            expected = tensors[0].dtype.name if tensors[0].dtype.is_castable else "a float"
            raise ConversionError(f"tensor {name!r} is {tensor.dtype.name}, and should be {expected}")
    return tensors
