"""Writes a random LoRA adapter for a Llama model, and merges one in the usual way, with PEFT."""

import json
import os
import shutil
import sys
from pathlib import Path

RANK = 16


def write(base: str, folder: str, seed: str, *endings: str) -> None:
    """For the modules whose names have one of these endings."""
    import numpy as np
    from safetensors import safe_open
    from safetensors.numpy import save_file

    generator, tensors, modules = np.random.default_rng(int(seed)), {}, set()
    with safe_open(f"{base}/model.safetensors", "np") as file:
        for name in file.keys():  # noqa: SIM118
            if (module := name.removesuffix(".weight")).endswith(endings):
                outputs, inputs = file.get_slice(name).get_shape()
                modules.add(module.rpartition(".")[2])
                for part, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items():
                    values = generator.standard_normal(shape, np.float32) / 50
                    tensors[f"base_model.model.{module}.lora_{part}.weight"] = values
    os.mkdir(folder)
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": sorted(modules)}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))
    Path(folder, "trainer_state.json").write_text("{}")


def merge(base: str, adapter: str, output: str) -> None:
    """Its output is synced, as ours is."""
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{base}/{name}", output)
    for path in Path(output).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


if __name__ == "__main__":
    {"write": write, "merge": merge}[sys.argv[1]](*sys.argv[2:])
