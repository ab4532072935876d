"""Writes a Hugging Face folder with a small Llama of seeded weights, and a tokenizer of single bytes."""

import argparse
import json
from pathlib import Path

import numpy as np

LAYERS, WIDTH, INNER = 8, 256, 768
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(TOKENS),
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LAYER = {
    "input_layernorm": [WIDTH],
    "post_attention_layernorm": [WIDTH],
    **{f"self_attn.{part}_proj": [WIDTH, WIDTH] for part in "qkvo"},
    "mlp.gate_proj": [INNER, WIDTH],
    "mlp.up_proj": [INNER, WIDTH],
    "mlp.down_proj": [WIDTH, INNER],
}


def write_safetensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    header, end = {}, 0
    for name, values in tensors.items():
        header[name] = {
            "dtype": "F32",
            "shape": values.shape,
            "data_offsets": [end, end := end + values.nbytes],
        }
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *tensors.values()]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--retrain", type=int, metavar="LAYER", help="give this layer other weights")
    arguments = parser.parse_args()

    shapes = {"embed_tokens": [len(TOKENS), WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in LAYER.items()}
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        divisor = 18 if name.startswith(f"layers.{arguments.retrain}.") else 16
        tensors[f"model.{name}.weight"] = random.standard_normal(shape, np.float32) / divisor

    ids = {token: number for number, token in enumerate(TOKENS)}
    tokenizer = {
        "model": {"type": "BPE", "vocab": ids, "merges": [], "unk_token": "<unk>", "byte_fallback": True}
    }
    arguments.folder.mkdir(exist_ok=True)
    write_safetensors(arguments.folder / "model.safetensors", tensors)
    for name, content in {"config.json": CONFIG, "tokenizer.json": tokenizer}.items():
        (arguments.folder / name).write_text(json.dumps(content))


if __name__ == "__main__":
    main()
