"""Ten times the tensors, and ten times the ops."""

import os
import subprocess
import time
from functools import partial

import ratios
from conversion import QUICK_REPEATS, build
from timing import Case, Row, script

CHANGED_GRAPH = 0.25  # of the full build
MODELS = {
    "small": ("write-many", "small", "16", "1"),
    "10,000 tensors": ("write-many", "some", "10000"),
    "100,000 tensors": ("write-many", "many", "100000"),
    "the same bytes in 128 tensors": ("write-few", "few", "100000"),
    "5,000 ops": ("write-graph", "short", "5000"),
    "50,000 ops": ("write-graph", "long", "50000"),
}


def _change(*arguments: str) -> None:
    subprocess.run(script("large_models.py", *arguments), check=True)
    time.sleep(0.1)


def make_cases() -> dict[str, Case]:
    cases = {
        folder: Case(title, build(folder), (folder,))
        for title, (_, folder, *_) in MODELS.items()
        if folder != "small"
    }
    for title, change, file in (
        ("100,000 tensors", "change-shard", "many/model-00050-of-00160.safetensors"),
        ("50,000 ops", "change-weights", "long/weights50"),
    ):
        folder = MODELS[title][1]
        command = build(folder, f"out-{folder}", "--incremental")
        update = partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)
        cases[f"{folder}_changed"] = Case(
            f"{title}, one file changed", command, (file,), partial(_change, change, file)
        )
        cases[f"{folder}_noop"] = Case(f"{title}, nothing changed", command, (), update, QUICK_REPEATS)
    command = build("small", "out-small", "--incremental")
    return cases | {"small_noop": Case("16 tensors, nothing changed", command, repeats=QUICK_REPEATS)}


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(
        cases, {"few": 128, "many": 100_000, "many_changed": 625, "long": 12_500, "long_changed": 78}
    )
    ratios.check_converted(cases, dict.fromkeys(("many_noop", "long_noop", "small_noop"), 0))
    return [ratios.at_most(cases, "many", "few", 2)] + [
        row
        for large, small, mib, share in (("many", "some", 200, 1 / 3), ("long", "short", 300, CHANGED_GRAPH))
        for row in (
            ratios.at_most(cases, large, small, 12),
            ratios.memory(cases, large, mib),
            ratios.at_most(cases, f"{large}_changed", large, share),
            ratios.memory(cases, f"{large}_changed", 300),
            ratios.at_most(cases, f"{large}_noop", "small_noop", 2),
        )
    ]


def prepare(cases: dict[str, Case]) -> None:
    for arguments in MODELS.values():
        subprocess.run(script("large_models.py", *arguments), check=True)
    os.sync()
    for name in ("many_noop", "long_noop", "small_noop"):
        subprocess.run(cases[name].command, stdout=subprocess.DEVNULL, check=True)
