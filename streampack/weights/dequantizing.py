"""Giving quantized tensors as floats."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

from streampack.core.dtypes import F32, INT8, UINT8, UINT8_ZERO
from streampack.core.errors import ConversionError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import SCALE_SUFFIX, Tensor
from streampack.recipes.block_formats import BLOCK_FORMATS
from streampack.recipes.blocks import Dequantized
from streampack.recipes.decoding import BlockScaled


def as_floats(name: str, tensor: Tensor) -> Tensor:
    if not tensor.dtype.is_quantized:
        return tensor
    if tensor.dtype.name not in BLOCK_FORMATS:
        raise ConversionError(
            f"tensor {name!r} is {tensor.dtype.name}, which can be copied but not converted; "
            f"streampack decodes {', '.join(BLOCK_FORMATS)}"
        )
    return Dequantized(tensor)


def dequantize(model: Model, options: Options, left_out: Collection[str]) -> Model:
    """For a target that has no block types."""
    floats = {
        name: as_floats(name, tensor)
        for name, tensor in model.tensors.items()
        if tensor.dtype.is_quantized and name not in left_out
    }
    if not floats:
        return model
    advice = "; --dtype f16 halves them" if options.dtype == "keep" else ""
    note = f"{options.target} has no block types, so {len(floats):,} tensors were dequantized{advice}"
    return replace(model, tensors=model.tensors | floats, notes=[*model.notes, note])


def with_scales(codes: Tensor, scales: Tensor, axis: int) -> Tensor:
    """The values of a tensor that a build quantized with a scale for each index of this axis."""
    outer, channels, inner = prod(codes.shape[:axis]), codes.shape[axis], prod(codes.shape[axis + 1 :])
    # Along a later axis, each row of the matrix has all the channels, and the rows share their scales.
    matrix, block = (
        ((channels, inner), (1, inner)) if outer == 1 else ((outer, channels * inner), (outer, inner))
    )
    return BlockScaled(codes, scales, matrix, block, bias=UINT8_ZERO if codes.dtype == UINT8 else 0)


def apply_own_scales(model: Model, options: Options) -> Model:
    """Undo --dtype int8, for a model without a graph. There the scales run along the first axis."""
    if options.dtype == "int8" and not (options.lora or options.average):
        return model
    floats: dict[str, Tensor] = {}
    for name, codes in model.tensors.items():
        if codes.dtype == INT8 and len(codes.shape) > 1 and codes.count:
            scales, height = model.tensors.get(name + SCALE_SUFFIX), codes.shape[0]
            if scales and scales.dtype == F32 and scales.shape == (height,):
                floats[name] = with_scales(codes, scales, 0)
    if not floats:
        return model
    applied = {name + SCALE_SUFFIX for name in floats}
    tensors = {name: tensor for name, tensor in (model.tensors | floats).items() if name not in applied}
    return replace(
        model, tensors=tensors, notes=[*model.notes, f"applied the scales of {len(floats):,} int8 tensors"]
    )
