"""The headline rows of the other suites, in under five minutes."""

import os
import subprocess

import checkpoints
import conversion
import ratios
import scale
from timing import Case, Row, script

TAKEN = {
    conversion: ("io_baseline", "torch", "numpy", "full", "onnx", "int8", "hash", "changed", "noop"),
    checkpoints: ("transposed",),
    scale: ("long", "long_changed"),
}


def make_cases() -> dict[str, Case]:
    return {name: suite.make_cases()[name] for suite, names in TAKEN.items() for name in names}


def goals(cases: dict[str, Case]) -> list[Row]:
    converted = {"full": 128, "onnx": 128, "int8": 256, "changed": 1, "noop": 0, "transposed": 1}
    ratios.check_converted(cases, converted | {"long": 12_500, "long_changed": 78})
    return [
        *conversion.headline_goals(cases),
        ratios.at_most(cases, "transposed", "full", checkpoints.TRANSPOSED),
        ratios.at_most(cases, "long_changed", "long", scale.CHANGED_GRAPH),
    ]


def prepare(cases: dict[str, Case]) -> None:
    for command in ("write-headline", "write-transposed"):
        subprocess.run(script("models.py", command, "."), check=True)
    subprocess.run(script("large_models.py", *scale.MODELS["50,000 ops"]), check=True)
    os.sync()
    for name in ("changed", "noop", "long_changed"):
        subprocess.run(cases[name].command, stdout=subprocess.DEVNULL, check=True)
