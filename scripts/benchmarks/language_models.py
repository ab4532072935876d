"""Writes random bf16 weights in the shapes of Llama 3.2 1B, and edits them in place."""

import os
import sys
from collections.abc import Iterator
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
from models import write_safetensors

VOCABULARY, WIDTH, INNER, KEY_WIDTH, LAYERS = 128_256, 2048, 8192, 512, 16
LAYER = {
    "input_layernorm": (WIDTH,),
    "mlp.down_proj": (WIDTH, INNER),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "self_attn.k_proj": (KEY_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.v_proj": (KEY_WIDTH, WIDTH),
}
SHAPES = {
    "model.embed_tokens.weight": (VOCABULARY, WIDTH),
    **{f"model.layers.{i}.{name}.weight": shape for i in range(LAYERS) for name, shape in LAYER.items()},
    "model.norm.weight": (WIDTH,),
}
_AT_ONCE = 1 << 22


def _values(count: int, seed: int | None) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(seed)
    for start in range(0, count, _AT_ONCE):
        values = generator.standard_normal(min(_AT_ONCE, count - start), np.float32) / np.float32(50)
        yield values.astype(ml_dtypes.bfloat16).view(np.uint16)


def write(path: Path) -> None:
    write_safetensors(path, SHAPES, _values(sum(map(prod, SHAPES.values())), 0), "BF16")


def edit(path: Path) -> None:
    """Change a few values inside the last layer's up_proj, where no sample shows them."""
    with path.open("r+b") as file:
        file.seek(-(30 << 20), os.SEEK_END)
        file.writelines(_values(8, None))
        file.flush()
        os.fsync(file.fileno())


if __name__ == "__main__":
    {"write": write, "edit": edit}[sys.argv[1]](Path(sys.argv[2]))
