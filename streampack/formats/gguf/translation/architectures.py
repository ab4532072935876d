"""The architectures that are translated, by the `model_type` of their config."""

from streampack.core.errors import ConversionError, SourceError
from streampack.formats.gguf.translation import decoders
from streampack.formats.gguf.translation.assets import Assets, Config
from streampack.formats.gguf.translation.bert import bert
from streampack.formats.gguf.translation.gpt2 import gpt2
from streampack.formats.gguf.translation.plans import Architecture

_LLAMA = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
_QWEN = _LLAMA | {"max_position_embeddings": 32_768}
_GEMMA = _LLAMA | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
_GEMMA3 = _GEMMA | {
    "max_position_embeddings": 131_072,
    "vocab_size": 262_208,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_PHI3 = _LLAMA | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}

ARCHITECTURES = {
    "llama": Architecture("llama", decoders.llama, _LLAMA),
    "mistral": Architecture("llama", decoders.llama, _MISTRAL | {"sliding_window": 4096}),
    "mixtral": Architecture("llama", decoders.mixtral, _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}),
    "qwen2": Architecture("qwen2", decoders.qwen, _QWEN),
    "qwen3": Architecture("qwen3", decoders.qwen, _QWEN | {"head_dim": 128}),
    "qwen3_moe": Architecture("qwen3moe", decoders.qwen3_moe, _QWEN | {"norm_topk_prob": False}),
    "gemma2": Architecture("gemma2", decoders.gemma2, _GEMMA2, unused=r"lm_head\.weight"),
    "gemma3_text": Architecture(
        "gemma3", decoders.gemma3, _GEMMA3, unused=r"(vision_tower|multi_modal_projector)\..*"
    ),
    "phi3": Architecture("phi3", decoders.phi3, _PHI3),
    "gpt2": Architecture(
        "gpt2",
        gpt2,
        {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        buffers=r"h\.\d+\.attn\.(masked_)?bias",
    ),
    "bert": Architecture(
        "bert",
        bert,
        {"layer_norm_eps": 1e-12, "type_vocab_size": 2},
        buffers=r"embeddings\.position_ids",
        unused=r"(pooler|cls\.predictions|cls\.seq_relationship)\..*",
    ),
}


def architecture_of(assets: Assets) -> tuple[Architecture, Config]:
    path = assets.path("config.json")
    if (values := assets.json("config.json")) is None:
        raise SourceError(
            f"{path} is missing; gguf needs a Hugging Face folder, with the config and the tokenizer"
        )
    config = Config(path, values)
    if config.get("quantization_config"):
        raise ConversionError(
            f"{path}: it has a quantization_config, but the weights have no codes that it fits"
        )
    if config.get("model_type") == "gemma3":  # Its text model is one part, beside that for images.
        config = Config(path, values | config.part("text_config").values | {"model_type": "gemma3_text"})
    if (architecture := ARCHITECTURES.get(kind := str(config.get("model_type")))) is None:
        raise config.unsupported(f"the model_type is {kind!r}", f"one of {', '.join(ARCHITECTURES)}")
    return architecture, Config(path, {**architecture.defaults, **config.values})
