"""Llama, and the architectures that differ from it in a few parts."""

from collections.abc import Callable
from functools import partial
from math import isclose

from streampack.core.tensors import Tensor
from streampack.formats.gguf.translation.assets import Config
from streampack.formats.gguf.translation.plans import Origin, Plan, Weight
from streampack.formats.gguf.translation.rope import add_rope, rope_parameters
from streampack.formats.gguf.translation.transforms import half_of_each, plus_one, stacked
from streampack.recipes.rearranging import Interleaved

_MOST_LAYERS = _MOST_EXPERTS = 1024
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_GEMMA_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def layer_count(config: Config, key: str = "num_hidden_layers") -> int:
    if (count := config.count(key)) > _MOST_LAYERS:
        raise config.unsupported(f"{key} is {count}", f"at most {_MOST_LAYERS}")
    return count


def add_embeddings(plan: Plan, config: Config, origin: str, width: int) -> None:
    """llama.cpp takes the embedding for an output that is missing."""
    shape, is_tied = (config.count("vocab_size"), width), bool(config.get("tie_word_embeddings"))
    table, head = Origin((f"{origin}.weight",), shape), Origin(("lm_head.weight",), shape)
    # Of two tied tensors, a checkpoint may keep either.
    plan.weights["token_embd.weight"] = Weight((table, head) if is_tied else (table,))
    plan.weights["output.weight"] = Weight((head,), is_optional=is_tied)


