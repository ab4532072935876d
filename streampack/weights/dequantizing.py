"""Giving block-quantized tensors as floats."""

from collections.abc import Collection
from dataclasses import replace

from streampack.core.errors import ConversionError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import Tensor
from streampack.recipes.block_formats import BLOCK_FORMATS
from streampack.recipes.blocks import Dequantized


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
