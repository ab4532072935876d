"""GPT-2."""

from streampack.formats.gguf.translation.assets import Config
from streampack.formats.gguf.translation.decoders import add_embeddings, layer_count
from streampack.formats.gguf.translation.plans import Origin, Plan, Weight
from streampack.formats.gguf.translation.transforms import transposed


def gpt2(config: Config) -> Plan:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    width, context, layers = (
        config.count("n_embd"),
        config.count("n_positions"),
        layer_count(config, "n_layer"),
    )
    inner = config.count("n_inner", 4 * width)
    plan = Plan(
        {
            "block_count": layers,
            "context_length": context,
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": config.count("n_head"),
            "attention.layer_norm_epsilon": config.real("layer_norm_epsilon"),
        }
    )
    add_embeddings(plan, config, "wte", width)
    plan.add("position_embd", "wpe", context, width)
    plan.add("output_norm", "ln_f", width, bias=True)
    for layer in range(layers):
        for name, origin in {"attn_norm": "ln_1", "ffn_norm": "ln_2"}.items():
            plan.add(f"blk.{layer}.{name}", f"h.{layer}.{origin}", width, bias=True)
        for name, origin, inputs, outputs in (
            ("attn_qkv", "attn.c_attn", width, 3 * width),
            ("attn_output", "attn.c_proj", width, width),
            ("ffn_up", "mlp.c_fc", width, inner),
            ("ffn_down", "mlp.c_proj", inner, width),
        ):
            # These modules keep a row for each input.
            plan.add(f"blk.{layer}.{name}", f"h.{layer}.{origin}", inputs, outputs, transform=transposed)
            plan.weights[f"blk.{layer}.{name}.bias"] = Weight(
                (Origin((f"h.{layer}.{origin}.bias",), (outputs,)),)
            )
    return plan
