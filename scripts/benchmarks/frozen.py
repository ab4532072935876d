"""Translating a frozen TensorFlow graph of 1.5 GB to ONNX, MACE and Barracuda."""

import os
import subprocess

import ratios
from conversion import io_baseline
from timing import STREAMPACK, Case, Row, script


def _to(target: str, title: str, *flags: str) -> Case:
    return Case(
        title,
        [STREAMPACK, "build", "model.pb", "-o", "out", "--target", target, *flags, "--json"],
        ("model.pb",),
    )


def make_cases() -> dict[str, Case]:
    cached = ("model.pb",)
    return {
        "io_baseline": io_baseline("model.pb", 1_496_000_000),
        "ours": Case(
            "from a GraphDef",
            [STREAMPACK, "build", "model.pb", "-o", "out", "--target", "onnx", "--json"],
            cached,
        ),
        "mace": _to("mace", "to MACE"),
        "mace-cpp": _to("mace-cpp", "to mace-cpp, f16", "--dtype", "f16", "--embed", "incbin"),
        "barracuda": _to("barracuda", "to Barracuda"),
        "tf2onnx": Case("tf2onnx", script("rivals.py", "tf2onnx", "model.pb", "out"), cached),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    return [
        ratios.faster(cases, "ours", "tf2onnx", 5),
        *(ratios.memory(cases, name, 160) for name in ("ours", "mace", "mace-cpp", "barracuda")),
    ]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("models.py", "write-graphdef", "model.pb"), check=True)
    os.sync()
