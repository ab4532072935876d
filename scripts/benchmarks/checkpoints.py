"""Reading 2 GiB of f32 from PyTorch and zarr, and exporting it to safetensors, as f16."""

import os
import subprocess
from pathlib import Path

import ratios
from conversion import build, floor
from timing import Case, Row, script


def make_cases() -> dict[str, Case]:
    def ours(title: str, source: str, *options: str) -> Case:
        return Case(title, build(source, "out", *options), (source,))

    def edit() -> None:
        subprocess.run(script("models.py", "edit-zarr", "edited.zarr"), check=True)

    return {
        "floor": floor("model.safetensors", 2 << 30, "the floor of an export, which writes 2 GiB"),
        "safetensors": ours("from safetensors", "model.safetensors"),
        "pytorch": ours("from PyTorch", "model.pt"),
        "transposed": ours("from one transposed tensor", "transposed.pt"),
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
        "export": ours("to safetensors", "model.safetensors", "--target", "safetensors"),
        "torch": Case(
            "safetensors + torch",
            script("rivals.py", "safetensors_torch", "model.safetensors", "out"),
            ("model.safetensors",),
        ),
    }


def goals(cases: dict[str, Case]) -> list[Row]:
    ratios.check_converted(cases, dict.fromkeys(("safetensors", "pytorch", "zarr", "export"), 128))
    ratios.check_converted(cases, {"transposed": 1, "zarr_changed": 1})
    store = sum(path.stat().st_size for path in Path("edited.zarr").rglob("*") if path.is_file())
    read = max(report["bytes_read"] for report in cases["zarr_changed"].reports) / store
    return [
        ratios.at_most(cases, "pytorch", "safetensors", 1.2),
        ratios.memory_beside(cases, "pytorch", "safetensors", 1.2),
        ratios.at_most(cases, "transposed", "safetensors", 4),
        ratios.memory_beside(cases, "transposed", "safetensors", 1.2),
        ratios.at_most(cases, "zarr", "zarr_own", 1),
        (cases["zarr_changed"].title, "reads under 2% of the store", f"{read:.1%}", read < 0.02),
        ratios.faster(cases, "export", "torch", 2.5),
    ]


def prepare(cases: dict[str, Case]) -> None:
    subprocess.run(script("models.py", "write-checkpoints", "."), check=True)
    os.sync()
    subprocess.run(cases["zarr_changed"].command, stdout=subprocess.DEVNULL, check=True)
