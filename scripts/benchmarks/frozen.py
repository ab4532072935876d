"""Translating a frozen TensorFlow graph of 1.5 GB to ONNX, in f32."""

import os
import subprocess

import ratios
from conversion import WRITE_ZEROS
from timing import STREAMPACK, Case, Row, script


def make_cases() -> dict[str, Case]:
    cached = ("model.pb",)
    return {
        "floor": Case("writing and syncing 1.5 GB of zeros", ["sh", "-c", WRITE_ZEROS.replace("128", "179")]),
        "ours": Case(
            "from a GraphDef",
            [STREAMPACK, "build", "model.pb", "-o", "out", "--target", "onnx", "--json"],
            cached,
        ),
        "tf2onnx": Case("tf2onnx", script("rivals.py", "tf2onnx", "model.pb", "out"), cached),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    return [ratios.faster(cases, "ours", "tf2onnx", 5), ratios.memory(cases, "ours", 160)]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("models.py", "write-graphdef", "model.pb"), check=True)
    os.sync()
