"""From a Hugging Face folder to GGUF, beside llama.cpp's converter and llama-quantize."""

import filecmp
import os
import shutil
import subprocess
from functools import partial

import llama_cpp
import ratios
from timing import STREAMPACK, Case, Row, script

MODEL, EDITED, LARGE = "1b", "edited", "8b"


class Once(Case):
    """For a slow case of which only the memory counts."""

    def measure(self) -> None:
        if not self.seconds:
            super().measure()


class Quiet(Case):
    def start(self, **options: int) -> subprocess.Popen:
        return super().start(stderr=subprocess.DEVNULL, **options)


def build(source: str, dtype: str, output: str = "out/m.gguf", *options: str) -> list[str]:
    return [STREAMPACK, "build", source, "-o", output, "--dtype", dtype, "--quiet", "--json", *options]


def make_cases() -> dict[str, Case]:
    threads, new_folder = len(os.sched_getaffinity(0)), partial(os.mkdir, "out")
    edit = partial(
        subprocess.run,
        script("language_models.py", "edit", f"{EDITED}/model.safetensors", "layers.9."),
        check=True,
    )
    cases = {
        dtype: Case(f"to {dtype}", build(MODEL, dtype), (MODEL,)) for dtype in ("q4_k_m", "q8_0", "bf16")
    }
    for dtype in ("q8_0", "bf16"):
        command = llama_cpp.converter(MODEL, "out/m.gguf", dtype)
        cases[f"their_{dtype}"] = Quiet(f"llama.cpp's converter, {dtype}", command, (MODEL,), new_folder)
    quantize = llama_cpp.program("quantize", "bf16.gguf", "out/m.gguf", "q4_k_m", threads)
    return cases | {
        "quantize": Quiet("llama-quantize", quantize, ("bf16.gguf",), new_folder),
        "changed": Case(
            "one layer changed",
            build(EDITED, "q4_k_m", "edited.gguf", "--incremental"),
            (EDITED, "edited.gguf"),
            edit,
        ),
        "large": Once("an 8B model to q4_k_m", build(LARGE, "q4_k_m")),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(cases, {"q4_k_m": 146, "q8_0": 146, "bf16": 146, "changed": 9, "large": 291})
    steps = zip(cases["their_bf16"].seconds, cases["quantize"].seconds, strict=True)
    both = Case("llama.cpp's two steps", [], seconds=list(map(sum, steps)))
    subprocess.run(build(EDITED, "q4_k_m", "clean.gguf"), stdout=subprocess.DEVNULL, check=True)
    is_equal = filecmp.cmp("clean.gguf", "edited.gguf", shallow=False)
    return [
        ratios.faster(cases | {"both": both}, "q4_k_m", "both", 4),
        ratios.faster(cases, "q4_k_m", "quantize", 3),
        *(ratios.faster(cases, dtype, f"their_{dtype}", 4) for dtype in ("q8_0", "bf16")),
        *(ratios.memory(cases, name, 200) for name in ("q4_k_m", "large")),
        ratios.at_most(cases, "changed", "q4_k_m", 0.25),
        (
            cases["changed"].title,
            "the bytes of a clean build",
            "equal" if is_equal else "different",
            is_equal,
        ),
    ]


def prepare(cases: dict[str, Case]) -> None:
    for folder in (MODEL, LARGE):
        subprocess.run(script("language_models.py", f"write-{folder}", folder), check=True)
    shutil.copytree(MODEL, EDITED)
    os.sync()
    for command in (cases["changed"].command, build(MODEL, "bf16", "bf16.gguf")):
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
