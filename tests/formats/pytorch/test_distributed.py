"""Distributed checkpoints that two real processes have saved."""

import os
import pickle
import shutil
import subprocess
import sys
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from language_models import logits, random_model, save_model
from support import ROOT, stored

import streampack
from streampack.core.dtypes import F32
from streampack.core.tensors import View
from streampack.engine.evaluation import NO_CHUNK, Evaluator
from streampack.recipes.assembling import assembled
from streampack.storage.memory import MemoryBlob


@pytest.fixture(scope="module")
def model():
    return random_model("llama", intermediate_size=5001).bfloat16()


@pytest.fixture(scope="module")
def state(model):
    others = {f"cube{axis}": torch.randn(3, 401, 333) for axis in range(4)}
    return model.state_dict() | others | {"row": torch.randn(1, 1), "count": torch.tensor(7)}


@pytest.fixture(scope="module")
def saved(state, tmp_path_factory):
    folder, script = (
        tmp_path_factory.mktemp("distributed"),
        ROOT / "tests/helpers/programs/save_distributed.py",
    )
    torch.save(state, folder / "state.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen([sys.executable, script, folder, rank], env=environment) for rank in "01"]
    assert [process.wait(600) for process in processes] == [0, 0]
    return folder


def assert_holds(out, state):
    with streampack.open(out) as pack:
        assert set(pack) == state.keys()
        for name, tensor in state.items():
            assert pack.torch(name).dtype == tensor.dtype and torch.equal(pack.torch(name), tensor), name


@pytest.mark.parametrize(
    "source", ["plain", "plain/.metadata", "plain/__1_0.distcp", "checkpoint-3", "alone", "safetensors"]
)
def test_it_equals_the_state_dict(saved, state, source, out):
    streampack.build(saved / source, out, target="safetensors")
    assert_holds(out, state)
    assert streampack.verify(out, saved / source).problems == []
    assert streampack.diff(saved / source, saved / "state.pt").equal
    assert streampack.diff(out, saved / source).equal
    assert streampack.build(saved / source, out, target="safetensors", incremental=True).bytes_read == 0


def test_the_model_beside_an_optimizer(saved, state, out):
    report = streampack.build(saved / "nested", out, target="pack")
    assert "optimizer.lr" in report.skipped and "training state" in " ".join(report.notes)
    with streampack.open(out) as pack:
        assert torch.equal(pack.torch("turned"), state["lm_head.weight"].T)
    streampack.build(saved / "nested", out, target="pack", subtree="model", dtype="f32")
    assert_holds(out, {name: t.float() if t.is_floating_point() else t for name, t in state.items()})


def test_a_trainers_folder_supplies_the_config(saved, model, tmp_path, out):
    run = save_model(tmp_path / "run", model)
    streampack.build(run, tmp_path / "expected.gguf", dtype="q8_0")
    (run / "model.safetensors").unlink()
    shutil.copytree(saved / "checkpoint-3", run / "checkpoint-3")
    (run / "checkpoint-3/trainer_state.json").write_text("{}")
    streampack.build(run, run / "found.gguf", dtype="q8_0", exclude=["cube*", "row", "count"])
    assert stored(run / "found.gguf") == stored(tmp_path / "expected.gguf")
    streampack.build(run, out, target="safetensors")
    loaded = type(model).from_pretrained(out, attn_implementation="eager")
    torch.testing.assert_close(logits(loaded), logits(model), atol=0.1, rtol=0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def edit_metadata(folder, edit):
    edit(metadata := pickle.loads((folder / ".metadata").read_bytes()))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_nothing_in_its_pickles_is_run(saved, state, tmp_path, out):
    folder = shutil.copytree(saved / "plain", tmp_path / "copy")
    edit_metadata(folder, lambda metadata: setattr(metadata, "planner_data", Trap(tmp_path / "ran")))
    streampack.build(folder, out, target="pack")
    assert_holds(out, state)
    assert not (tmp_path / "ran").exists()


def each_place(**changes):
    return lambda metadata: [vars(place).update(changes) for place in metadata.storage_data.values()]


def drop_a_piece(metadata):
    next(entry for entry in metadata.state_dict_metadata.values() if len(entry.chunks) > 1).chunks.pop()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "the save is unfinished"),
        (lambda folder: (folder / "__1_0.distcp").unlink(), r"__1_0\.distcp is missing"),
        (lambda folder: os.truncate(folder / "__0_0.distcp", 9000), r"__0_0\.distcp is truncated"),
        (lambda folder: os.truncate(folder / ".metadata", 900), "truncated or damaged"),
        (lambda folder: (folder / ".metadata").write_bytes(pickle.dumps([1])), "is not the metadata"),
        (lambda folder: shutil.copy(folder / "__0_0.distcp", folder / "__1_0.distcp"), r"__1_0\.distcp"),
        (lambda folder: edit_metadata(folder, drop_a_piece), "leave a gap"),
        (lambda folder: edit_metadata(folder, each_place(relative_path="../state.pt")), "escapes"),
        (lambda folder: edit_metadata(folder, each_place(transform_descriptors=["zstd"])), "compressed"),
    ],
)
def test_damage_is_an_error_that_names_it(saved, tmp_path, out, damage, message):
    damage(folder := shutil.copytree(saved / "plain", tmp_path / "copy"))
    with pytest.raises(streampack.SourceError, match=message):
        streampack.build(folder, out, target="pack")


def test_any_range_of_any_grid_of_pieces():
    generator = np.random.default_rng(0)
    for _ in range(150):
        shape = tuple(map(int, generator.integers(2, 7, generator.integers(1, 5))))
        values, blob, pieces = generator.standard_normal(shape, np.float32), MemoryBlob.empty(""), {}
        cuts = [sorted({0, size, *map(int, generator.integers(0, size, 2))}) for size in shape]
        for box in product(*map(pairwise, cuts)):
            piece = values[tuple(slice(*ends) for ends in box)]
            pieces[tuple(start for start, _ in box)] = View(
                F32, piece.shape, blob, blob.add(memoryview(piece.tobytes()))
            )
        if len(pieces) == 1:
            continue
        start, stop = sorted(map(int, generator.choice(values.size + 1, 2, replace=False)))
        found = Evaluator("", assembled(shape, pieces), {})(start, stop, NO_CHUNK)
        assert bytes(found) == values.ravel()[start:stop].tobytes()
        # With one piece moved, the volumes still add up.
        corner, piece = pieces.popitem()
        assert assembled(shape, pieces) is None
        moved = (corner[0] - 1, *corner[1:])
        assert moved in pieces or assembled(shape, pieces | {moved: piece}) is None
