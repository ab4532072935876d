"""Writing past the page cache."""

import errno
import fcntl
import os
import threading
from contextlib import suppress

import numpy as np
import pytest
from readers import assert_whole_and_tidy
from support import cast, files, layers, random, save, stored

import streampack
from streampack import native
from streampack.core.option_table import parse_options
from streampack.core.system import USES_LINUX_CALLS
from streampack.engine import direct, executors, resume

pytestmark = pytest.mark.skipif(not USES_LINUX_CALLS, reason="only Linux has direct writes")

# Large and small ones in turn, none of which ends on a page.
MIXED = {
    f"w{index:02}": random(index, size) for index, size in enumerate([3, 3_000_001, 70_000, 5, 900_001] * 3)
}


@pytest.fixture
def direct_writes(monkeypatch, use_kernels, need_extension):
    """On any file system. It has the offset and the size of each, and a fault to raise instead."""
    use_kernels("")
    monkeypatch.setattr(native.extension, "suits_direct_writes", lambda folder: True)
    monkeypatch.setattr(direct, "_ALLOCATED_AT_ONCE", 4 << 20)
    real_open, real_write, are_direct = os.open, os.pwrite, {}

    class Writes(list):
        fault = 0

    def opening(path, flags, *rest, **options):
        descriptor = real_open(path, flags & ~os.O_DIRECT, *rest, **options)
        are_direct[descriptor] = flags & os.O_DIRECT
        if are_direct[descriptor]:
            with suppress(OSError):  # A temporary folder may be in memory.
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return descriptor

    def writing(descriptor, content, offset):
        if are_direct.get(descriptor):
            seen.append((offset, len(content)))
            if seen.fault:
                raise OSError(seen.fault, os.strerror(seen.fault))
        return real_write(descriptor, content, offset)

    monkeypatch.setattr(os, "open", opening)
    monkeypatch.setattr(os, "pwrite", writing)
    seen = Writes()
    return seen


@pytest.mark.parametrize(
    "options",
    [{}, {"align": 1, "jobs": 3}, {"align": 8192}, {"target": "safetensors", "max_shard_size": "9M"}],
    ids=str,
)
def test_the_files_are_those_of_cached_writes(tmp_path, out, direct_writes, monkeypatch, options):
    source = save(tmp_path / "m", MIXED)
    streampack.build(source, out, dtype="f16", **options)
    assert sum(size for _, size in direct_writes) > 20 << 20
    assert not any(offset % 4096 or size % 4096 for offset, size in direct_writes)
    assert stored(out) == cast(MIXED, np.float16)
    monkeypatch.setattr(native.extension, "suits_direct_writes", lambda folder: False)
    streampack.build(source, tmp_path / "cached", dtype="f16", **options)
    assert files(out) == files(tmp_path / "cached")


def test_a_device_that_refuses_them_gets_cached_writes(tmp_path, out, direct_writes):
    direct_writes.fault = errno.EINVAL
    streampack.build(save(tmp_path / "m", MIXED), out, dtype="f16")
    assert direct_writes
    assert_whole_and_tidy(out, cast(MIXED, np.float16))


def test_a_failed_write_fails_the_build_and_is_taken_back(tmp_path, out, direct_writes):
    streampack.build(save(tmp_path / "m", layers(1)), out, dtype="f16", incremental=True)
    before, direct_writes.fault = files(out), errno.EIO
    with pytest.raises(streampack.OutputError, match="Input/output error"):
        streampack.build(save(tmp_path / "m", MIXED), out, dtype="f16", incremental=True)
    assert files(out) == before


def test_an_overflow_leaves_no_write_running(tmp_path, out, direct_writes):
    source = save(tmp_path / "m", MIXED | {"w08": np.float32([1e9])})
    with pytest.raises(streampack.ConversionError, match="'w08'"):
        streampack.build(source, out, dtype="f16")
    assert direct_writes and not out.exists()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("streampack")]


@pytest.mark.parametrize("target", ["pack", "safetensors"])
def test_an_interrupted_build_goes_on(tmp_path, out, direct_writes, monkeypatch, target):
    def progress(done, due):
        if done > due / 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(resume, "CHECKPOINT_BYTES", 1)
    source = save(tmp_path / "m", MIXED)
    with pytest.raises(KeyboardInterrupt):
        streampack.build(source, out, dtype="f16", target=target, progress=progress)
    assert streampack.build(source, out, dtype="f16", target=target).bytes_resumed > 20 << 20
    streampack.build(source, tmp_path / "clean", dtype="f16", target=target)
    assert files(out) == files(tmp_path / "clean")


@pytest.mark.parametrize("jobs", [1, 2, 4, 8, 64])
@pytest.mark.parametrize("mib", [8, 31, 32, 64, 1000])
def test_their_buffers_count_towards_the_memory_limit(jobs, mib):
    executor = executors.Executor(parse_options({"jobs": jobs, "max_memory": mib << 20}))
    workers, in_flight = executor.count, direct.IN_FLIGHT * direct.BUFFER * (mib >= 32)
    assert (
        max(executor.room, workers * executor.window) + workers * 2 * direct.BUFFER + in_flight <= mib << 20
    )
