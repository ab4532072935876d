"""From a Sloika model of 100 MB to Flappie's header."""

import os
import subprocess

import ratios
from timing import STREAMPACK, Case, Row, script


def make_cases() -> dict[str, Case]:
    cached = ("model.pkl",)
    command = [STREAMPACK, "build", "model.pkl", "-o", "out", "--target", "flappie", "--json"]
    return {
        "ours": Case("to a Flappie header", command, cached),
        "python": Case(
            "formatting each value in Python", script("rivals.py", "hex_by_value", "model.pkl", "out"), cached
        ),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    return [ratios.faster(cases, "ours", "python", 5), ratios.memory(cases, "ours", 160)]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("models.py", "write-sloika", "model.pkl"), check=True)
    os.sync()
