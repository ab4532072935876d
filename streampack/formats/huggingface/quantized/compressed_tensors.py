"""The formats of the library compressed-tensors, which llm-compressor writes."""

import struct
from typing import Any

from streampack.core.dtypes import UINT8_ZERO
from streampack.core.tensors import Tensor
from streampack.engine.evaluation import read_whole
from streampack.formats.huggingface.quantized import mxfp4
from streampack.formats.huggingface.quantized.checkpoint import (
    FLOAT8,
    FLOATS,
    Checkpoint,
    Pair,
    as_block,
    blocks_of,
)
from streampack.recipes.decoding import BlockScaled, UnpackedRows
from streampack.recipes.transposing import transposed

_MXFP4 = "mxfp4-pack-quantized"
_FORMATS = "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", _MXFP4, "mixed-precision"
_WORD_BITS = 32


def decode(checkpoint: Checkpoint) -> None:
    schemes = _schemes(checkpoint)
    blocks = [
        block
        for scheme in schemes
        for block in (*as_block([1, scheme.get("group_size")]), *as_block(scheme.get("block_structure")))
    ]
    for module in checkpoint.stems(".weight_scale"):
        if f"{module}.weight_packed" not in checkpoint.tensors:
            _decode_plain(checkpoint, module, blocks)
        elif checkpoint.tensors[f"{module}.weight_packed"].dtype.name == "int32":
            _decode_packed(checkpoint, module, blocks, {scheme.get("num_bits") for scheme in schemes})
        elif checkpoint.tensors[f"{module}.weight_scale"].dtype.name == "uint8":
            _decode_mxfp4(checkpoint, module)
        else:
            _decode_own_bytes(checkpoint, module)


def _schemes(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Those of the weights. Which one a layer has is plain from its tensors."""
    settings = checkpoint.settings
    try:
        groups = list(settings.get("config_groups", {}).values())
        formats = {part.get("format") for part in (settings, *groups)} - {None}
        schemes = [dict(group["weights"]) for group in groups if group.get("weights")]
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        if not all(isinstance(scheme.get("num_bits", 8), int) for scheme in schemes):
            raise TypeError
    except (AttributeError, TypeError, ValueError):
        raise checkpoint.unsupported(
            "compressed-tensors, but with config_groups of an unknown form"
        ) from None
    if unknown := [*(formats - set(_FORMATS)), *({sparsity} - {"dense"})]:
        raise checkpoint.unsupported(f"compressed-tensors in the format {unknown[0]}")
    if settings.get("transform_config"):
        raise checkpoint.unsupported("compressed-tensors and a transform_config")
    return schemes


def _decode_plain(checkpoint: Checkpoint, module: str, blocks: list[Pair]) -> None:
    codes = checkpoint.take(f"{module}.weight", ["int8", *FLOAT8])
    scales = checkpoint.take(f"{module}.weight_scale", FLOATS)
    zeros = checkpoint.take_if_present(f"{module}.weight_zero_point", ["int8", *FLOAT8], scales.shape)
    weight = _scaled(checkpoint, module, codes, scales, blocks, zeros, 0)
    checkpoint.give(f"{module}.weight", f"{module}.weight", weight)


def _decode_packed(checkpoint: Checkpoint, module: str, blocks: list[Pair], declared_bits: set[Any]) -> None:
    """A field is its code plus half the range, and so is that of a packed zero point."""
    words = checkpoint.take(f"{module}.weight_packed", ["int32"], (None, None))
    shape = checkpoint.take(f"{module}.weight_shape", ["int64", "int32"], (2,))
    height, width = struct.unpack("<2q" if shape.dtype.bits == 64 else "<2i", read_whole(module, shape))
    fitting = [
        bits for bits in range(1, 9) if bits in declared_bits and words.shape == (height, _words(width, bits))
    ]
    if len(fitting) != 1:
        raise checkpoint.misfit(f"{module}.weight_packed")
    (bits,), scales = fitting, checkpoint.take(f"{module}.weight_scale", FLOATS)
    bias, zeros, name = 1 << bits - 1, None, f"{module}.weight_zero_point"
    if name in checkpoint.tensors and checkpoint.tensors[name].dtype.name == "int32":
        packed = checkpoint.take(name, ["int32"], (_words(height, bits), scales.count // height))
        bias, zeros = 0, transposed(UnpackedRows(transposed(packed), bits, height))
    else:
        zeros = checkpoint.take_if_present(name, ["int8"], scales.shape)
    weight = _scaled(checkpoint, module, UnpackedRows(words, bits, width), scales, blocks, zeros, bias)
    checkpoint.give(f"{module}.weight_packed", f"{module}.weight", weight)


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // _WORD_BITS)


def _decode_own_bytes(checkpoint: Checkpoint, module: str) -> None:
    """A manifest lists the codes of w8a16 one by one, although its file has them as words."""
    codes = checkpoint.take(f"{module}.weight_packed", ["uint8"], (None, None))
    scales = checkpoint.take(f"{module}.weight_scale", FLOATS, (codes.shape[0], 1))
    checkpoint.take(f"{module}.weight_shape", ["int64"], (2,))
    weight = _scaled(checkpoint, module, codes, scales, [], None, UINT8_ZERO)
    checkpoint.give(f"{module}.weight_packed", f"{module}.weight", weight)


def _decode_mxfp4(checkpoint: Checkpoint, module: str) -> None:
    pairs = checkpoint.take(f"{module}.weight_packed", ["uint8"], (None, None))
    height, width = pairs.shape[0], 2 * pairs.shape[1]
    scales = checkpoint.take(f"{module}.weight_scale", ["uint8"], (height, -(-width // mxfp4.BLOCK)))
    weight = BlockScaled(
        UnpackedRows(pairs, 4, width), scales, (height, width), (1, mxfp4.BLOCK), levels=mxfp4.LEVELS
    )
    checkpoint.give(f"{module}.weight_packed", f"{module}.weight", weight)


def _scaled(
    checkpoint: Checkpoint,
    module: str,
    codes: Tensor,
    scales: Tensor,
    blocks: list[Pair],
    zeros: Tensor | None,
    bias: int,
) -> Tensor:
    if not (layout := blocks_of(codes.shape, scales.shape, blocks)):
        raise checkpoint.misfit(f"{module}.weight_scale")
    groups = checkpoint.take_if_present(f"{module}.weight_g_idx", ["int32", "int64"], (layout[0][1],))
    return BlockScaled(codes, scales, *layout, zeros, bias, groups)
