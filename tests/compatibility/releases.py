"""Observing streampack from outside, in the same way for the recorder and for the tests.

Only the public API, the command line and docs/format.md are used, so that this works with every release.
"""

import hashlib
import inspect
import json
import os
import re
import subprocess
import sys
import tarfile
import threading
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import streampack

HERE = Path(__file__).resolve().parent
# The other targets copy the weights, and need not keep a data file beside the copy.
TARGETS_WITH_DATA_FILE = ("c", "pack", "onnx", "mace", "mace-cpp", "flappie")
MANIFEST_HEADER_SIZE = 28


class Release:
    """What was recorded of one release."""

    def __init__(self, folder):
        self.folder, self.name = folder, folder.name.removeprefix("release-")

    @cached_property
    def cases(self):
        return json.loads((self.folder / "cases.json").read_text())

    @cached_property
    def interface(self):
        return json.loads((self.folder / "interface.json").read_text())

    def unpack(self, name, parent):
        with tarfile.open(self.folder / f"{name}.tar.xz") as archive:
            archive.extractall(parent / name, filter="data")
        return parent / name


RELEASES = [Release(folder) for folder in sorted(HERE.glob("release-*"))]


def options_of(case, sources):
    paths = {
        name: sources / path for name, path in case["options"].items() if name in ("ranges", "templates")
    }
    return case["options"] | paths


def build(case, sources, out):
    """A case with a `previous` source ends with two commits, and with dead extents."""
    options = options_of(case, sources)
    if "previous" in case:
        streampack.build(sources / case["previous"], out, **options)
    streampack.build(sources / case["source"], out, incremental="previous" in case, **options)


def digest(content):
    return hashlib.sha256(content).hexdigest()[:32]


def values(folder):
    with streampack.open(folder) as pack:
        return {
            name: f"{array.dtype.name}{list(array.shape)} {digest(array.tobytes())}"
            for name, array in pack.items()
        }


def _varint(message, position):
    value = shift = 0
    while True:
        byte = message[position]
        value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
        if byte < 0x80:
            return value, position


def _fields(message):
    """The values of a protobuf message, by field number."""
    fields, position = defaultdict(list), 0
    while position < len(message):
        tag, position = _varint(message, position)
        if tag & 7 == 0:
            value, position = _varint(message, position)
        else:
            size, position = _varint(message, position) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], position)
            value, position = message[position : position + size], position + size
        fields[tag >> 3].append(value)
    return fields


def hashes(folder):
    """Each tensor's key and checksum. The numbers are those of proto/manifest.proto."""
    (path,) = folder.glob("*.manifest")
    content = path.read_bytes()
    assert content.startswith(b"SPACKMAN")
    manifest, found = _fields(content[MANIFEST_HEADER_SIZE:]), {}
    for tensor in map(_fields, manifest[5]):
        # Protobuf leaves out a zero.
        extent = _fields(manifest[4][tensor[2][0] if tensor[2] else 0])
        found[tensor[1][0].decode()] = {"key": extent[6][0].hex(), "checksum": extent[5][0].hex()}
    return found


def generated_files(folder, case):
    """The manifest is left out, because its bytes may change as long as its meaning stays.

    So are git's files, which are no part of a build.
    """
    keeps_data = case["options"].get("target", "c") in TARGETS_WITH_DATA_FILE
    found = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_dir() or name.startswith((".streampack/", ".git")) or name.endswith(".manifest"):
            continue
        if keeps_data or not re.fullmatch(r".+\.[0-9a-f]{16}\.data", name):
            found[name] = f"link {os.readlink(path)}" if path.is_symlink() else digest(path.read_bytes())
    return found


def printed_variables(folder):
    """What the templates of a case printed, each on a line of the form `@ template variable = value`."""
    lines = (line for path in sorted(folder.iterdir()) if path.is_file() for line in _marked_lines(path))
    return dict(line.split(" = ", 1) for line in lines)


def _marked_lines(path):
    # The manifest holds the templates themselves.
    is_text = path.suffix not in (".manifest", ".data")
    return re.findall(r"^@ (.*)$", path.read_text(), re.MULTILINE) if is_text else []


def run(words, folder=None):
    # The child must import the same package, whichever folder it starts in.
    paths = [str(Path(streampack.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "COLUMNS": "200", "NO_COLOR": "1"}
    command = [sys.executable, "-m", "streampack", *words]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode in (0, 1) and result.stdout, result.stderr
    return result


def flags(command):
    """For each flag in a command's help, whether it takes a value."""
    found = {}
    for invocation in re.findall(r"^  (-\S+(?: \S+)*)", run([*command.split()[1:], "--help"]).stdout, re.M):
        words = invocation.replace(", ", " ").split()
        names = [word for word in words if word.startswith("-")]
        found |= dict.fromkeys(names, len(names) < len(words))
    return found


def json_fields(value, path=""):
    """Each nested field with its type, such as `tensors[].name: str`."""
    if isinstance(value, list):
        inner = [json_fields(item, f"{path}[]") for item in value]
    elif isinstance(value, dict):
        # The keys of these two come from the model.
        is_map = path in ("ops", "skipped")
        inner = [
            json_fields(item, f"{path}.{'*' if is_map else name}".lstrip(".")) for name, item in value.items()
        ]
    else:
        inner = []
    own = {f"{path}: {'null' if value is None else type(value).__name__}"} if path else set()
    return own.union(*inner)


def json_results(commands, folder):
    """The commands run in order, because each uses what the earlier ones wrote."""
    results = {command: run([*command.split(), "--json"], folder) for command in commands}
    return {
        command: {"exit code": result.returncode, "fields": sorted(json_fields(json.loads(result.stdout)))}
        for command, result in results.items()
    }


def accepts(function, keyword, folder):
    """Options are checked before the source is looked for, and None stands for the default."""
    arguments = folder / "missing", folder / "unused"
    try:
        if function == "build":
            streampack.build(*arguments, **{keyword: None})
        else:
            stop = threading.Event()
            stop.set()
            list(streampack.watch(*arguments, stop=stop, on_error=lambda _: None, **{keyword: None}))
    except streampack.StreampackError as error:
        return not isinstance(error, streampack.UsageError)
    return True


def parameters(function):
    found = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            # A function's name is private, and its repr holds an address.
            entry["default"] = "a function" if callable(parameter.default) else repr(parameter.default)
        found.append(entry)
    return found


def public_bases(kind):
    return [
        base.__name__
        for base in kind.__mro__[1:]
        if base.__name__ in streampack.__all__ or base.__name__ in ("Exception", "Mapping")
    ]
