"""All that is particular to a format is in its package. scripts/lint checks the imports; this, the words."""

import re

import pytest
from support import ROOT

from streampack.core import registry

PACKAGE = ROOT / "streampack"
# For each package of formats/, the words that name it. The targets c and pack have no name of their own.
NAMES = {
    "barracuda": "barracuda",
    "flappie": "flappie|sloika",
    "gguf": "gguf",
    "huggingface": "hugging ?face",
    "mace": "mace",
    "numpy": "np[yz]",
    "onnx": "onnx",
    "pytorch": "pytorch(?!_half_pixel)",  # That is a mode of ONNX's Resize.
    "safetensors": "safetensors",
    "tensorflow": "tensorflow|graphdef",
    "zarr": "zarr",
}


def may_name(path, package):
    place = path.relative_to(PACKAGE).as_posix()
    return (
        place.startswith("formats/")
        or place == "core/registry.py"
        or (place.startswith("cli/compatibility/") and package in ("flappie", "mace", "tensorflow"))
        or (place.startswith("graph/") and package == "onnx")
    )


@pytest.mark.parametrize("package", NAMES)
def test_no_format_is_named_outside_the_formats(package):
    word = re.compile(rf"(?<![a-z])({NAMES[package]})", re.IGNORECASE)
    found = [
        f"{path.relative_to(ROOT)}:{number}"
        for path in sorted(PACKAGE.rglob("*"))
        if path.suffix in (".py", ".proto", ".j2") and not may_name(path, package)
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if word.search(line)
    ]
    assert found == []


def test_each_package_is_checked_and_registered():
    packages = {path.parent.name for path in PACKAGE.glob("formats/*/__init__.py")}
    assert packages == {*NAMES, "c", "pack"}
    assert packages <= {known.name for known in registry.built_in()}


def test_only_one_module_makes_the_calls_of_one_system():
    calls = re.compile(
        r"\b(O_(DIRECT|TMPFILE|PATH|NOATIME)|MADV_\w+|MAP_POPULATE|RWF_\w+|F_FULLFSYNC|posix_f\w+|sched_\w+|fdatasync"
        r"|(sync|copy)_file_range|memfd_create|eventfd|pipe2|\w+xattr|sig(timedwait|waitinfo))\b|/proc/|sys\.platform"
    )
    found = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if calls.search(path.read_text())
    }
    assert found == {"core/system.py"}
