"""Systems that lack Linux's own calls."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest
from support import random, save, stored

import streampack
from streampack.core import system

WITHOUT_LINUX_CALLS = """
import mmap, os, sys
for name in "O_DIRECT", "posix_fadvise", "posix_fallocate", "sched_getaffinity", "fdatasync":
    vars(os).pop(name, None)
vars(mmap).pop("MADV_HUGEPAGE", None)
import streampack
for target in "pack", "safetensors":
    streampack.build(sys.argv[1], f"{sys.argv[2]}/{target}", target=target, dtype="f16")
"""


def test_the_portable_paths_need_no_call_of_linux_and_give_the_same_bytes(tmp_path, out):
    source = save(tmp_path / "m.safetensors", {"large": random(0, 9_000_001), "small": random(1, 5)})
    command = [sys.executable, "-c", WITHOUT_LINUX_CALLS, source, tmp_path]
    subprocess.run(command, env=os.environ | {"STREAMPACK_SYSTEM": "portable"}, check=True)
    streampack.build(source, out, target="pack", dtype="f16")
    assert stored(tmp_path / "pack") == stored(tmp_path / "safetensors") == stored(out)


@pytest.mark.parametrize("is_supported", [True, False])
def test_a_sync_also_empties_the_cache_of_a_macs_drive(monkeypatch, is_supported):
    calls = []

    def control(descriptor, command):
        calls.append((descriptor, command))
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append((descriptor, "fsync")))
    system.sync_to_disk(7)
    assert calls == [(7, 51), (7, "fsync")]
