"""BERT, as a model of embeddings."""

from streampack.formats.gguf.translation.assets import Config
from streampack.formats.gguf.translation.decoders import layer_count
from streampack.formats.gguf.translation.plans import Plan


def bert(config: Config) -> Plan:
    config.require("hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh")
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    width, inner, layers = config.count("hidden_size"), config.count("intermediate_size"), layer_count(config)
    context, token_types = config.count("max_position_embeddings"), config.count("type_vocab_size")
    plan = Plan(
        {
            "block_count": layers,
            "context_length": context,
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": config.count("num_attention_heads"),
            "attention.layer_norm_epsilon": config.real("layer_norm_eps"),
            "attention.causal": False,
            "tokenizer.ggml.token_type_count": token_types,
        }
    )
    plan.add("token_embd", "embeddings.word_embeddings", config.count("vocab_size"), width)
    plan.add("position_embd", "embeddings.position_embeddings", context, width)
    plan.add("token_types", "embeddings.token_type_embeddings", token_types, width)
    plan.add("token_embd_norm", "embeddings.LayerNorm", width, bias=True)
    modules = {
        "attn_q": ("attention.self.query", (width, width)),
        "attn_k": ("attention.self.key", (width, width)),
        "attn_v": ("attention.self.value", (width, width)),
        "attn_output": ("attention.output.dense", (width, width)),
        "attn_output_norm": ("attention.output.LayerNorm", (width,)),
        "ffn_up": ("intermediate.dense", (inner, width)),
        "ffn_down": ("output.dense", (width, inner)),
        "layer_output_norm": ("output.LayerNorm", (width,)),
    }
    for layer in range(layers):
        for name, (origin, shape) in modules.items():
            plan.add(f"blk.{layer}.{name}", f"encoder.layer.{layer}.{origin}", *shape, bias=True)
    return plan
