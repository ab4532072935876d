"""--dtype fp8 and w8a16: linear layers in the layout of compressed-tensors, with a scale for each row."""

import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

from streampack.core.dtypes import BY_NAME, UINT8, DType
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.layouts import Literal
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import Tensor, View
from streampack.formats.huggingface.config import QUANTIZATION, Config, dtype_in
from streampack.recipes.rowwise import RowQuantized
from streampack.weights.select import matching


class _Scheme(NamedTuple):
    format: str
    type: str
    dtype: DType
    part: str  # of the name, in place of "weight"


_SCHEMES = {
    "fp8": _Scheme("float-quantized", "float", BY_NAME["float8_e4m3fn"], "weight"),
    # vLLM only takes int8 weights with float activations if they are packed.
    "w8a16": _Scheme("pack-quantized", "int", UINT8, "weight_packed"),
}
_CODES_PER_WORD = 4
# A loader takes the codes of any other kind of module for weights, so only these are known to be safe.
_LINEAR = re.compile(
    r"model\.layers\.\d+\.(self_attn|mlp|mlp\.shared_experts?)\.(\w+_proj\w*|dense|fc[12]|c_fc)\.weight"
)
_OF_AN_EXPERT = re.compile(
    r"model\.layers\.\d+\.(mlp|block_sparse_moe)\.experts\.\d+\.(\w+_proj|w[123])\.weight"
)


def scheme_of(options: Options) -> str | None:
    asked = {options.dtype, *(choice for _, choice in options.rules)}
    if (found := asked & _SCHEMES.keys()) and (len(found) > 1 or "int8" in asked):
        raise UsageError("a folder can have only one of fp8, w8a16 and int8")
    return next(iter(found), None)


def compress(model: Model, config: Config, name_of_scheme: str, options: Options) -> None:
    """Changes the model and its config."""
    scheme, tensors = _SCHEMES[name_of_scheme], dict[str, Tensor]()
    chosen = _chosen(model, config, name_of_scheme, options)
    for name, tensor in model.tensors.items():
        if name not in chosen:
            tensors[name] = tensor
            continue
        module = name.removesuffix(".weight")
        codes = RowQuantized(tensor.source, scheme.dtype, dtype_in(config) or tensor.dtype, "weight_scale")
        tensors |= {f"{module}.{scheme.part}": codes, codes.scales_name(name): codes.scales}
        if scheme.dtype == UINT8:
            shape = Literal(struct.pack("<2q", *tensor.shape))
            tensors[f"{module}.weight_shape"] = View(BY_NAME["int64"], (2,), tensor.leaves[0].file, 0, shape)
    others = [name for name, tensor in model.tensors.items() if len(tensor.shape) > 1 and name not in chosen]
    # A tied output layer is not stored, and has to be listed all the same.
    ignored = {"lm_head", *(name.rpartition(".")[0] for name in others)}
    weights = {"num_bits": 8, "type": scheme.type, "symmetric": True, "strategy": "channel", "dynamic": False}
    config[QUANTIZATION] = {
        "quant_method": "compressed-tensors",
        "format": scheme.format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": scheme.format, "weights": weights}},
        "ignore": sorted(ignored),
    }
    model.tensors = tensors


def _chosen(model: Model, config: Config, scheme: str, options: Options) -> set[str]:
    linear = [
        name
        for name, tensor in model.tensors.items()
        if (_LINEAR.fullmatch(name) or _OF_AN_EXPERT.fullmatch(name))
        and len(tensor.shape) == 2
        and tensor.count
        and tensor.dtype.is_castable
    ]
    if not linear or config.get("text_config"):
        raise ConversionError(
            f"{scheme} is for language models with layers such as model.layers.0.self_attn.q_proj, and this "
            f"is a {config.get('model_type', 'model of another kind')}; try GGUF's q8_0, or --dtype bf16"
        )
    asked = dict.fromkeys(linear, options.dtype)
    for glob, choice in options.rules:
        matched = [name for name in matching(glob, model.tensors) if name in asked]
        if choice == scheme and not matched:
            raise UsageError(f"--rule {glob!r} matches no linear layer that {scheme} can hold")
        asked |= dict.fromkeys(matched, choice)
    chosen = {name for name in linear if asked[name] == scheme}
    is_packed = _SCHEMES[scheme].dtype == UINT8
    if odd := [
        name
        for name in linear
        if is_packed and name in chosen and model.tensors[name].shape[1] % _CODES_PER_WORD
    ]:
        model.notes.append(f"the dtype of {name_some(odd)} is kept: its rows are no multiple of 4 long")
        chosen -= set(odd)
    if kept := [name for name in linear if _OF_AN_EXPERT.fullmatch(name) and name not in chosen]:
        raise UsageError(
            f"transformers takes all experts to be {scheme}, so {name_some(kept)} cannot keep its dtype"
        )
    if stacks := [
        name for name, tensor in model.tensors.items() if ".experts." in name and len(tensor.shape) > 2
    ]:
        raise ConversionError(
            f"{scheme} has no layout for experts that are stored as one tensor, such as {stacks[0]!r}"
        )
    return chosen


def as_declared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The header has to call each four codes of w8a16 an int32. Their bytes are the same."""
    return {
        name: View(
            BY_NAME["int32"], (tensor.shape[0], tensor.shape[1] // _CODES_PER_WORD), tensor.leaves[0].file, 0
        )
        if tensor.dtype == UINT8 and name.endswith(".weight_packed")
        else tensor
        for name, tensor in tensors.items()
    }
