"""Recognising the codes and scales of a checkpoint that is quantized already, by their names.

A code is a stored quantized value, which is only a weight once it is multiplied by its scale. Casting
codes to bf16 would give a model that loads and is wrong, and narrowing a scale would shift every weight
that it belongs to.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from streampack.core.tensors import Tensor

# In the last part of a name: weight_scale_inv, scale_weight, scales, qscale_act, absmax, SCB, ...
_SCALE = re.compile(r"scal(?:e|ing)|(?:^|_)a(?:bs)?_?max|^(?:scb|s[uv]h)$|(?<=weight)_s$|quant_?map|codebook")
# Further up in a name, as in scales.layer.weight or layer.weight_scale.0.
_SCALES_ABOVE = re.compile(r"(\w+_)?scales?(_inv|_dict)?")
# A module that only wraps its parent's codes or scales.
_WRAPPER = re.compile(r"\w*(quantizer|observer|fp8_meta|quant_state)|_data")
# What else the quantizing libraries store beside the scales.
_COMPANION = re.compile(r"zero|(^|_)(zp|shift)$|offset|^biases$")
# The scales of activations and of the attention cache, which can be in a module that has no codes.
_ACTIVATION_SCALE = re.compile(r"(k|v|kv|q|prob|input|output|act|activation|kv_cache)_scal(e|ing).*")
# The integer buffers and the learned factors of ordinary models.
_BUFFER = re.compile(r"(bias|mask|_ids|index)$")
_LEARNED = re.compile(
    r"(logit|layer|gamma|skip|res|residual|norm|up|down|re|time)_?scale(_?\d)?|scale_shift.*"
)

Parts = tuple[str, ...]


def codes_and_scales(tensors: Mapping[str, Tensor], skipped: Collection[str]) -> list[str]:
    """The names of the float codes and scales.

    Integers are left out, since they are never cast. `skipped` has the names of the source's other entries.
    """
    codes = [name for name, tensor in tensors.items() if may_be_codes(tensor) and not _BUFFER.search(name)]
    if not codes:
        return []
    owners: dict[Parts, set[str]] = {}
    for name in codes:
        for place in _places_of_codes(_parts(name), len(tensors[name].shape)):
            owners.setdefault(place, set()).add(name)
    scales = {
        name
        for name in (*tensors, *skipped)
        if any(
            len(found := owners.get(place, ())) > (name in found) for place in _places_of_scales(_parts(name))
        )
    }
    # Of a tree of scales outside --subtree, only the root is known.
    if not scales and not any(name.lower().endswith("scales") for name in skipped):
        return []
    modules = {_parts(name)[:-1] for name in scales}
    return [
        name
        for name, tensor in tensors.items()
        if tensor.dtype.is_castable
        and (
            name in scales
            # A float8 tensor without scales may have them in another shard, or be a marker.
            or tensor.dtype.bits == 8
            or _ACTIVATION_SCALE.fullmatch((parts := _parts(name))[-1])
            or (parts[:-1] in modules and _COMPANION.search(parts[-1]))
        )
    ]


def may_be_codes(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    is_packed = "int" in dtype.name and dtype.bits <= 32
    return bool(tensor.shape) and (is_packed or (dtype.is_float and dtype.bits <= 8))


def _parts(name: str) -> Parts:
    parts = re.split(r"[./]", name.lower().removesuffix(":0"))
    return tuple(part for part in parts if not _WRAPPER.fullmatch(part)) or ("",)


def _places_of_codes(parts: Parts, rank: int) -> Iterator[Parts]:
    yield parts
    if len(parts) > 1:
        yield "*", *parts[1:]  # for a tree of scales beside the tree of weights
    if rank > 1:  # a vector beside a scale is more likely the bias of a normalization
        yield parts[:-1]


def _places_of_scales(parts: Parts) -> Iterator[Parts]:
    """Where the codes would be, if this name is that of scales."""
    *module, leaf = parts
    if _SCALE.search(leaf):
        yield *module, _SCALE.split(leaf)[0].rstrip("_")
        if not _LEARNED.fullmatch(leaf):
            yield tuple(module)
    for index, part in enumerate(module):
        if _SCALES_ABOVE.fullmatch(part) and not _LEARNED.fullmatch(part):
            yield parts[:index] + parts[index + 1 :]
            yield parts[:index] if index and leaf.isdigit() else ("*", *parts[index + 1 :])
