"""MXFP4, as gpt-oss has it: 4-bit floats in blocks of 32, each with a power of two as its scale."""

from streampack.formats.huggingface.quantized.checkpoint import Checkpoint
from streampack.recipes.decoding import BlockScaled, UnpackedColumns
from streampack.recipes.rearranging import stretch_of
from streampack.recipes.transposing import transposed

BLOCK = 32
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
LEVELS = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))


def decode(checkpoint: Checkpoint) -> None:
    """The blocks are stored as [experts, out, in], and transformers has the floats as [experts, in, out]."""
    for name in checkpoint.stems("_blocks"):
        blocks = checkpoint.take(f"{name}_blocks", ["uint8"], (None, None, None, BLOCK // 2))
        experts, outputs, groups, _ = blocks.shape
        scales = checkpoint.take(f"{name}_scales", ["uint8"], (experts, outputs, groups))
        pairs = transposed(stretch_of(blocks, 0, (experts, outputs, groups * BLOCK // 2)))
        codes, matrix = UnpackedColumns(pairs, 4, (0, 1)), (groups * BLOCK, outputs)
        checkpoint.give(
            f"{name}_blocks", name, BlockScaled(codes, transposed(scales), matrix, (BLOCK, 1), levels=LEVELS)
        )
