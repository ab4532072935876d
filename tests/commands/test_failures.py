"""Signals and a system that says no, against the real command."""

import ctypes
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from readers import assert_whole_and_tidy
from support import cast, cli, contents, files, heed_ctrl_c, layers, random, save, stored

import streampack

# Runs the command, and does something just before the nth call of a function.
MEDDLE = """
import itertools, os, sys
from importlib import import_module
from streampack.cli.main import main
module, name, nth, action, *arguments = sys.argv[1:]
module, calls = import_module(module), itertools.count(1)
real = getattr(module, name)
def meddling(*given):
    if next(calls) == int(nth):
        exec(action)
    return real(*given)
setattr(module, name, meddling)
sys.exit(main(arguments))
"""
LARGE = layers(6, (2048, 2048))


@pytest.fixture
def built(tmp_path, out):
    source = save(tmp_path / "m", layers(2))
    streampack.build(source, out, incremental=True)
    yield source
    shutil.rmtree(tmp_path)


def meddled(module, function, nth, action, *arguments):
    command = [sys.executable, "-c", MEDDLE, module, function, nth, action, *arguments]
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, preexec_fn=heed_ctrl_c
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_previous_build_whole(built, out, number):
    save(built, LARGE)
    arguments = ["build", built, "-o", out, "--incremental"]
    result = meddled("os", "pwrite", 20, f"os.kill(os.getpid(), {number})", *arguments)
    assert (result.returncode, result.stderr) == (130, "streampack: interrupted\n")
    assert stored(out) == contents(layers(2))
    assert streampack.verify(out).ok
    assert cli(*arguments).returncode == 0
    assert_whole_and_tidy(out, contents(LARGE))


def test_a_signal_does_not_cut_a_commit_in_half(built, out):
    save(built, layers(3))
    result = meddled(
        "os", "replace", 2, "os.kill(os.getpid(), 15)", "build", built, "-o", out, "--incremental"
    )
    assert result.returncode == 130
    assert_whole_and_tidy(out, contents(layers(3)))


@pytest.mark.parametrize("flags", [[], ["--no-mmap"]])
def test_a_source_that_is_truncated_while_it_is_read(built, out, flags):
    save(built, LARGE)
    arguments = ["build", built, "-o", out, "--dtype", "f16", *flags]
    result = meddled("os", "pwrite", 3, f"os.truncate({str(built)!r}, 0)", *arguments)
    assert result.returncode == 2
    assert ("changed while it was being read" if flags else "was truncated") in result.stderr
    assert stored(out) == contents(layers(2))
    streampack.build(save(built, layers(3)), out, dtype="f16")
    assert_whole_and_tidy(out, cast(layers(3), np.float16))


def test_a_write_that_the_system_refuses(built, out):
    before = files(out)
    save(built, {"w": random(0, 1024, 1024)})
    result = cli(
        *("build", built, "-o", out, "--incremental"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
    )
    assert result.returncode == 2
    assert f"cannot write the weights in {out}: File too large" in result.stderr
    assert files(out) == before


@pytest.mark.parametrize("incremental", [False, True])
def test_free_space_is_checked_before_writing(built, out, monkeypatch, incremental):
    before, disk, seen = files(out), shutil.disk_usage(out), []
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk._replace(free=1 << 20))
    save(built, {"w": random(0, 1024, 1024)})
    with pytest.raises(streampack.OutputError, match=r"needs 4\.0 MiB more, and 1\.0 MiB is free"):
        streampack.build(built, out, incremental=incremental, progress=lambda *done: seen.append(done))
    assert (files(out), seen) == (before, [])


def obey_permissions():
    if os.geteuid() == 0:
        capbset_drop, dac_override = 24, 1
        ctypes.CDLL(None).prctl(capbset_drop, ctypes.c_ulong(dac_override), 0, 0, 0)


def test_a_read_only_folder(built, out):
    before, arguments = files(out), ["build", built, "-o", out, "--incremental"]
    out.chmod(0o555)
    assert cli(*arguments, preexec_fn=obey_permissions).returncode == 0
    save(built, layers(3))
    results = [cli(*command, preexec_fn=obey_permissions) for command in (arguments, arguments[:-1])]
    out.chmod(0o755)
    assert [(result.returncode, result.stderr) for result in results] == 2 * [
        (2, f"streampack: error: cannot write to {out}: Permission denied\n")
    ]
    assert files(out) == before
