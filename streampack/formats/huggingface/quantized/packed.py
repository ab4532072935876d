"""GPTQ and AWQ: integers of a few bits in int32 words, stored as [in, out], with zero points."""

from streampack.formats.huggingface.naming import TRANSPOSED_MODELS
from streampack.formats.huggingface.quantized.checkpoint import FLOATS, Checkpoint
from streampack.recipes.decoding import BlockScaled, UnpackedColumns, UnpackedRows
from streampack.recipes.transposing import transposed

_WORDS, _WORD_BITS = ["int32"], 32
# What each format has taken off its zero points.
_GPTQ_BIASES = {"gptq": 1, "gptq_v2": 0}
# Which nibble of a word holds each of eight columns.
_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7


def decode_gptq(checkpoint: Checkpoint) -> None:
    settings = checkpoint.settings
    kind = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if kind not in _GPTQ_BIASES or settings.get("is_marlin_format"):
        raise checkpoint.unsupported(f"gptq in the format {'marlin' if kind in _GPTQ_BIASES else kind}")
    for key in ("rotation", "adapter"):
        if settings.get(key):
            raise checkpoint.unsupported(f"gptq and its option {key}")
    for module in checkpoint.stems(".qweight"):
        scales = checkpoint.take(f"{module}.scales", FLOATS, (None, None))
        groups, outputs = scales.shape
        words = checkpoint.take(f"{module}.qweight", _WORDS, (None, outputs))
        zeros = checkpoint.take(f"{module}.qzeros", _WORDS, (groups, None))
        # Layers can differ in their bits, which the width of the zero points shows.
        bits, rest = divmod(zeros.shape[1] * _WORD_BITS, outputs)
        if rest or bits not in (2, 3, 4, 8) or words.shape[0] * _WORD_BITS % bits:
            raise checkpoint.misfit(f"{module}.qzeros")
        inputs = words.shape[0] * _WORD_BITS // bits
        weight = BlockScaled(
            UnpackedRows(transposed(words), bits, inputs),
            transposed(scales),
            (outputs, inputs),
            (1, _group_size(checkpoint, module, inputs, groups)),
            zero_points=transposed(UnpackedRows(zeros, bits, outputs)),
            bias=_GPTQ_BIASES[kind],
            groups=checkpoint.take_if_present(f"{module}.g_idx", ["int32", "int64"], (inputs,)),
        )
        is_transposed = checkpoint.config.get("model_type") in TRANSPOSED_MODELS and module != "lm_head"
        checkpoint.give(
            f"{module}.qweight", f"{module}.weight", transposed(weight) if is_transposed else weight
        )


def decode_awq(checkpoint: Checkpoint) -> None:
    settings = checkpoint.settings
    kind = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if kind != "gemm" or (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise checkpoint.unsupported(f"awq in the layout {kind}" if kind != "gemm" else f"awq of {bits} bits")
    if (backend := str(settings.get("backend")).lower()) == "llm-awq":
        raise checkpoint.unsupported(f"awq in the layout of {backend}")
    for module in checkpoint.stems(".qweight"):
        words = checkpoint.take(f"{module}.qweight", _WORDS, (None, None))
        inputs, outputs = words.shape[0], words.shape[1] * len(_AWQ_PLACES)
        scales = checkpoint.take(f"{module}.scales", FLOATS, (None, outputs))
        zeros = checkpoint.take(f"{module}.qzeros", _WORDS, (scales.shape[0], words.shape[1]))
        weight = BlockScaled(
            UnpackedColumns(transposed(words), 4, _AWQ_PLACES),
            transposed(scales),
            (outputs, inputs),
            (1, _group_size(checkpoint, module, inputs, scales.shape[0])),
            zero_points=UnpackedColumns(transposed(zeros), 4, _AWQ_PLACES),
        )
        checkpoint.give(f"{module}.qweight", f"{module}.weight", weight)


def _group_size(checkpoint: Checkpoint, module: str, inputs: int, groups: int) -> int:
    declared = checkpoint.settings.get("group_size", checkpoint.settings.get("q_group_size"))
    if isinstance(declared, int) and declared > 0 and -(-inputs // declared) == groups:
        return declared
    # Only with an index of the groups, or with a single one, is the size certain without the config.
    if inputs % groups or not (groups == 1 or f"{module}.g_idx" in checkpoint.tensors):
        raise checkpoint.misfit(f"{module}.scales")
    return inputs // groups
