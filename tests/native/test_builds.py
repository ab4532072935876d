"""The kernels' tests again, on extensions that are compiled in other ways."""

import os
import sys
from pathlib import Path

import pytest
from native_builds import compile_extension
from toolchain import call

pytestmark = pytest.mark.slow


def assert_kernels_pass(extension, **variables):
    tests = Path(__file__).with_name("test_kernels.py")
    environment = os.environ | variables | {"STREAMPACK_TEST_EXTENSION": str(extension)}
    arguments = [
        "-q",
        "-s",
        "-m",
        "not slow",
        "-p",
        "no:cacheprovider",
        "--basetemp",
        extension.with_name("tests"),
    ]
    summary = call(sys.executable, "-m", "pytest", *arguments, tests, env=environment).splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path, need_tool, need_extension):
    need_tool("gcc")
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    assert_kernels_pass(
        compile_extension(tmp_path / "sanitized.so", "gcc", *flags),
        LD_PRELOAD=" ".join(
            call("gcc", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
        ),
        # Python leaves its own memory to the system when it exits.
        ASAN_OPTIONS="detect_leaks=0",
    )


def test_compiled_by_clang(tmp_path, need_tool, need_extension):
    need_tool("clang")
    assert_kernels_pass(compile_extension(tmp_path / "clang.so", "clang", "-O2"))