class _Decoder:
    """The parts that these architectures share. Each method adds one to every layer."""

    def __init__(self, config: Config, norm: Callable[[Tensor], Tensor] | None = None) -> None:
        config.require("is_causal", True)
        self.config, self.plan, self._norm = config, Plan(), norm
        self.width, self.inner = config.count("hidden_size"), config.count("intermediate_size")
        self.heads = config.count("num_attention_heads")
        self.key_heads = config.count("num_key_value_heads", self.heads)
        self.head = config.count("head_dim", self.width // self.heads)
        self.layers, self.context = layer_count(config), config.count("max_position_embeddings")
        if self.head % 2 or self.head > self.width * 4:
            raise config.unsupported(f"head_dim is {self.head}", "even, and at most four times hidden_size")
        self.plan.keys |= {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.key_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps"),
        }
        add_embeddings(self.plan, config, "embed_tokens", self.width)
        self.plan.add("output_norm", "norm", self.width, transform=norm)

    def add(
        self,
        name: str,
        origin: str,
        *shape: int,
        bias: bool = False,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        for layer in range(self.layers):
            self.plan.add(
                f"blk.{layer}.{name}", f"layers.{layer}.{origin}", *shape, bias=bias, transform=transform
            )

    def add_norms(self, origins: dict[str, str], *, of_heads: bool = False) -> None:
        for name, origin in origins.items():
            self.add(name, origin, self.width, transform=self._norm)
        for part in "qk" if of_heads else "":
            self.add(f"attn_{part}_norm", f"self_attn.{part}_norm", self.head, transform=self._norm)

    def add_attention(
        self, *, bias: bool = False, output_bias: bool = False, interleaves: bool = False
    ) -> None:
        for part, heads in (("q", self.heads), ("k", self.key_heads), ("v", self.key_heads)):
            # transformers rotates a head's halves against each other, and llama.cpp neighbours.
            transform = partial(Interleaved, group=self.head) if interleaves and part != "v" else None
            shape = heads * self.head, self.width
            self.add(f"attn_{part}", f"self_attn.{part}_proj", *shape, bias=bias, transform=transform)
        self.add("attn_output", "self_attn.o_proj", self.width, self.heads * self.head, bias=output_bias)

    def add_mlp(self, *, bias: bool = False) -> None:
        for part in ("gate", "up"):
            self.add(f"ffn_{part}", f"mlp.{part}_proj", self.inner, self.width, bias=bias)
        self.add("ffn_down", "mlp.down_proj", self.width, self.inner, bias=bias)

    def add_experts(self, count: int, inner: int, module: str, gate: str, up: str, down: str) -> None:
        """A checkpoint has a tensor for each expert, or stacks them with the gate and up rows together."""
        used = self.config.count("num_experts_per_tok")
        if not used <= count <= _MOST_EXPERTS:
            raise self.config.unsupported(f"it has {count} experts", f"from {used} to {_MOST_EXPERTS}")
        self.plan.keys |= {"expert_count": count, "expert_used_count": used}
        for layer in range(self.layers):
            prefix, fused = f"layers.{layer}.{module}", f"layers.{layer}.mlp"
            routers = (Origin((f"{start}.gate.weight",), (count, self.width)) for start in (prefix, fused))
            self.plan.weights[f"blk.{layer}.ffn_gate_inp.weight"] = Weight(tuple(routers))
            both = Origin((f"{fused}.experts.gate_up_proj",), (count, 2 * inner, self.width))
            for name, part, shape, together in (
                ("gate", gate, (inner, self.width), both._replace(transform=partial(half_of_each, 0))),
                ("up", up, (inner, self.width), both._replace(transform=partial(half_of_each, 1))),
                (
                    "down",
                    down,
                    (self.width, inner),
                    Origin((f"{fused}.experts.down_proj",), (count, self.width, inner)),
                ),
            ):
                apart = Origin(
                    tuple(f"{prefix}.experts.{n}.{part}.weight" for n in range(count)), shape, stacked
                )
                self.plan.weights[f"blk.{layer}.ffn_{name}_exps.weight"] = Weight((apart, together))

    def add_rope(self, *special: str) -> None:
        rope_parameters(self.config).require("partial_rotary_factor", 1)
        add_rope(self.plan, self.config, self.head, *special)

    def require_whole_heads(self) -> None:
        if self.head * self.heads != self.width:
            raise self.config.unsupported(f"head_dim is {self.head}", "hidden_size over num_attention_heads")

    def note_ignored_window(self) -> None:
        if (
            self.config.get("sliding_window")
            and (window := self.config.count("sliding_window")) < self.context
        ):
            self.plan.notes.append(
                "warning: llama.cpp ignores this model's sliding window, "
                f"so its results differ beyond {window:,} tokens"
            )


def _llama_without_mlp(config: Config) -> _Decoder:
    config.require("hidden_act", "silu", "swish")
    model, has_bias = _Decoder(config), bool(config.get("attention_bias"))
    model.plan.keys |= {"vocab_size": config.count("vocab_size"), "rope.dimension_count": model.head}
    model.add_norms(_NORMS)
    model.add_attention(bias=has_bias, output_bias=has_bias, interleaves=True)
    model.add_rope("llama3")
    if config.get("model_type") != "llama":
        model.note_ignored_window()
    return model


def llama(config: Config) -> Plan:
    model = _llama_without_mlp(config)
    model.add_mlp(bias=bool(config.get("mlp_bias")))
    return model.plan


def mixtral(config: Config) -> Plan:
    model = _llama_without_mlp(config)
    model.add_experts(config.count("num_local_experts"), model.inner, "block_sparse_moe", "w1", "w3", "w2")
    return model.plan


def _qwen_without_mlp(config: Config, *, is_qwen2: bool) -> _Decoder:
    config.require("hidden_act", "silu", "swish")
    model = _Decoder(config)
    if is_qwen2:
        model.require_whole_heads()
    else:
        config.require("attention_bias", False)
    model.add_norms(_NORMS, of_heads=not is_qwen2)
    model.add_attention(bias=is_qwen2)
    model.add_rope()
    if config.get("use_sliding_window"):
        model.note_ignored_window()
    return model


def qwen(config: Config) -> Plan:
    model = _qwen_without_mlp(config, is_qwen2=config.get("model_type") == "qwen2")
    model.add_mlp()
    return model.plan


def qwen3_moe(config: Config) -> Plan:
    for key, value in {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}.items():
        config.require(key, value)
    model = _qwen_without_mlp(config, is_qwen2=False)
    inner = model.plan.keys["expert_feed_forward_length"] = config.count("moe_intermediate_size")
    count = config.count("num_experts" if config.get("num_experts") else "num_local_experts")
    model.add_experts(count, inner, "mlp", "gate_proj", "up_proj", "down_proj")
    return model.plan


def _gemma(config: Config, *, usual_period: int, layers_of_27b: int, has_head_norms: bool) -> _Decoder:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    for key in ("attention_bias", "use_bidirectional_attention"):
        config.require(key, False)
    model = _Decoder(config, plus_one)
    # llama.cpp has no key for the scale of the attention, and knows the one model that differs by its depth.
    scalar = model.width // model.heads if model.layers == layers_of_27b else model.head
    if not isclose(config.real("query_pre_attn_scalar"), scalar):
        raise config.unsupported(
            f"query_pre_attn_scalar is {config.get('query_pre_attn_scalar')}", str(scalar)
        )
    model.add_norms(_GEMMA_NORMS, of_heads=has_head_norms)
    model.add_attention()
    model.add_mlp()
    model.add_rope()
    model.plan.keys["attention.sliding_window"] = config.count("sliding_window")
    if (period := _period_of_full_layers(config, model.layers, usual_period)) != usual_period:
        model.plan.keys["attention.sliding_window_pattern"] = period
    return model


def _period_of_full_layers(config: Config, layers: int, usual: int) -> int:
    if (kinds := config.get("layer_types")) is None:
        return config.count("sliding_window_pattern", usual)
    for period in (usual, *range(1, layers + 2)):
        if kinds == ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(layers)]:
            return period
    raise config.unsupported("layer_types has no period", "sliding layers with a full one at even intervals")


def gemma2(config: Config) -> Plan:
    config.require("tie_word_embeddings", True)
    plan = _gemma(config, usual_period=2, layers_of_27b=46, has_head_norms=False).plan
    del plan.weights["output.weight"]
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if not config.get(key):
            raise config.unsupported(f"{key} is off", "on")
        plan.keys[key] = config.real(key)
    return plan


def gemma3(config: Config) -> Plan:
    config.require("attn_logit_softcapping", None)
    plan = _gemma(config, usual_period=6, layers_of_27b=62, has_head_norms=True).plan
    (local := rope_parameters(config, "sliding_attention")).require("rope_type", "default")
    plan.keys["rope.freq_base_swa"] = local.real("rope_theta")
    if config.get("final_logit_softcapping"):
        plan.keys["final_logit_softcapping"] = config.real("final_logit_softcapping")
    return plan


def phi3(config: Config) -> Plan:
    config.require("hidden_act", "silu", "swish")
    model = _Decoder(config)
    model.require_whole_heads()
    rotated = int(model.head * min(1, rope_parameters(config).real("partial_rotary_factor", 1)))
    model.plan.keys |= {
        "rope.dimension_count": rotated,
        "rope.scaling.original_context_length": config.count("original_max_position_embeddings"),
        "attention.sliding_window": config.count("sliding_window") if config.get("sliding_window") else 0,
    }
    # In a config of Phi-3, "yarn" is ambiguous: old ones mean longrope by it.
    rope_parameters(config).require("rope_type", "default", "longrope", "su")
    add_rope(model.plan, config, rotated, "longrope", "su")
    model.add_norms(_NORMS)
    model.add("attn_qkv", "self_attn.qkv_proj", (model.heads + 2 * model.key_heads) * model.head, model.width)
    model.add("attn_output", "self_attn.o_proj", model.width, model.width)
    model.add("ffn_up", "mlp.gate_up_proj", 2 * model.inner, model.width)
    model.add("ffn_down", "mlp.down_proj", model.width, model.inner)
    model.note_ignored_window()
    return model.plan
