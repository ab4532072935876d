"""Edits that try to slip past a file's size and times."""

import os

import numpy as np
import onnx
import pytest
from numpy.lib.format import open_memmap
from onnx import TensorProto
from support import contents, layers, mlp, random, save, stored

import streampack
from streampack.storage import sources as source_files


def overwrite_last_value(path, value):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(value).tobytes())


def last_value(source, out):
    streampack.build(source, out, target="pack", incremental=True)
    with streampack.open(out) as pack:
        return pack["w0"][-1, -1]


@pytest.mark.parametrize("tick", [20_000_000, 1_000_000_000], ids=["20 ms", "1 s"])
def test_edits_of_the_same_size_within_one_clock_tick(tmp_path, out, monkeypatch, tick):
    """File times are rounded here, and syncs are free, so that many edits do share a tick."""
    real = source_files.Stamp.of.__func__

    def coarse(cls, status):
        stamp = real(cls, status)
        return stamp._replace(mtime_ns=stamp.mtime_ns // tick * tick, ctime_ns=stamp.ctime_ns // tick * tick)

    monkeypatch.setattr(source_files.Stamp, "of", classmethod(coarse))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    source = save(tmp_path / "m", layers(1))
    for value in range(40):
        overwrite_last_value(source, value)
        assert last_value(source, out) == value


def test_an_edit_with_the_mtime_put_back(tmp_path, out):
    source = save(tmp_path / "m", layers(1))
    before = source.stat()
    for value in range(5):
        overwrite_last_value(source, value)
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert last_value(source, out) == value


def test_a_file_swapped_for_one_of_the_same_size_and_mtime(tmp_path, out):
    for seed in range(3):
        blob = save(tmp_path / f"blob{seed}", {"w0": random(seed, 40, 40)})
        os.utime(blob, (0, 0))
    for seed in range(3):
        (tmp_path / "m").unlink(missing_ok=True)
        (tmp_path / "m").symlink_to(f"blob{seed}")
        assert last_value(tmp_path / "m", out) == random(seed, 40, 40)[-1, -1]


@pytest.mark.parametrize("too_large_to_sync", [False, True])
def test_edits_through_open_memmap(tmp_path, out, monkeypatch, too_large_to_sync):
    if too_large_to_sync:
        monkeypatch.setattr(source_files, "_QUICK_TO_SYNC", 0)
    mapped = open_memmap(tmp_path / "w.npy", "w+", np.float32, (40, 40))
    model = mlp(layers(1))
    weight = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weight, "w.npy", mapped.offset, mapped.nbytes)
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    for value in range(5):
        # The mapping stays open and is never flushed, so its page would stay dirty.
        mapped[-1, -1] = value
        assert last_value(tmp_path / "m.onnx", out) == value
    assert stored(out) == contents({"w0": mapped})
