"""The memory in which ONNX Runtime loads and runs real models, in f32 and as we narrow them."""

import subprocess

import ratios
from timing import STREAMPACK, Case, Row, script

MODELS = {"minilm": "MiniLM", "smollm": "SmolLM2-135M"}
# With `keep` the weights are external data, which the runtime maps: f32 at its best.
DTYPES = {"keep": "f32", "f16": "f16", "int8": "int8"}


def make_cases() -> dict[str, Case]:
    return {
        f"{name}-{dtype}": Case(f"{title} in {label}", script("real_models.py", "run", f"{name}-{dtype}"))
        for name, title in MODELS.items()
        for dtype, label in DTYPES.items()
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    return [ratios.memory_beside(cases, f"{name}-int8", f"{name}-keep", 1) for name in MODELS]


def prepare(cases: dict[str, Case]) -> None:
    for name in MODELS:
        subprocess.run(script("real_models.py", name, name), check=True, stdout=subprocess.DEVNULL)
        for dtype in DTYPES:
            flags = "-o", f"{name}-{dtype}", "--target", "onnx", "--dtype", dtype, "--quiet"
            subprocess.run([STREAMPACK, "build", f"{name}/model.onnx", *flags], check=True)
