"""Applying the scales of a quantized checkpoint. Each module decodes one family of schemes."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from streampack.core.dtypes import F32
from streampack.core.errors import ConversionError, SourceError, name_some
from streampack.core.model import Model
from streampack.formats.huggingface.assets import CONFIG, QUANTIZER_CONFIGS
from streampack.formats.huggingface.config import (
    QUANTIZATION,
    Config,
    config_of,
    dtype_in,
    read_json,
    setting,
    text_parts,
    with_config,
)
from streampack.formats.huggingface.quantized import compressed_tensors, float8, mxfp4, packed
from streampack.formats.huggingface.quantized.checkpoint import Checkpoint
from streampack.recipes.cast import in_dtype
from streampack.weights.quantized import codes_and_scales, may_be_codes

_DECODERS: dict[str, Callable[[Checkpoint], None]] = {
    "fp8": float8.decode,
    "fbgemm_fp8": float8.decode,
    "compressed-tensors": compressed_tensors.decode,
    "gptq": packed.decode_gptq,
    "awq": packed.decode_awq,
    "mxfp4": mxfp4.decode,
}
# What only a runtime that also quantizes activations or the attention cache has a use for.
_OF_THE_CACHE = re.compile(r".*att\w*\.([kvq]|kv|prob)_(scale|zero_point)|.*_proj_activation_scale")
_OF_ACTIVATIONS = re.compile(r"(input|output|activation|[kv])_(scale(_ub)?|zero_point)|scale_input")
_QUANTIZERS_OWN = re.compile(
    r".*\.(qweight|qzeros|g_idx|scales|weight_(packed|\w*scale\w*|zero_point|g_idx))"
)


def apply_scales(model: Model, path: str, on_overflow: str) -> Model:
    """With floats in place of the codes and scales, and with a config that says so."""
    config: Config = {}
    # Without its config, a checkpoint's codes are still recognised later on, and are left as they are.
    with suppress(SourceError):
        config = config_of(model)
    settings = _settings(model, config)
    checkpoint = Checkpoint(model.tensors, settings, config, path)
    if settings and _has_codes(model):
        method = str(settings.get("quant_method", "an unnamed method")).lower()
        if method not in _DECODERS:
            raise checkpoint.unsupported(method, f"streampack decodes {', '.join(_DECODERS)}")
        _DECODERS[method](checkpoint)
        rest = _still_needed(checkpoint)
        if left := [name for name in rest if _QUANTIZERS_OWN.fullmatch(name) or _is_float8(model, name)]:
            raise ConversionError(
                f"{path}: {name_some(left)} is no part of a whole {method} layer, so it cannot be decoded; "
                "--dtype keep copies the checkpoint"
            )
    else:
        method = "float8"
        float8.decode_undeclared(checkpoint)
        rest = _still_needed(checkpoint)
        # A model with only some of its scales applied would be of no use to anyone.
        if set(codes_and_scales(model.tensors, ())).intersection(rest):
            return model
    if not checkpoint.decoded:
        return model

    dtype, kept, tensors = dtype_in(config) or F32, set(rest), {}
    for name, tensor in model.tensors.items():
        if found := checkpoint.decoded.get(name):
            tensors[found.name] = in_dtype(found.tensor, dtype, on_overflow)
        elif name in kept:
            tensors[name] = tensor
    notes = [f"applied the scales of {len(checkpoint.decoded):,} {method} tensors"]
    if dropped := [name for name in checkpoint.rest() if name not in kept]:
        notes.append(f"left out {name_some(dropped)}, which only quantized activations need")
    for part in text_parts(config):
        part.pop(QUANTIZATION, None)
    model = with_config(model, config) if config else model
    return replace(
        model,
        tensors=tensors,
        notes=model.notes + notes,
        assets={name: asset for name, asset in model.assets.items() if name not in QUANTIZER_CONFIGS},
        metadata={key: text for key, text in model.metadata.items() if key != "_quantization_metadata"},
    )


def _still_needed(checkpoint: Checkpoint) -> list[str]:
    """A real weight can be named like a scale, so one is only dropped from a layer that was quantized."""
    modules = {name.rpartition(".")[0] for name in checkpoint.decoded}

    def is_obsolete(name: str) -> bool:
        module, _, last = name.rpartition(".")
        return bool(_OF_THE_CACHE.fullmatch(name) or (module in modules and _OF_ACTIVATIONS.fullmatch(last)))

    return [name for name in checkpoint.rest() if not is_obsolete(name)]


def _settings(model: Model, config: Config) -> dict[str, Any]:
    if settings := setting(config, QUANTIZATION):
        if not isinstance(settings, dict):
            raise SourceError(f"{model.assets[CONFIG].path}: its {QUANTIZATION} is not an object")
        # bitsandbytes is older than the key that names the method.
        return ({"quant_method": "bitsandbytes"} if "load_in_8bit" in settings else {}) | settings
    for name, method in zip(QUANTIZER_CONFIGS, ("gptq", "awq"), strict=True):
        if name in model.assets and any(tensor.endswith(".qweight") for tensor in model.tensors):
            return {"quant_method": method, **read_json(model.assets[name])}
    return {}


def _is_float8(model: Model, name: str) -> bool:
    return model.tensors[name].dtype.is_float and model.tensors[name].dtype.bits <= 8


def _has_codes(model: Model) -> bool:
    """A file beside a quantized model's config need not be that model."""
    return any(
        _QUANTIZERS_OWN.fullmatch(name) or (len(tensor.shape) > 1 and may_be_codes(tensor))
        for name, tensor in model.tensors.items()
    )
