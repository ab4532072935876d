"""The delta from SmolLM2-135M to a short fine-tune of all its weights, beside `zstd --patch-from`."""

import filecmp
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import ratios
from quantizing import Quiet, build
from timing import STREAMPACK, Case, Row, script

FINE_TUNE = Path(__file__).resolve().parents[2] / "tests/helpers/programs/fine_tune.py"
# For each dtype, the target and its file of weights. zstd is given only that file.
OUTPUTS = {"bf16": ("safetensors", "model.safetensors"), "q4_k_m": ("gguf", "model.gguf")}


def remove(path: str) -> None:
    Path(path).unlink(missing_ok=True)


def make_cases() -> dict[str, Case]:
    cases = {}
    for dtype, (_, weights) in OUTPUTS.items():
        old, new = folders = f"old-{dtype}", f"new-{dtype}"
        ours = [STREAMPACK, "delta", old, new, "-o", f"{dtype}.delta", "--quiet", "--json"]
        cases[dtype] = Case(f"delta, {dtype}", ours, folders, partial(remove, f"{dtype}.delta"))
        for name, flags in (("zstd", []), ("zstd -T0", ["-T0"])):
            patch = f"{dtype}{''.join(flags)}.zst"
            theirs = ["zstd", "-q", *flags, f"--patch-from={old}/{weights}", f"{new}/{weights}", "-o", patch]
            cases[f"{name}, {dtype}"] = Quiet(f"{name}, {dtype}", theirs, folders, partial(remove, patch))
    cases["apply"] = Case(
        "apply, bf16",
        [STREAMPACK, "apply", "shipped.delta", "out", "--quiet", "--json"],
        ("out", "shipped.delta"),
        partial(shutil.copytree, "old-bf16", "out"),
    )
    return cases


def smaller(cases: dict[str, Case], dtype: str) -> Row:
    ours = os.path.getsize(f"{dtype}.delta")
    theirs = min(os.path.getsize(f"{dtype}{flag}.zst") for flag in ("", "-T0"))
    whole = os.path.getsize(f"new-{dtype}/{OUTPUTS[dtype][1]}")
    sizes = "{:.1f} MiB against {:.1f}, of {:.1f}".format(
        *(size / (1 << 20) for size in (ours, theirs, whole))
    )
    return cases[dtype].title, "smaller than zstd's", sizes, ours < theirs


def goals(cases: dict[str, Case]) -> list[Row]:
    shutil.rmtree("out", ignore_errors=True)
    cases["apply"].prepare()
    for command in (cases["apply"].command, [STREAMPACK, "verify", "out"]):
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    is_equal = filecmp.cmp("out/model.safetensors", "new-bf16/model.safetensors", shallow=False)
    return [
        *(smaller(cases, dtype) for dtype in OUTPUTS),
        *(
            ratios.faster(cases, dtype, f"{name}, {dtype}", 3)
            for dtype in OUTPUTS
            for name in ("zstd", "zstd -T0")
        ),
        (cases["apply"].title, "the bytes of the new build", "equal" if is_equal else "different", is_equal),
    ]


def prepare(cases: dict[str, Case]) -> None:
    run = partial(subprocess.run, stdout=subprocess.DEVNULL, check=True)
    run(script("real_models.py", "instruct", "base"))
    os.mkdir("kept")
    run([sys.executable, FINE_TUNE, "base", "run", "kept", "full"])
    for dtype, (target, _) in OUTPUTS.items():
        for side, source in (("old", "base"), ("new", "kept/checkpoint-4")):
            run(build(source, dtype, f"{side}-{dtype}", "--target", target))
    for folder in ("run", "kept"):
        shutil.rmtree(folder)
    run([STREAMPACK, "delta", "old-bf16", "new-bf16", "-o", "shipped.delta", "--quiet"])
