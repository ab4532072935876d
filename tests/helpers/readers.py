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
    """Follows the index to its shards and its data file, as the compiled program would."""
    if not (folder / "model_index.c").exists():
        return None

    def text(shard):
        return (folder / f"{shard}.c").read_text()

    index = text("model_index")
    name, size, mark = re.search(r'"(.*\.data)", \d+u,\s+(\d+)u, (".*"),', index).groups()
    data = (folder / name).read_bytes()[: int(size)]
    assert data.endswith(ast.literal_eval("b" + mark))
    for wiring in re.findall(r"&model_(wiring_\w+)", index):
        assert all(map(text, re.findall(r"model_(op_\w+)\[", text(wiring))))
    shards = [
        re.findall(r"\{MODEL_(\w+), \d+, shape_(\w+), (\d+)u, (\d+)u\}", text(shard))
        for shard in re.findall(r"\{model_(tensor_\w+)\}", index)
    ]
    runs = {int(first): rest for first, *rest in re.findall(r"\{(\d+), (\d+), (\d+)\}", index)}
    found, shard, row = {}, 0, 0
    for number, tensor in enumerate(
        re.findall(r'\{"(.*)", ', text(re.search(r"&model_(names_\w+)", index)[1]))
    ):
        shard, row = map(int, runs.get(number, (shard, row + 1)))
        dtype, shape, offset, length = shards[shard][row]
        found[tensor] = dtype.lower(), tuple(map(int, shape.split("_"))), data[int(offset) :][: int(length)]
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
