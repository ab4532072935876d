"""The errors of our GGUF files beside those of llama.cpp's tools, on SmolLM2. It prints two tables."""

import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from math import lcm
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import llama_cpp
import numpy as np
import torch
from huggingface_hub import snapshot_download
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

import streampack
from streampack.formats.gguf import TYPES

# llama-perplexity scores the second half of each chunk.
CHUNKS = "-c", 512, "-b", 512, "--chunks", 8
BLOCK, TOKENS = 256, 2048


def run(command: list[str]) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    output = result.stdout.decode(errors="replace")
    return sys.exit(output) if result.returncode else output


def download(size: str) -> str:
    return snapshot_download(
        f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )


def write_texts() -> None:
    """From Python's own manual, which every installation has."""
    for name, chosen in {
        "text": ("execmodel", "objects", "exceptions", "import"),
        "calibration": ("types",),
    }.items():
        Path(name).write_text(" ".join(word for topic in chosen for word in topics[topic].split()))


def scores(model: str) -> tuple[float, ...]:
    """Its perplexity, and its KL divergence from the recorded logits."""
    output = run(
        llama_cpp.program(
            "perplexity", "-m", model, "--kl-divergence-base", "logits", "--kl-divergence", *CHUNKS
        )
    )
    return tuple(float(re.search(rf"Mean +{name} *: *(\S+)", output)[1]) for name in (r"PPL\(Q\)", "KLD"))


def whole_models() -> None:
    print(
        "| Model | Type | Perplexity | llama.cpp's | KL divergence | llama.cpp's |\n|---|---|---|---|---|---|"
    )
    for size in ("135M", "360M"):
        run(llama_cpp.converter(folder := download(size), "bf16", "bf16"))
        run(
            llama_cpp.program(
                "perplexity", "-m", "bf16", "-f", "text", "--kl-divergence-base", "logits", *CHUNKS
            )
        )
        for dtype in ("bf16", "q8_0", "q4_k_m"):
            streampack.build(folder, "ours.gguf", dtype=dtype)
            question = "-p", "What is the capital of France?", "-cnv", "-st", "--temp", 0, "-n", 16, "-c", 256
            if "Paris" not in run(llama_cpp.program("completion", "-m", "ours.gguf", *question)):
                sys.exit(f"{size} in {dtype} gives a wrong answer")
            run(llama_cpp.program("quantize", "bf16", "theirs", dtype))
            (ours, our_divergence), (theirs, their_divergence) = scores("ours.gguf"), scores("theirs")
            divergences = f"{abs(our_divergence):.4f} | {abs(their_divergence):.4f}"
            print(f"| {size} | {dtype} | {ours:.3f} | {theirs:.3f} | {divergences} |", flush=True)


def tensors_of(path: str) -> dict[str, np.ndarray]:
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: gguf.dequantize(t.data, t.tensor_type).reshape(t.shape[::-1]) for t in tensors}


def write_gguf(path: str, keys_from: str, tensors: dict[str, np.ndarray]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in gguf.GGUFReader(keys_from).fields.items():
        if key.startswith(("llama.", "imatrix.", "general.type")):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Reshaped:
    """Writes the layers' matrices, with rows joined into multiples of 256, and their importance matrix."""

    def __init__(self, folder: str) -> None:
        streampack.build(folder, "exact.gguf", dtype="f32")
        run(
            llama_cpp.program(
                "imatrix", "-m", "exact.gguf", "-f", "calibration", "-o", "sums.gguf", "--no-ppl", *CHUNKS
            )
        )
        sums = tensors_of("sums.gguf")
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.model.config.num_hidden_layers)
        self.weights = {
            names.get_name(name, [".weight"]): weight.numpy().reshape(-1, lcm(weight.shape[1], BLOCK))
            for name, weight in self.model.state_dict().items()
            if "_proj" in name
        }
        self.originals = {name: values.copy() for name, values in self.weights.items()}
        for name, values in self.weights.items():
            sums[f"{name}.in_sum2"] = np.resize(sums[f"{name}.in_sum2"], (1, values.shape[1]))
        self.importance = {name: sums[f"{name}.in_sum2"] for name in self.weights}
        write_gguf("imatrix", "sums.gguf", sums)
        write_gguf("reshaped", "exact.gguf", self.weights)
        ids = AutoTokenizer.from_pretrained(folder).encode(Path("text").read_text())
        self.ids = torch.tensor(ids[:TOKENS]).reshape(-1, 256)
        self.expected = self._predictions()

    @torch.no_grad()
    def _predictions(self) -> torch.Tensor:
        return self.model(self.ids).logits.log_softmax(-1).flatten(end_dim=1)

    def measure(self, path: str, is_weighted: bool) -> tuple[float, float]:
        """The relative RMS error, and the KL divergence of the model with those values."""
        error = total = 0.0
        for name, restored in tensors_of(path).items():
            values, importance = self.originals[name], self.importance[name]
            weights = importance / importance.mean() if is_weighted else 1
            error += (weights * (restored - values) ** 2).sum(dtype=np.float64)
            total += (weights * values**2).sum(dtype=np.float64)
            self.weights[name][:] = restored
        divergence = kl_div(self._predictions(), self.expected, reduction="batchmean", log_target=True)
        return (error / total) ** 0.5, divergence.item()


def each_type() -> None:
    model = Reshaped(download("135M"))
    print(
        "\n| Type | Matrix | Error | llama.cpp's | KL divergence | llama.cpp's |\n|---|---|---|---|---|---|"
    )
    for dtype in TYPES:
        for imatrix in (None, "imatrix"):
            streampack.build("reshaped", "ours.gguf", rule=f"*={dtype}", imatrix=imatrix)
            flags = ["--imatrix", imatrix] if imatrix else []
            run(llama_cpp.program("quantize", "--pure", *flags, "reshaped", "theirs", dtype))
            ours, theirs = (model.measure(path, bool(imatrix)) for path in ("ours.gguf", "theirs"))
            figures = f"{ours[0]:.2%} | {theirs[0]:.2%} | {ours[1]:.4f} | {theirs[1]:.4f}"
            print(f"| {dtype} | {'yes' if imatrix else 'no'} | {figures} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, chdir(work):
        write_texts()
        whole_models()
        each_type()
