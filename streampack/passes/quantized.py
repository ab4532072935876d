"""Recognising the codes and scales of a checkpoint that is quantized already, by their names.

A code is only a weight once it is multiplied by its scale. Casting codes to bf16 would give a model that
loads and is wrong, and narrowing a scale would shift every weight that it belongs to.
"""

import re
from collections.abc import Mapping

from streampack.model.tensors import Tensor

# In the last part of a name: weight_scale_inv, scale_weight, scales, qscale_act, absmax, SCB, ...
_SCALE = re.compile(r"scal(e|ing)|(^|_)a(bs)?_?max|^scb$|quant_?(map|state)|codebook|step_?size")
# What else the quantizing libraries store beside the scales.
_COMPANION = re.compile(r"zero|(^|_)zp$|offset|^biases$")
# Those of activations and of the attention cache, which can stand in a module that has no codes.
_ACTIVATION_SCALE = re.compile(r"(k|v|kv|q|prob|input|output|act|activation|kv_cache)_scal(e|ing).*")
# Integer buffers of ordinary models.
_BUFFER = re.compile(r"(bias|mask|_ids|index)$")
# Learned factors of ordinary models.
_LEARNED = re.compile(
    r"(logit|layer|gamma|skip|res|residual|norm)_?scale|scale_shift|(up|down|re|time|gray)scal"
)


def codes_and_scales(tensors: Mapping[str, Tensor]) -> list[str]:
    """All the floats among them: integers are never cast anyway."""
    codes = [name for name, tensor in tensors.items() if _may_be_codes(tensor) and not _BUFFER.search(name)]
    if not codes:
        return []
    parts = {name: _split(name) for name in tensors}
    owners: dict[str, set[str]] = {}
    for name in codes:
        # Scales stand beside their codes, or below them as in weight.absmax. Only the latter fit a vector.
        module, leaf = parts[name]
        for place in (f"{module}.{leaf}", *([module] if len(tensors[name].shape) > 1 else [])):
            owners.setdefault(place.lstrip("."), set()).add(name)
    paired = {name: owner for name in tensors if (owner := _owner(name, parts[name], owners)) is not None}
    if not paired:
        return []
    modules = {parts[name][0] for name in paired}
    return [
        name
        for name, tensor in tensors.items()
        if tensor.dtype.is_castable
        and (
            name in paired
            # A float8 tensor without scales may have them in another shard, or be a marker.
            or tensor.dtype.bits == 8
            or _ACTIVATION_SCALE.fullmatch(parts[name][1])
            or (parts[name][0] in modules and _COMPANION.search(parts[name][1]))
        )
    ]


def _may_be_codes(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    is_packed = "int" in dtype.name and dtype.bits <= 32
    return bool(tensor.shape) and (is_packed or (dtype.is_float and dtype.bits <= 8))


def _split(name: str) -> tuple[str, str]:
    module, _, leaf = name.lower().replace("/", ".").removesuffix(":0").rpartition(".")
    return module, leaf


def _owner(name: str, parts: tuple[str, str], owners: Mapping[str, set[str]]) -> str | None:
    """The place of the codes, if this tensor holds scales."""
    module, leaf = parts
    steps = [*module.split("."), leaf] if module else [leaf]
    for index, step in enumerate(steps):
        if _SCALE.search(step) and not _LEARNED.search(step):
            # The word can also stand further up, as in scales.layer.weight or layer.weight_scale.0.
            others = ".".join(steps[:index] + steps[index + 1 :])
            stem = ".".join([*steps[:index], _SCALE.split(step)[0].rstrip("_")])
            for place in (others, stem.strip("."), *([".".join(steps[:index])] if index else [])):
                if owners.get(place, set()) - {name}:
                    return place
    return None
