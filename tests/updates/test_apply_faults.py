"""Fails or kills `apply` at every file operation in turn, as test_fault_injection.py does to a build."""

import os
import subprocess
import time
from contextlib import closing, suppress
from itertools import count

import numpy as np
import pytest
from deltas import assert_arrived, copy, ship
from exports import CONTAINERS, assert_one_build
from faults import FAULTS, FaultyDisk, Killed
from readers import assert_old_or_new
from support import COMMAND, contents, data_file, layers, mlp, random, save_model, stored, value

import streampack
from streampack.core import option_table

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_waiting")]

FIRST = layers(2)
SECOND = FIRST | {"w1": random(10, 40, 40)}
THIRD = {"w0": random(11, 40, 40), "w1": random(12, 40, 40)}
# The new model, and the options of both builds.
SCENARIOS = {
    "append": (SECOND, {"target": "c"}),
    "new data file": (SECOND, {"target": "onnx", "incremental": False}),
    "one file": (SECOND, CONTAINERS["one file"]),
    "shards": (THIRD, CONTAINERS["shards"]),
    "zarr": ({"w0": random(13, 20, 80)}, CONTAINERS["zarr"]),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_fault_at_any_operation(tmp_path, monkeypatch, scenario, fault):
    # For speed. FaultyDisk keeps its own account of syncs.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(option_table, "usable_cores", lambda: 1)
    due, options = SCENARIOS[scenario]
    sources = (save_model(tmp_path / f"{n}.onnx", mlp(model)) for n, model in enumerate([FIRST, due]))
    shipment = ship(tmp_path, *sources, **options)
    has_containers = options["target"] not in ("c", "onnx")
    assert_either = assert_one_build if has_containers else assert_old_or_new
    out, old, new, (error, lost) = shipment.device, contents(FIRST), contents(due), FAULTS[fault]

    for point in count():
        copy(shipment.old, out)
        with closing(FaultyDisk(out, point, error, renames_are_atomic=has_containers)) as disk:
            try:
                with disk.installed():
                    streampack.apply(shipment.file, out)
            except Killed:
                pass
            except streampack.StreampackError as failure:
                assert "No space left on device" in str(failure), disk.operations
            else:
                assert_either(out, new, new)
            if lost:
                disk.lose(lost)
                # Files that `lose` has put back must not look newer than the commit, as a user's would.
                os.utime(out / "model.manifest")
        assert_either(out, old, new)
        if not disk.has_struck:
            break
        streampack.apply(shipment.file, out)
        assert_arrived(shipment)

    assert {"pwrite", "fsync", "replace"} <= set(disk.operations)
    # What a finished run reports as done must be on the disk.
    assert_either(out, new, new)


def test_a_kill_between_a_link_and_its_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    ends = {"inputs": [value("x", [1, 40])], "outputs": [value("y", [1, 40])]}
    sources = (
        save_model(tmp_path / f"{n}.onnx", mlp(model, **ends)) for n, model in enumerate([FIRST, THIRD])
    )
    shipment = ship(tmp_path, *sources, incremental=False, target="mace")
    pairs = [graph_and_weights(folder) for folder in (shipment.old, shipment.new)]
    for point in count():
        copy(shipment.old, shipment.device)
        with closing(FaultyDisk(shipment.device, point, Killed)) as disk, suppress(Killed), disk.installed():
            streampack.apply(shipment.file, shipment.device)
        assert not (shipment.device / "model.pb").exists() or graph_and_weights(shipment.device) in pairs
        streampack.apply(shipment.file, shipment.device)
        assert_arrived(shipment)
        if not disk.has_struck:
            break


def graph_and_weights(folder):
    return (folder / "model.pb").read_bytes(), (folder / "model.data").read_bytes()


@pytest.mark.parametrize("target", ["pack", "safetensors"])
def test_a_real_kill_while_the_weights_are_written(tmp_path, remove_large_files, target):
    before = {"w": random(0, 12 << 20), "same": random(1, 99)}
    shipment = ship(tmp_path, before, before | {"w": before["w"] * np.float32(1.001)}, target=target)

    def size():
        return sum(path.stat().st_size for path in shipment.device.iterdir())

    start, inode = size(), target == "pack" and data_file(shipment.device).stat().st_ino
    with subprocess.Popen([*COMMAND, "apply", shipment.file, shipment.device]) as process:
        while size() < start + (1 << 20) and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert stored(shipment.device) in (stored(shipment.old), stored(shipment.new))
    streampack.apply(shipment.file, shipment.device)
    assert_arrived(shipment)
    # The second attempt appends too, and so needs no room for a copy.
    assert not inode or data_file(shipment.device).stat().st_ino == inode
