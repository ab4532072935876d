"""Merging LoRA adapters into the 1B language model, beside PEFT, and beside PEFT and llama.cpp together."""

import filecmp
import os
import shutil
import subprocess
from functools import partial

import llama_cpp
import ratios
from quantizing import MODEL, Quiet, build
from timing import Case, Row, script

EVERY_LAYER, RUN = "every-layer", "run"


def save_next_checkpoint() -> None:
    """As a trainer does that keeps only its last one."""
    earlier = os.listdir(RUN)
    step = max((int(name.rpartition("-")[2]) for name in earlier), default=0) + 1
    subprocess.run(
        script("adapters.py", "write", MODEL, f"{RUN}/checkpoint-{step}", str(step), "q_proj", "v_proj"),
        check=True,
    )
    for name in earlier:
        shutil.rmtree(f"{RUN}/{name}")


def make_cases() -> dict[str, Case]:
    threads, new_folder = len(os.sched_getaffinity(0)), partial(os.mkdir, "out")
    peft = partial(script, "adapters.py", "merge", MODEL)
    quantize = llama_cpp.program("quantize", "bf16.gguf", "out/m.gguf", "q4_k_m", threads)
    return {
        "merge": Case(
            "merging all linear layers",
            build(MODEL, "keep", "out", "--target", "safetensors", "--lora", EVERY_LAYER),
            (MODEL,),
        ),
        "peft": Quiet("PEFT's load, merge and save", peft(EVERY_LAYER, "out"), (MODEL,)),
        "next": Case(
            "the next checkpoint to q4_k_m",
            build(MODEL, "q4_k_m", "tuned.gguf", "--lora", RUN, "--incremental"),
            (MODEL, "tuned.gguf"),
            save_next_checkpoint,
        ),
        "peft_next": Quiet("PEFT, query and value only", peft("query-and-value", "out"), (MODEL,)),
        "convert": Quiet(
            "llama.cpp's converter",
            llama_cpp.converter("merged", "out/m.gguf", "bf16"),
            ("merged",),
            new_folder,
        ),
        "quantize": Quiet("llama-quantize", quantize, ("bf16.gguf",), new_folder),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(cases, {"merge": 146, "next": 32})
    steps = zip(*(cases[name].seconds for name in ("peft_next", "convert", "quantize")), strict=True)
    theirs = Case("PEFT and llama.cpp's two steps", [], seconds=list(map(sum, steps)))
    subprocess.run(build(MODEL, "q4_k_m", "clean.gguf", "--lora", RUN), stdout=subprocess.DEVNULL, check=True)
    is_equal = filecmp.cmp("clean.gguf", "tuned.gguf", shallow=False)
    return [
        ratios.faster(cases, "merge", "peft", 3),
        ratios.memory(cases, "merge", 120),
        ratios.faster(cases | {"theirs": theirs}, "next", "theirs", 15),
        (cases["next"].title, "the bytes of a clean build", "equal" if is_equal else "different", is_equal),
    ]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("language_models.py", "write-1b", MODEL), check=True)
    subprocess.run(script("adapters.py", "write", MODEL, EVERY_LAYER, "0", "_proj"), check=True)
    subprocess.run(
        script("adapters.py", "write", MODEL, "query-and-value", "0", "q_proj", "v_proj"), check=True
    )
    os.mkdir(RUN)
    save_next_checkpoint()
    os.sync()
    for command in (
        cases["next"].command,
        build(MODEL, "keep", "merged", "--target", "safetensors", "--lora", "query-and-value"),
        build("merged", "bf16", "bf16.gguf"),
    ):
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
