"""What a reader of a safetensors or zarr export finds, whatever state its folder is in."""

import json
import os
from contextlib import ExitStack

import numpy as np
import safetensors.numpy
from support import GIT_FILES, contents, stored

import streampack

CONTAINERS = {
    "one file": {"target": "safetensors"},
    "shards": {"target": "safetensors", "max_shard_size": 1},
    "zarr": {"target": "zarr"},
}


def at_one_moment(folder):
    """The tensors, or None where a library would fail to load the model.

    Fixed names cannot keep a whole build from passing between two opens. So this opens every file, and then
    checks that each is still in place.
    """
    with ExitStack() as stack:
        opened = {}

        def read(path):
            opened[path] = stack.enter_context(path.open("rb"))
            return opened[path].read()

        try:
            found = (
                _zarr(folder / "model.zarr", read)
                if (folder / "model.zarr").exists()
                else _safetensors(folder, read)
            )
            is_steady = all(
                os.path.samestat(os.fstat(file.fileno()), path.stat()) for path, file in opened.items()
            )
        except FileNotFoundError:
            return None
    return contents(found) if is_steady else None


def _safetensors(folder, read):
    """As in transformers, the single file comes before an index."""
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        names = set(json.loads(read(folder / "model.safetensors.index.json"))["weight_map"].values())
    return {
        name: array for file in names for name, array in safetensors.numpy.load(read(folder / file)).items()
    }


def _zarr(root, read):
    """For unsharded arrays. As in zarr, one without metadata is skipped, and a lost chunk is filled."""
    read(root / "zarr.json")
    arrays = {}
    for path in root.glob("*/zarr.json"):
        metadata = json.loads(read(path))
        chunk = path.with_name("c" + ".0" * len(metadata["shape"]))
        values = np.frombuffer(read(chunk), metadata["data_type"]) if chunk.exists() else np.nan
        arrays[path.parent.name] = np.resize(values, metadata["shape"])
    return arrays


def assert_one_build(folder, old, new):
    """streampack's own reader always has one. Others may fail for a moment, but never get a mixture."""
    assert (stored(folder) if (folder / "model.manifest").exists() else None) in (old, new)
    assert at_one_moment(folder) in (old, new, None)


def assert_exported_and_tidy(folder, expected):
    assert stored(folder) == at_one_moment(folder) == expected
    verification = streampack.verify(folder)
    assert (verification.problems, verification.notes) == ([], [])
    paths = [path for path in folder.rglob("*") if path.name not in GIT_FILES]
    # The containers, the manifest, the stamps and the memos.
    assert sum(path.is_file() for path in paths) == verification.files + 3
    assert all(any(path.iterdir()) for path in paths if path.is_dir())
