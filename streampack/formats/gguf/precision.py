"""--dtype, --rule and --imatrix: the type that each tensor of a GGUF is stored in."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from streampack.core import dtypes
from streampack.core.dtypes import BF16, F16, F32, DType
from streampack.core.errors import UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import Tensor
from streampack.formats.gguf import IMATRIX
from streampack.formats.gguf.codes import FILE_TYPES
from streampack.formats.gguf.imatrix import ImportanceMatrix
from streampack.formats.gguf.metadata import Metadata
from streampack.formats.gguf.mixtures import ALIASES, Mixture, fitting, is_quantizable
from streampack.recipes.blocks import BlockQuantized
from streampack.recipes.cast import Cast
from streampack.weights.dequantizing import as_floats
from streampack.weights.select import glob_suggestion, matching

# For each tensor that was translated, the names of those that it is made from.
Origins = Mapping[str, Sequence[str]]

_PLAIN = {F32: "f32", F16: "f16", BF16: "bf16"}
_QUANTIZATION_VERSION = 2


def choose_types(source: Model, metadata: Metadata, origins: Origins, options: Options) -> Model:
    """It also records the choice in the metadata."""
    model, choice = replace(source, notes=list(source.notes)), ALIASES.get(options.dtype, options.dtype)
    wanted = _wanted(model, metadata, origins, choice, options)
    imatrix = ImportanceMatrix(path) if (path := options[IMATRIX]) else None
    model.tensors = {
        name: _converted(name, tensor, wanted[name], imatrix, options)
        for name, tensor in source.tensors.items()
    }
    quantized = {name: tensor for name, tensor in model.tensors.items() if isinstance(tensor, BlockQuantized)}
    if again := [name for name in quantized if source.tensors[name].dtype.is_quantized]:
        model.notes.append(
            f"warning: {name_some(again)} were quantized already, and lose more by being quantized again; "
            "start from the floats if you have them"
        )
    if imatrix:
        model.notes += _notes_on_importance(imatrix, quantized)
        metadata.set("quantize.imatrix.entries_count", len(imatrix.entries))
    if choice == "keep" and origins:
        sizes = Counter[DType]()
        for tensor in source.tensors.values():
            sizes[_kept(tensor.dtype)] += tensor.count
        choice = _PLAIN[max(sizes, key=sizes.__getitem__)]
    if choice != "keep":
        metadata.set("general.file_type", FILE_TYPES[choice])
    if quantized or origins:
        metadata.set("general.quantization_version", _QUANTIZATION_VERSION)
    return model


def _kept(dtype: DType) -> DType:
    """llama.cpp has no ops for the other floats."""
    return dtype if dtype in _PLAIN else F32 if dtype.bits > 32 else BF16


def _wanted(
    model: Model, metadata: Metadata, origins: Origins, choice: str, options: Options
) -> dict[str, DType]:
    is_mixture = choice != "keep" and choice not in dtypes.BY_OPTION
    mixture = Mixture(choice, metadata, model.tensors, bool(options[IMATRIX])) if is_mixture else None
    ruled, wanted, misfits = _ruled(model, origins, options), {}, list[str]()
    for name, tensor in model.tensors.items():
        asked = ruled.get(name, choice)
        if not (is_quantizable(name, tensor.shape) and (tensor.dtype.is_float or tensor.dtype.is_quantized)):
            wanted[name] = F32 if origins else tensor.dtype
        elif asked == "keep":
            wanted[name] = _kept(tensor.dtype) if origins else tensor.dtype
        else:
            row = tensor.shape[-1]
            dtype = mixture.dtype_of(name, row) if mixture and name not in ruled else _named(asked)
            wanted[name] = fitting(dtype, row)
            misfits += [name] * (wanted[name] != dtype)
    if misfits:
        instead = ", ".join(sorted({wanted[name].name for name in misfits}))
        model.notes.append(
            f"the row length of {name_some(misfits)} is not a multiple of their type's block size; "
            f"as in llama.cpp they get {instead}, which makes the file larger"
        )
    return wanted


def _named(choice: str) -> DType:
    return dtypes.BY_OPTION.get(choice) or dtypes.BY_NAME[choice]


def _ruled(model: Model, origins: Origins, options: Options) -> dict[str, str]:
    by_either = {origin: name for name, names in origins.items() for origin in names}
    by_either |= {name: name for name in model.tensors}
    ruled: dict[str, str] = {}
    for glob, choice in options.rules:
        if not (names := [by_either[found] for found in matching(glob, by_either)]):
            raise UsageError(f"--rule {glob!r} matches no tensor{glob_suggestion(glob, by_either)}")
        if not any(is_quantizable(name, model.tensors[name].shape) for name in names):
            model.notes.append(f"--rule {glob!r} matches only tensors whose type llama.cpp needs as it is")
        ruled |= dict.fromkeys(names, choice)
    return ruled


def _converted(
    name: str, tensor: Tensor, dtype: DType, imatrix: ImportanceMatrix | None, options: Options
) -> Tensor:
    if dtype == tensor.dtype:
        return tensor
    floats = as_floats(name, tensor.source)
    if dtype.is_quantized:
        return BlockQuantized(floats, dtype, *(imatrix.entry(name, tensor.shape) if imatrix else (None, "")))
    return floats if dtype == floats.dtype else Cast(floats, dtype, options.on_overflow)


def _notes_on_importance(imatrix: ImportanceMatrix, quantized: Mapping[str, BlockQuantized]) -> list[str]:
    if not quantized:
        return ["--imatrix changes nothing, since no tensor is quantized"]
    if not any(tensor.importance for tensor in quantized.values()):
        raise UsageError(
            f"{imatrix.path} is for another model: it has an entry for none of the quantized tensors"
        )
    # llama-imatrix leaves out the embedding and, by default, the output.
    lacking = [
        name for name, tensor in quantized.items() if not tensor.importance and name.startswith("blk.")
    ]
    return [f"{imatrix.path} has no entry for {name_some(lacking)}"] if lacking else []
