"""Fetches or exports a published model into FOLDER, or runs its model.onnx."""

import shutil
import sys
from pathlib import Path


def minilm(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def smollm(path: Path) -> None:
    """torch's exporter keeps the embedding tied to the output MatMul."""
    import torch
    from transformers import AutoModelForCausalLM

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(
                "HuggingFaceTB/SmolLM2-135M", dtype=torch.float32
            )

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    tokens, axes = torch.arange(16).reshape(2, 8), {0: "batch", 1: "length"}
    inputs = tokens, torch.ones_like(tokens)
    torch.onnx.export(Logits().eval(), inputs, path, dynamic_shapes=(axes, axes), opset_version=18)


def instruct(path: Path) -> None:
    """A Hugging Face folder, without a graph."""
    from huggingface_hub import hf_hub_download

    for name in (
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), path.with_name(name))


def run(path: Path) -> None:
    """With the default options."""
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path))
    tokens = np.random.default_rng(0).integers(1000, 20000, (1, 32))
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": tokens * 0}
    for _ in range(5):
        session.run(None, {given.name: feeds[given.name] for given in session.get_inputs()})


if __name__ == "__main__":
    action, folder = sys.argv[1:]
    Path(folder).mkdir(exist_ok=True)
    {"minilm": minilm, "smollm": smollm, "instruct": instruct, "run": run}[action](Path(folder, "model.onnx"))
