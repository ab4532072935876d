"""float8 weights with a scale for the tensor, for each channel, or for each block."""

from collections.abc import Sequence

from streampack.formats.huggingface.quantized.checkpoint import (
    FLOAT8,
    FLOATS,
    Checkpoint,
    Pair,
    as_block,
    blocks_of,
)
from streampack.recipes.decoding import BlockScaled

_SCALES = (*FLOATS, "float8_e8m0fnu", "uint8")
_USUAL_BLOCK = 128, 128
# ComfyUI marks a scaled checkpoint, or each of its layers, with such a tensor.
_MARKERS = "scaled_fp8", "comfy_quant"


def decode(checkpoint: Checkpoint) -> None:
    blocks = as_block(checkpoint.settings.get("weight_block_size"))
    for name, scales in _pairs(checkpoint):
        if checkpoint.tensors[name].dtype.name == "int8":
            raise checkpoint.unsupported("fp4 packed into an fp8 checkpoint")
        _decode(checkpoint, name, scales, blocks)


def decode_undeclared(checkpoint: Checkpoint) -> None:
    """Without a config, only what is plain from the tensors is decoded."""
    tensors = checkpoint.tensors
    for name, scales in _pairs(checkpoint):
        has_dtypes = tensors[name].dtype.name in FLOAT8 and tensors[scales].dtype.name in FLOATS
        if (
            has_dtypes
            and tensors[name].count
            and blocks_of(tensors[name].shape, tensors[scales].shape, [_USUAL_BLOCK])
        ):
            _decode(checkpoint, name, scales, [_USUAL_BLOCK])
    for name in tensors if checkpoint.decoded else ():
        if name.rpartition(".")[2] in _MARKERS:
            checkpoint.drop(name)


def _pairs(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The names of codes and of their scales. A scale is multiplied, even if its name ends in "inv"."""
    found = []
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype.bits == 8:
            module, dot, last = name.rpartition(".")
            names = f"{name}_scale_inv", f"{name}_scale", f"{module}{dot}scale_{last}"
            found += [(name, scales) for scales in names if scales in checkpoint.tensors][:1]
    return found


def _decode(checkpoint: Checkpoint, name: str, name_of_scales: str, blocks: Sequence[Pair]) -> None:
    codes, scales = checkpoint.take(name, FLOAT8), checkpoint.take(name_of_scales, _SCALES)
    if not (layout := blocks_of(codes.shape, scales.shape, blocks)):
        raise checkpoint.misfit(name_of_scales)
    checkpoint.give(name, name, BlockScaled(codes, scales, *layout))
