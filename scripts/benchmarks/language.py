"""A language model of 1.2 billion bf16 weights, from the page cache and from the disk."""

import os
import shutil
import subprocess
from functools import partial

import ratios
from conversion import build
from timing import Case, Row, drop_cached, script

MODEL, EDITED = "llama.safetensors", "llama-edited.safetensors"
OUTPUT_BYTES = 2_471_628_800


def make_cases() -> dict[str, Case]:
    baseline, export = script("io_baseline.py", MODEL, str(OUTPUT_BYTES)), ("--target", "safetensors")
    cached, drop = (MODEL,), partial(drop_cached, MODEL)
    edit = partial(
        subprocess.run, script("language_models.py", "edit", EDITED, "layers.15.mlp.up"), check=True
    )
    return {
        "io_baseline": Case("the I/O baseline", baseline, cached),
        "torch": Case("safetensors + torch", script("rivals.py", "safetensors_torch", MODEL, "out"), cached),
        "f16": Case("to safetensors in f16", build(MODEL, "out", *export), cached),
        "int8": Case("to safetensors in int8", build(MODEL, "out", *export, "--dtype", "int8"), cached),
        "hash": Case("hashing the source", script("hash.py", MODEL), cached),
        "changed": Case(
            "to c, one tensor changed", build(EDITED, "out-llama", "--incremental"), (EDITED,), edit
        ),
        "cold_baseline": Case("the I/O baseline, uncached", baseline, prepare=drop),
        "cold": Case("to safetensors in f16, uncached", build(MODEL, "out", *export), prepare=drop),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(cases, {"f16": 146, "cold": 146, "int8": 146 + 113, "changed": 1})
    return [
        ratios.at_most(cases, "f16", "io_baseline", 1.4),
        ratios.at_most(cases, "cold", "cold_baseline", 1.4),
        ratios.faster(cases, "f16", "torch", 6),
        ratios.memory(cases, "f16", 64),
        ratios.at_most(cases, "int8", "f16", 1.2),
        ratios.at_most(cases, "changed", "hash", 2),
    ]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("language_models.py", "write", MODEL), check=True)
    shutil.copy(MODEL, EDITED)
    os.sync()
    subprocess.run(cases["changed"].command, stdout=subprocess.DEVNULL, check=True)
