"""Fails or kills a build at every file operation in turn. Run with -s to see how many there are."""

import os
import shutil
from contextlib import closing
from itertools import count

import numpy as np
import pytest
from faults import FAULTS, FaultyDisk, Killed
from readers import assert_old_or_new, assert_whole_and_tidy
from support import cast, layers, mlp, random, save_model

import streampack
from streampack.engine import resume, reuse
from streampack.pack import stamps

FIRST = layers(2)
SECOND = FIRST | {"w1": random(10, 40, 40)}
THIRD = {"w0": random(11, 40, 40), "w1": random(12, 40, 40)}

# The models that were built before, and the one that is due.
SCENARIOS = {
    "first build": ([], FIRST),
    "incremental": ([FIRST], SECOND),
    "automatic compaction": ([FIRST, SECOND], THIRD),
    "compact": ([FIRST, SECOND], SECOND),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("target", ["c", "onnx"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_fault_at_any_operation(tmp_path, out, monkeypatch, scenario, target, fault):
    monkeypatch.setattr(reuse, "DEAD_ALLOWANCE", 0)
    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1)
    # For speed. FaultyDisk keeps its own account of syncs.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(stamps, "TICK_NS", 0)
    earlier, due = SCENARIOS[scenario]
    *history, source = [
        save_model(tmp_path / f"{n}.onnx", mlp(model)) for n, model in enumerate([*earlier, due])
    ]
    old, new = cast(earlier[-1], np.float16) if earlier else None, cast(due, np.float16)
    error, lost = FAULTS[fault]

    def build(path):
        return streampack.build(path, out, target=target, dtype="f16", incremental=True, jobs=1)

    def act():
        return streampack.compact(out) if scenario == "compact" else build(source)

    for point in count():
        shutil.rmtree(out, ignore_errors=True)
        before = [build(path) for path in history]
        with closing(FaultyDisk(out, point, error)) as disk:
            try:
                with disk.installed():
                    report = act()
            except Killed:
                pass
            except streampack.StreampackError as failure:
                assert "No space left on device" in str(failure), disk.operations
            else:
                assert_old_or_new(out, new, new)
            if lost:
                disk.lose(lost)
        assert_old_or_new(out, old, new)
        if not disk.has_struck:
            break
        if point % 2:
            act()
        build(source)
        assert_whole_and_tidy(out, new)

    print(f"\n{scenario}, {target}, {fault}: {point} points")
    assert {"pwrite", "fsync", "replace"} <= set(disk.operations)
    assert (report.data_file in [earlier.data_file for earlier in before]) == (scenario == "incremental")
    # What a finished build reports as done must be on the disk.
    assert_old_or_new(out, new, new)
