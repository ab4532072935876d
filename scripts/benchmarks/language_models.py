"""Writes random bf16 weights in the shapes of real Llama models, and edits them in place."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
from models import write_safetensors

LLAMA_1B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
LARGE_VOCABULARY = 150_000
_AT_ONCE = 1 << 22


def _shapes(config: dict) -> dict[str, tuple[int, ...]]:
    width, inner, table = (
        config["hidden_size"],
        config["intermediate_size"],
        (config["vocab_size"], config["hidden_size"]),
    )
    key_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = {
        "input_layernorm": (width,),
        "mlp.down_proj": (width, inner),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "post_attention_layernorm": (width,),
        "self_attn.k_proj": (key_width, width),
        "self_attn.o_proj": (width, width),
        "self_attn.q_proj": (width, width),
        "self_attn.v_proj": (key_width, width),
    }
    layers = range(config["num_hidden_layers"])
    return {
        **({} if config["tie_word_embeddings"] else {"lm_head.weight": table}),
        "model.embed_tokens.weight": table,
        **{f"model.layers.{i}.{name}.weight": shape for i in layers for name, shape in layer.items()},
        "model.norm.weight": (width,),
    }


def _random(count: int, seed: int | None) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal(count, np.float32) / np.float32(50)
    return values.astype(ml_dtypes.bfloat16).view(np.uint16)


def _values(count: int) -> Iterator[np.ndarray]:
    """Stretches of one pool, since billions of new numbers take minutes. No two start at the same place."""
    pool = _random(4 * _AT_ONCE, 0)
    for number, start in enumerate(range(0, count, _AT_ONCE)):
        yield pool[number * 4099 :][: min(_AT_ONCE, count - start)]


def write(path: Path, config: dict = LLAMA_1B) -> None:
    shapes = _shapes(config)
    write_safetensors(path, shapes, _values(sum(map(prod, shapes.values()))), "BF16")


def write_folder(folder: Path, config: dict) -> None:
    folder.mkdir()
    config = config | {"vocab_size": LARGE_VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))
    write(folder / "model.safetensors", config)
    _write_tokenizer(folder)


def _write_tokenizer(folder: Path) -> None:
    """SmolLM2's, with more merges. llama.cpp's converter refuses one that it has not seen."""
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder / name)
    described = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = described["model"]["vocab"], [merge.split(" ") for merge in described["model"]["merges"]]
    rare, generator = list(ids)[20_000:], np.random.default_rng(0)
    while len(ids) < LARGE_VOCABULARY:
        if "".join(pair := [rare[index] for index in generator.integers(len(rare), size=2)]) not in ids:
            ids["".join(pair)] = len(ids)
            merges.append(pair)
    described["model"]["merges"] = merges
    (folder / "tokenizer.json").write_text(json.dumps(described, indent=2, ensure_ascii=False), "utf-8")


def edit(path: Path, part: str) -> None:
    """Change the last values of each tensor with that in its name. No sample shows them."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        for name, entry in json.loads(file.read(size)).items():
            if part in name:
                file.seek(8 + size + entry["data_offsets"][1] - 16)
                file.write(_random(8, None))
        file.flush()
        os.fsync(file.fileno())


if __name__ == "__main__":
    commands = {
        "write": write,
        "write-1b": lambda path: write_folder(path, LLAMA_1B),
        "write-8b": lambda path: write_folder(path, LLAMA_8B),
        "edit": edit,
    }
    commands[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
