"""Rotary position embeddings: their base, and the ways in which they are stretched to a longer context."""

from math import log, pi, sqrt

from streampack.formats.gguf.translation.assets import Config
from streampack.formats.gguf.translation.plans import Plan

_ORIGINAL = "original_max_position_embeddings"
_ORIGINAL_KEY, _FACTOR_KEY = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_COMMON = "default", "dynamic", "linear", "yarn"


def rope_parameters(config: Config, layer_kind: str = "full_attention") -> Config:
    """In the form of transformers 5, which older configs spread over several keys."""
    given = config.part("rope_parameters" if config.get("rope_parameters") else "rope_scaling")
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if given.get(layer_kind) is not None:
        given = given.part(layer_kind)
    elif layer_kind != "full_attention":
        given, outer["rope_theta"] = Config(config.path, {}), config.get("rope_local_base_freq")
    values = outer | {"rope_type": given.get("type", "default")} | given.values
    return Config(config.path, values | ({_ORIGINAL: config.get(_ORIGINAL)} if config.get(_ORIGINAL) else {}))


def add_rope(plan: Plan, config: Config, length: int, *special: str) -> None:
    """`length` is that of a head's rotated part. `special` are the types that only this architecture has."""
    rope, context = rope_parameters(config), config.count("max_position_embeddings")
    plan.keys["rope.freq_base"] = base = rope.real("rope_theta")
    rope.require("rope_type", *_COMMON, *special)
    # Dynamic scaling only starts beyond the model's context length.
    match rope.get("rope_type"):
        case "linear":
            plan.keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.real("factor")}
        case "yarn":
            _add_yarn(plan, rope, context)
        case "llama3":
            frequencies = (base ** (-index / length) for index in range(0, length, 2))
            plan.tables["rope_freqs.weight"] = [_llama3_divisor(rope, frequency) for frequency in frequencies]
        case "longrope" | "su":
            original = plan.keys[_ORIGINAL_KEY] = rope.count(_ORIGINAL)
            factor = rope.real("factor", context / original)
            usual = sqrt(1 + log(factor) / log(max(original, 2))) if factor > 1 else 1
            plan.keys[_FACTOR_KEY] = rope.real("attention_factor", usual)
            for kind in ("long", "short"):
                plan.tables[f"rope_factors_{kind}.weight"] = rope.reals(f"{kind}_factor", length // 2)


def _add_yarn(plan: Plan, rope: Config, context: int) -> None:
    for key, value in {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}.items():
        rope.require(key, value)
    original = rope.count(_ORIGINAL, context)
    factor = rope.real("factor", context / original)
    plan.keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, _ORIGINAL_KEY: original}
    if rope.get("attention_factor"):  # llama.cpp multiplies the usual factor by this key's.
        plan.keys[_FACTOR_KEY] = rope.real("attention_factor") / (1 + 0.1 * log(max(factor, 1)))


def _llama3_divisor(rope: Config, frequency: float) -> float:
    """Fast rotations stay, slow ones are stretched by the whole factor, and those between by a part of it."""
    turns, factor = rope.count(_ORIGINAL) * frequency / (2 * pi), rope.real("factor")
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    share = 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
    return 1 / ((1 - share) / factor + share)
