"""Real kills and a long watch. These run short versions; scripts/endurance runs the long ones."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from exports import CONTAINERS, assert_exported_and_tidy, assert_one_build
from readers import assert_old_or_new, assert_whole_and_tidy, from_python
from support import cast, data_file, layers, mlp, random, save, save_model
from watcher import Watching, wait_until

import streampack
from streampack.engine.reuse import DEAD_ALLOWANCE

pytestmark = pytest.mark.usefixtures("remove_large_files")

KILLS = int(os.environ.get("STREAMPACK_KILLS", "8"))
SAVES = int(os.environ.get("STREAMPACK_SAVES", "40"))

# It imports first, so that kills land in the work. Checkpoints are closer than usual, for a small model.
WARMED_UP = """
import sys
import streampack.commands.compact, streampack.commands.rebuild, streampack.recipes.kernels.cast
import streampack.formats.onnx.reader, streampack.formats.c.writer, streampack.formats.onnx.writer
from streampack.cli.main import main
streampack.engine.resume.CHECKPOINT_BYTES = 1 << 20
print(flush=True)
main(sys.argv[1:])
"""


def kill_after(seconds, *arguments):
    """How long the work took, or None if the kill came first."""
    command = [sys.executable, "-c", WARMED_UP, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdout.readline()
        started = time.monotonic()
        if seconds is not None:
            time.sleep(seconds)
            process.send_signal(signal.SIGKILL)
        finished = process.stdout.readline()
        assert finished or process.wait() == -signal.SIGKILL
        return time.monotonic() - started if finished else None


@pytest.mark.slow
@pytest.mark.parametrize("target", ["c", "onnx"])
def test_kill_9_at_random_moments(tmp_path, out, target):
    generator, tensors = np.random.default_rng(len(target)), layers(24, (512, 512))
    source, options = tmp_path / "m.onnx", {"target": target, "dtype": "f16", "max_memory": "16M"}
    full = ["build", source, "-o", out, "--target", target, "--dtype", "f16", "--max-memory", "16M"]
    commands = {
        "first": full,
        "incremental": [*full, "--incremental"],
        "compact": ["compact", out],
        "full": full,
    }
    durations, outcomes, old = {}, Counter(), None
    while outcomes.total() < KILLS // 2:
        for kind, command in commands.items():
            if kind == "first":
                shutil.rmtree(out, ignore_errors=True)
                old = None
            if kind != "compact":
                tensors |= {f"w{n}": random(generator.integers(1 << 30), 512, 512) for n in range(0, 24, 2)}
                save_model(source, mlp(tensors))
            new = cast(tensors, np.float16)
            took = kill_after(generator.uniform(0, durations[kind]) if kind in durations else None, *command)
            assert_old_or_new(out, old, new)
            if took:
                durations[kind] = min(took, durations.get(kind, took))
            else:
                outcomes[kind, "new" if from_python(out) == new != old else "old"] += 1
            streampack.build(source, out, incremental=True, **options)
            assert_whole_and_tidy(out, old := new)
    print(f"\n{target}: {outcomes.total()} kills; what readers saw: {dict(sorted(outcomes.items()))}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONTAINERS)
def test_kill_9_of_an_export_at_random_moments(tmp_path, out, kind):
    generator, tensors = np.random.default_rng(len(kind)), layers(24, (512, 512))
    source, options = tmp_path / "m", CONTAINERS[kind] | {"dtype": "f16", "max_memory": "16M"}
    flags = [word for name, given in options.items() for word in (f"--{name.replace('_', '-')}", given)]
    durations, kills, old = {}, 0, None
    while kills < KILLS // 2:
        for step, more in {"first": [], "incremental": ["--incremental"], "full": []}.items():
            if step == "first":
                shutil.rmtree(out, ignore_errors=True)
                old = None
            tensors |= {f"w{n}": random(generator.integers(1 << 30), 512, 512) for n in range(0, 24, 2)}
            new, wait = (
                cast(tensors, np.float16),
                generator.uniform(0, durations[step]) if step in durations else None,
            )
            took = kill_after(wait, "build", save(source, tensors), "-o", out, *flags, *more)
            assert_one_build(out, old, new)
            if took:
                durations[step] = min(took, durations.get(step, took))
            kills += not took
            streampack.build(source, out, incremental=True, **options)
            assert_exported_and_tidy(out, old := new)


def save_inline(path, tensors):
    onnx.save(mlp(tensors), path)


def save_external(path, tensors):
    # onnx.save appends to an existing data file.
    if (data := path.with_name("weights")).exists() and data.stat().st_size > 40 << 20:
        data.unlink()
    onnx.save(mlp(tensors), path, format="protobuf", save_as_external_data=True, location=data.name)


def usage(process):
    """Resident MiB, descriptors and threads."""
    folder = Path(f"/proc/{process.pid}")
    pages = int((folder / "statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") >> 20, *(
        len(os.listdir(folder / name)) for name in ("fd", "task")
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_long_watch(tmp_path, out):
    generator, tensors = np.random.default_rng(0), layers(4, (1024, 1024))
    source, saved, samples, sizes = tmp_path / "model", set(), [], []

    def shown():
        if not (out / "model.manifest").exists():
            return None
        with streampack.open(out) as pack:
            state = tuple(pack[name][-1, -1] for name in tensors)
        assert state in saved, "a mixture of two saves"
        return state

    with Watching(source, "-o", out, "--dtype", "f16", "--quiet-period", "0.1") as watcher:
        for number in range(1, SAVES + 1):
            for name in generator.choice(list(tensors), 2, replace=False):
                tensors[name] = random(generator.integers(1 << 30), 1024, 1024)
            saved.add(latest := tuple(np.float16(array[-1, -1]) for array in tensors.values()))
            (save, save_inline, save_external)[number // 5 % 3](source, tensors)
            # Some saves follow at once, and some land in the build that the last one started.
            time.sleep(generator.uniform(0, 0.3))
            shown()
            if number % (SAVES // 10) == 0 or number == SAVES:
                wait_until(lambda latest=latest: shown() == latest)
                time.sleep(0.5)
                samples.append(usage(watcher.process))
                sizes.append(data_file(out).stat().st_size)
        builds = watcher.results.qsize()

    print(f"\n{SAVES} saves, {builds} builds; MiB, descriptors and threads: {samples}")
    print(f"data file, MiB: {[size >> 20 for size in sizes]}")
    assert_whole_and_tidy(out, cast(tensors, np.float16))
    assert max(sizes) <= (8 << 20) + DEAD_ALLOWANCE + 64
    # By the third sample it has imported everything.
    for column, allowance in zip(zip(*samples[2:], strict=True), (15, 0, 0), strict=True):
        assert min(column[-3:]) <= max(column[:3]) + allowance
