"""What each kind of reader finds in an output folder, whatever state it is in."""

import ast
import re

import onnx
from onnx import numpy_helper
from support import GIT_FILES, contents, stored

import streampack


def from_python(folder):
    return stored(folder) if (folder / "model.manifest").exists() else None


def from_onnx(folder):
    if not (folder / "model.onnx").exists():
        return None
    weights = onnx.load(folder / "model.onnx").graph.initializer
    return contents({tensor.name.partition("__")[0]: numpy_helper.to_array(tensor) for tensor in weights})


def from_c(folder):
    """Follows model.c to its shards and its data file, as the compiled program would."""
    if not (folder / "model.c").exists():
        return None
    index = (folder / "model.c").read_text()
    name, mark = (
        ast.literal_eval("b" + re.search(rf"file_{key}\[\] = (.*);", index)[1]) for key in ("name", "mark")
    )
    data = (folder / name.decode()).read_bytes()[: int(re.search(r"file_size = (\d+)", index)[1])]
    assert data.endswith(mark)
    assert all((folder / f"{shard}.c").exists() for shard in re.findall(r"model_(op_\w+)\[", index))
    found = {}
    for tensor, shard, row in re.findall(r'\{"(.*)", \d+, &model_(\w+)\[(\d+)\]', index):
        text = (folder / f"{shard}.c").read_text()
        dtype, offset, length = re.findall(r"\{MODEL_(\w+), .*, (\d+)u, (\d+)u\}", text)[int(row)]
        shape = tuple(map(int, re.search(rf"shape_{row}\[\] = \{{(.*)\}}", text)[1].split(",")))
        found[tensor] = dtype.lower(), shape, data[int(offset) :][: int(length)]
    return found


def assert_old_or_new(folder, old, new):
    for reader in (from_python, from_onnx, from_c):
        found = reader(folder)
        # None is right for a first build, and for the other target's reader.
        assert found in (old, new) or (found is None and reader is not from_python), reader.__name__
    assert old is None or from_onnx(folder) or from_c(folder)


def assert_whole_and_tidy(folder, expected):
    assert from_python(folder) == (from_onnx(folder) or from_c(folder)) == expected
    verification = streampack.verify(folder)
    assert (verification.problems, verification.notes) == ([], [])
    # The generated files, the manifest, the data file, .streampack and the stamps and memos in it.
    assert len([path for path in folder.rglob("*") if path.name not in GIT_FILES]) == verification.files + 5
