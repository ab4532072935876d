"""Times whole processes in shuffled order, and prints each against its goal.

This process imports nothing large: on Linux a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
STREAMPACK = str(Path(sys.executable).with_name("streampack"))
NEEDED_SPACE = 22 << 30
SHARD = "sharded/model-00003-of-00008.safetensors"
# As many bytes as every converter has to write: it shows how much of a time is the disk's.
WRITE_ZEROS = "mkdir out && dd if=/dev/zero of=out/zeros bs=8M count=128 conv=fsync status=none"
QUICK_REPEATS = 5  # runs of a tenth of a second are noisier, and cheap to repeat


@dataclass
class Case:
    title: str
    command: list[str]
    cached: tuple[str, ...] = ()
    prepare: Callable[[], None] = lambda: None
    repeats: int = 1
    seconds: list[float] = field(default_factory=list)
    peak_mib: float = 0
    reports: list[dict] = field(default_factory=list)

    def measure(self) -> None:
        shutil.rmtree("out", ignore_errors=True)
        self.prepare()
        for path in self.cached:
            subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
        os.sync()
        for _ in range(self.repeats):
            started = time.perf_counter()
            with subprocess.Popen(self.command, stdout=subprocess.PIPE) as process:
                output = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
            self.seconds.append(time.perf_counter() - started)
            if status:
                sys.exit(f"{self.title} failed: {self.command}")
            self.peak_mib = max(self.peak_mib, usage.ru_maxrss / 1024)
            if self.command[0] == STREAMPACK:
                self.reports.append(json.loads(output))


def script(name: str, *arguments: str) -> list[str]:
    return [sys.executable, str(HERE / name), *arguments]


def build(source: str, output: str = "out", *options: str) -> list[str]:
    return [STREAMPACK, "build", source, "-o", output, "--dtype", "f16", "--json", *options]


def make_cases() -> dict[str, Case]:
    def edit(path: str) -> Callable[[], None]:
        return lambda: subprocess.run(script("models.py", "edit", path), check=True)

    def rival(title: str, name: str, source: str, cached: tuple[str, ...]) -> Case:
        return Case(title, script("rivals.py", name, source, "out"), cached)

    weights, graph, huge = ("model.safetensors",), ("model.onnx.data",), ("huge.safetensors",)
    return {
        "cp": Case("cp + sync", ["sh", "-c", "mkdir out && cp model.safetensors out && sync out/*"], weights),
        "floor": Case("writing and syncing 1 GiB of zeros", ["sh", "-c", WRITE_ZEROS]),
        "torch": rival("safetensors + torch", "safetensors_torch", "model.safetensors", weights),
        "ir": rival("streaming onnx-ir script", "onnx_ir_streaming", "model.onnx", graph),
        "ort": rival("onnxruntime's float16 converter", "onnxruntime_float16", "model.onnx", graph),
        "numpy": Case(
            'python -c "import numpy"', [sys.executable, "-c", "import numpy"], repeats=QUICK_REPEATS
        ),
        "full": Case("full build from safetensors", build("model.safetensors"), weights),
        "onnx": Case("full build from ONNX", build("model.onnx", "out", "--target", "onnx"), graph),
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
        "noop": Case(
            "nothing changed", build("model.safetensors", "out-noop", "--incremental"), repeats=QUICK_REPEATS
        ),
    }


def goals(cases: dict[str, Case]) -> list[tuple[str, str, str, bool]]:
    """What is measured, the goal, the result, and whether it holds."""

    def ratios(top: str, bottom: str) -> list[float]:
        return [
            statistic(cases[top].seconds) / statistic(cases[bottom].seconds) for statistic in (min, median)
        ]

    def at_most(ours: str, theirs: str, limit: float) -> tuple[str, str, str, bool]:
        found = ratios(ours, theirs)
        goal = f"at most {limit}x {cases[theirs].title}"
        return cases[ours].title, goal, "{:.2f}x, {:.2f}x".format(*found), max(found) <= limit

    def faster(ours: str, theirs: str, factor: float) -> tuple[str, str, str, bool]:
        found = ratios(theirs, ours)
        goal = f"{factor}x faster than {cases[theirs].title}"
        return cases[ours].title, goal, "{:.2f}x, {:.2f}x".format(*found), min(found) >= factor

    def memory(name: str, limit: int) -> tuple[str, str, str, bool]:
        peak = cases[name].peak_mib
        return cases[name].title, f"peak memory at most {limit} MiB", f"{peak:.0f} MiB", peak <= limit

    # The changed tensor is read again to be converted.
    allowed = os.path.getsize(SHARD) * 17 / 16
    read = max(report["bytes_read"] for report in cases["sharded"].reports)
    return [
        at_most("full", "cp", 0.8),
        faster("full", "torch", 4),
        faster("onnx", "ir", 2.5),
        faster("onnx", "ort", 6),
        at_most("changed", "cp", 0.4),
        (
            cases["sharded"].title,
            "reads one 256 MiB shard and that tensor",
            f"{read >> 20} MiB",
            read <= allowed,
        ),
        at_most("noop", "numpy", 1),
        *(memory(name, 100) for name in ("full", "huge")),
        *(memory(name, 160) for name in ("onnx", "onnx_c", "inline", "huge_onnx")),
    ]


def check_work_was_done(cases: dict[str, Case]) -> None:
    expected = {"full": 128, "onnx": 128, "onnx_c": 128, "changed": 1, "sharded": 1, "noop": 0}
    for name, converted in expected.items():
        if any(report["converted"] != converted for report in cases[name].reports):
            sys.exit(f"{cases[name].title}: expected {converted} converted tensors")


def run(rounds: int) -> bool:
    print("Writing the models", file=sys.stderr)
    subprocess.run(script("models.py", "write", "."), check=True)
    os.sync()
    cases = make_cases()
    for name in ("changed", "sharded", "noop"):
        subprocess.run(cases[name].command, stdout=subprocess.DEVNULL, check=True)
    order = list(cases.values())
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        random.Random(number).shuffle(order)
        for case in order:
            case.measure()
    check_work_was_done(cases)

    print("| Command | Minimum, s | Median, s | Peak memory, MiB |\n|---|---|---|---|")
    for case in cases.values():
        print(
            f"| {case.title} | {min(case.seconds):.3f} | {median(case.seconds):.3f} | {case.peak_mib:.0f} |"
        )
    print("\n| Case | Goal | Measured (minimum, median) | |\n|---|---|---|---|")
    rows = goals(cases)
    for title, goal, result, holds in rows:
        print(f"| {title} | {goal} | {result} | {'met' if holds else 'MISSED'} |")
    return all(row[3] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--folder", type=Path, default=HERE.parents[1] / "build", help="on the disk to measure"
    )
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(arguments.folder).free < NEEDED_SPACE:
        sys.exit(f"the benchmark needs {NEEDED_SPACE >> 30} GiB free in {arguments.folder}")
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.folder.resolve()) as work:
        os.chdir(work)
        return 0 if run(arguments.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
