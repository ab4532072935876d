"""Reading 2 GiB of f32 from PyTorch and zarr, and exporting it to safetensors, as f16."""

import os
import shutil
import subprocess
from pathlib import Path

import ratios
from conversion import build, io_baseline
from timing import Case, Row, script

TRANSPOSED = 2.5  # times a plain tensor


def make_cases() -> dict[str, Case]:
    def ours(title: str, source: str, *options: str) -> Case:
        return Case(title, build(source, "out", *options), (source,))

    def edit() -> None:
        subprocess.run(script("models.py", "edit-zarr", "edited.zarr"), check=True)

    return {
        "io_baseline": io_baseline("model.safetensors", 1 << 30),
        "safetensors": ours("from safetensors", "model.safetensors"),
        "pytorch": ours("from PyTorch", "model.pt"),
        "transposed": ours("from one transposed tensor", "transposed.pt"),
        "scratch": ours("from that tensor, through scratch files", "transposed.pt", "--max-memory", "40M"),
        "zarr": ours("from zarr with zstd", "model.zarr"),
        "zarr_own": Case(
            "zarr's own read", script("rivals.py", "zarr_read", "model.zarr", "out"), ("model.zarr",)
        ),
        "zarr_changed": Case(
            "one zarr array changed",
            build("edited.zarr", "out-edited", "--incremental"),
            ("edited.zarr",),
            edit,
        ),
        "pack": ours("to pack", "model.safetensors", "--target", "pack"),
        "export_changed": Case(
            "to 8 safetensors shards, one tensor changed",
            build(
                "edited.safetensors",
                "out-shards",
                "--incremental",
                "--target",
                "safetensors",
                "--max-shard-size",
                "128M",
            ),
            ("edited.safetensors",),
            lambda: subprocess.check_output(script("models.py", "edit", "edited.safetensors")),
        ),
        "export": ours("to safetensors", "model.safetensors", "--target", "safetensors"),
        "torch": Case(
            "safetensors + torch",
            script("rivals.py", "safetensors_torch", "model.safetensors", "out"),
            ("model.safetensors",),
        ),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(cases, dict.fromkeys(("safetensors", "pytorch", "zarr", "pack", "export"), 128))
    ratios.check_converted(cases, {"transposed": 1, "scratch": 1, "zarr_changed": 1, "export_changed": 1})
    store = sum(path.stat().st_size for path in Path("edited.zarr").rglob("*") if path.is_file())
    read = max(report["bytes_read"] for report in cases["zarr_changed"].reports) / store
    shards = max(
        sum(name.endswith(".safetensors") for name in report["files_written"])
        for report in cases["export_changed"].reports
    )
    return [
        ratios.at_most(cases, "pytorch", "safetensors", 1.2),
        ratios.memory_beside(cases, "pytorch", "safetensors", 1.2),
        ratios.at_most(cases, "transposed", "safetensors", TRANSPOSED),
        ratios.memory_beside(cases, "transposed", "safetensors", 1.2),
        ratios.at_most(cases, "zarr", "zarr_own", 1),
        (cases["zarr_changed"].title, "reads under 2% of the store", f"{read:.1%}", read < 0.02),
        ratios.at_most(cases, "export", "pack", 1.15),
        ratios.faster(cases, "export", "torch", 5),
        (cases["export_changed"].title, "writes one shard", str(shards), shards == 1),
    ]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("models.py", "write-checkpoints", "."), check=True)
    shutil.copy("model.safetensors", "edited.safetensors")
    os.sync()
    for name in ("zarr_changed", "export_changed"):
        subprocess.run(cases[name].command, stdout=subprocess.DEVNULL, check=True)
