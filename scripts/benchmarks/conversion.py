"""Converting 2 GiB of f32 to f16: in full, after a change, and while watching."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median

import ratios
from timing import STREAMPACK, Case, Resumed, Row, Stopped, Watched, script

QUIET_PERIOD = 0.3
SHARD = "sharded/model-00003-of-00008.safetensors"
QUICK_REPEATS = 5  # runs of a tenth of a second are noisier, and cheap to repeat


def build(source: str, output: str = "out", *options: str) -> list[str]:
    return [STREAMPACK, "build", source, "-o", output, "--dtype", "f16", "--json", *options]


def io_baseline(source: str, written: int, title: str = "the I/O baseline") -> Case:
    return Case(title, script("io_baseline.py", source, str(written)), (source,))


def make_cases() -> dict[str, Case]:
    def edit(path: str) -> Callable[[], None]:
        return lambda: subprocess.check_output(script("models.py", "edit", path))

    def rival(title: str, name: str, source: str, cached: tuple[str, ...]) -> Case:
        return Case(title, script("rivals.py", name, source, "out"), cached)

    def watched(title: str, how: str, from_rename: bool = False) -> Case:
        command = build("edited.safetensors", "out-edited", "--watch")
        return Watched(
            title,
            command,
            ("edited.safetensors",),
            save=script("models.py", how, "edited.safetensors"),
            from_rename=from_rename,
        )

    weights, graph, huge = ("model.safetensors",), ("model.onnx.data",), ("huge.safetensors",)
    return {
        "cp": Case("cp + sync", ["sh", "-c", "mkdir out && cp model.safetensors out && sync out/*"], weights),
        "io_baseline": io_baseline("model.safetensors", 1 << 30),
        "torch": rival("safetensors + torch", "safetensors_torch", "model.safetensors", weights),
        "ir": rival("streaming onnx-ir script", "onnx_ir_streaming", "model.onnx", graph),
        "ort": rival("onnxruntime's float16 converter", "onnxruntime_float16", "model.onnx", graph),
        "numpy": Case(
            'python -c "import numpy"', [sys.executable, "-c", "import numpy"], repeats=QUICK_REPEATS
        ),
        "full": Case("full build from safetensors", build("model.safetensors"), weights),
        "onnx": Case("full build from ONNX", build("model.onnx", "out", "--target", "onnx"), graph),
        "ort_int8": rival("onnxruntime's quantize_dynamic", "onnxruntime_int8", "model.onnx", graph),
        "int8": Case(
            "int8 from ONNX", build("model.onnx", "out", "--target", "onnx", "--dtype", "int8"), graph
        ),
        "compute": Case(
            "--compute f16", build("model.onnx", "out", "--target", "onnx", "--compute", "f16"), graph
        ),
        "onnx_c": Case("full build from ONNX, target c", build("model.onnx"), graph),
        "inline": Case("full build from 1.9 GB inline ONNX", build("inline.onnx"), ("inline.onnx",)),
        "huge": Case("one 4 GiB tensor, safetensors", build("huge.safetensors"), huge),
        "huge_onnx": Case("one 4 GiB tensor, ONNX", build("huge.onnx"), huge),
        "changed": Case(
            "one tensor changed",
            build("edited.safetensors", "out-edited", "--incremental"),
            ("edited.safetensors",),
            edit("edited.safetensors"),
        ),
        "sharded": Case(
            "one tensor changed, 8 shards",
            build("sharded", "out-sharded", "--incremental"),
            (SHARD,),
            edit(SHARD),
        ),
        "hash": Case("hashing the source", script("hash.py", "model.safetensors"), weights),
        "watch": watched("watch, from the return of save_file", "save"),
        "watch_rename": watched("watch, from save_file's rename", "save", from_rename=True),
        "watch_synced": watched("watch, from a synced edit in place", "edit"),
        "resumed": Resumed("full build after kill -9 at 80%", build("model.safetensors"), weights),
        "stopped": Stopped("SIGTERM to exit", build("model.safetensors"), weights),
        "noop": Case(
            "nothing changed", build("model.safetensors", "out-noop", "--incremental"), repeats=QUICK_REPEATS
        ),
    }


def headline_goals(cases: dict[str, Case]) -> list[Row]:
    return [
        ratios.at_most(cases, "full", "io_baseline", 1.4),
        ratios.faster(cases, "full", "torch", 6),
        ratios.memory(cases, "full", 64),
        ratios.at_most(cases, "int8", "onnx", 1.2),
        ratios.at_most(cases, "changed", "hash", 2),
        ratios.at_most(cases, "noop", "numpy", 1),
    ]


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(
        cases, dict.fromkeys(("full", "onnx", "onnx_c", "compute"), 128) | {"noop": 0, "int8": 256}
    )
    ratios.check_converted(
        cases, dict.fromkeys(("changed", "sharded", "watch", "watch_rename", "watch_synced"), 1)
    )

    at_most, faster, memory = (
        partial(goal, cases) for goal in (ratios.at_most, ratios.faster, ratios.memory)
    )

    def after_quiet(name: str) -> Row:
        found = [(of(cases[name].seconds) - QUIET_PERIOD) / of(cases["hash"].seconds) for of in (min, median)]
        goal = f"at most the quiet period and 1.5x {cases['hash'].title}"
        return cases[name].title, goal, "{:.2f}x, {:.2f}x".format(*found), max(found) <= 1.5

    redone = max(report["bytes_read"] for report in cases["resumed"].reports) / (2 << 30)
    slowest_stop = max(cases["stopped"].seconds)
    # The changed tensor is read again to be converted.
    allowed = os.path.getsize(SHARD) * 17 / 16
    read = max(report["bytes_read"] for report in cases["sharded"].reports)
    return [
        *headline_goals(cases),
        at_most("full", "cp", 0.6),
        faster("onnx", "ir", 2.5),
        faster("onnx", "ort", 6),
        faster("int8", "ort_int8", 5),
        faster("compute", "ort", 6),
        at_most("changed", "cp", 0.4),
        (
            cases["sharded"].title,
            "reads one 256 MiB shard and that tensor",
            f"{read >> 20} MiB",
            read <= allowed,
        ),
        after_quiet("watch"),
        after_quiet("watch_rename"),
        after_quiet("watch_synced"),
        (cases["resumed"].title, "reads at most a third as much", f"{redone:.0%} at worst", redone <= 1 / 3),
        (cases["stopped"].title, "at most 1 s", f"{slowest_stop:.2f} s at worst", slowest_stop <= 1),
        memory("huge", 64),
        *(memory(name, 160) for name in ("onnx", "onnx_c", "inline", "huge_onnx", "int8", "compute")),
    ]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("models.py", "write", "."), check=True)
    os.sync()
    for name in ("changed", "sharded", "noop"):
        subprocess.run(cases[name].command, stdout=subprocess.DEVNULL, check=True)
