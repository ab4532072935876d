"""A rebuild that keeps the graph's work must give what one that repeats it gives."""

import base64
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from support import files, make_model, random, run, save_model, value

import streampack
from streampack.commands import describe
from streampack.formats.c import graph as c_graph
from streampack.formats.onnx import extracting
from streampack.formats.onnx.writer import OnnxGraphWriter
from streampack.pack.stamps import Stamps

pytestmark = pytest.mark.usefixtures("no_waiting")

WEIGHTS = {"w0": random(0, 300, 300), "bias": random(1, 300), "w1": random(2, 300, 8), "tail": random(3, 8)}
NODES = [
    helper.make_node("MatMul", ["x", "w0"], ["a"]),
    helper.make_node("Add", ["a", "bias"], ["b"]),
    helper.make_node("MatMul", ["b", "w1"], ["c"]),
    helper.make_node("Add", ["c", "tail"], ["y"]),
]
SETTINGS = [
    {"dtype": "f16"},
    {"dtype": "f16", "embed": "incbin"},
    {"dtype": "int8", "target": "onnx"},
    {"compute": "f16", "target": "onnx"},
    {"dtype": "bf16", "target": "safetensors"},
    {"dtype": "f16", "target": "mace"},
    {"target": "barracuda"},
]


def write(folder, weights=WEIGHTS, nodes=NODES, external=True):
    """With each tensor in a file of its own."""
    model = make_model(nodes, weights, [value("x", [1, 300])], [value("y", [1, 8])])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    onnx.save(
        model,
        folder / "m.onnx",
        save_as_external_data=external,
        all_tensors_to_one_file=False,
        size_threshold=0,
    )
    return folder / "m.onnx"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "model")


@pytest.fixture
def steps(monkeypatch):
    """The slow steps that have run."""
    seen = set()
    for module, name in ((extracting, "extract"), (describe, "_run_passes"), (c_graph, "split_graph")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, name=name, real=real: seen.add(name) or real(*given))
    return seen


def rebuild(source, out, steps, **options):
    """Returns the steps that it took, after comparing its result with that of a rebuild without memos."""
    shutil.copytree(out, copy := out.with_name("copy"), symlinks=True)
    expected = streampack.build(source, copy, incremental=True, **options)
    steps.clear()
    found = streampack.build(source, out, incremental=True, **options)
    assert files(out) == files(copy)
    assert (found.notes, found.converted, found.files_written) == (
        expected.notes,
        expected.converted,
        expected.files_written,
    )
    shutil.rmtree(copy)
    return set(steps)


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_new_values_of_a_large_weight_take_no_step_on_the_graph(source, out, steps, options):
    streampack.build(source, out, **options)
    for seed in (10, 11):
        random(seed, 300, 300).tofile(source.with_name("w0"))
        assert rebuild(source, out, steps, **options) == set()
    assert streampack.verify(out, source).ok


@pytest.mark.parametrize("external", [True, False])
def test_a_new_export_of_the_same_graph_is_only_read(tmp_path, out, steps, external):
    streampack.build(write(tmp_path / "model", external=external), out, dtype="f16")
    source = write(tmp_path / "model", WEIGHTS | {"w1": random(9, 300, 8)}, external=external)
    assert rebuild(source, out, steps, dtype="f16") == {"extract"}


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_any_run_of_changes(source, out, steps, options):
    generator = np.random.default_rng(0)
    streampack.build(source, out, **options)
    # Tiny values and outliers change a tensor's dtype, and the small tensor stands inside the graph.
    changes = [
        ("tail", 1, 0),
        ("w1", 1e-9, 0),
        ("w1", 1, 0),
        ("w0", 1, 0),
        ("bias", 1, 0),
        ("w0", 1, 3e4),
        ("w0", 1, 0),
    ]
    for name, factor, outlier in changes:
        values = generator.standard_normal(WEIGHTS[name].shape, np.float32) * np.float32(factor)
        values[0] += outlier
        values.tofile(source.with_name(name))
        if options.get("target") == "mace" and factor < 1:
            with pytest.raises(streampack.ConversionError, match="would become zero"):
                streampack.build(source, out, incremental=True, **options)
        else:
            rebuild(source, out, steps, **options)


def test_a_value_inside_the_graph_reaches_the_runtime(source, out, steps):
    streampack.build(source, out, target="onnx")
    x = np.zeros((1, 300), np.float32)
    (before,) = run(out / "model.onnx", x=x)
    (WEIGHTS["tail"] + 5).tofile(source.with_name("tail"))
    assert "_run_passes" in rebuild(source, out, steps, target="onnx")
    np.testing.assert_allclose(run(out / "model.onnx", x=x)[0], before + 5, rtol=1e-5, atol=1e-5)


def test_a_changed_op_is_lowered_and_rendered(source, out, steps):
    streampack.build(source, out, dtype="f16")
    write(source.parent, nodes=[*NODES[:3], helper.make_node("Sub", ["c", "tail"], ["y"])])
    assert rebuild(source, out, steps, dtype="f16") == {"extract", "_run_passes", "split_graph"}


def test_a_pass_that_does_not_declare_a_read_runs_each_time(source, out, steps, monkeypatch):
    def peeking(self, model, real=OnnxGraphWriter.lower):
        view = model.tensors["w0"].leaves[0]
        model.notes.append(view.file.read(view.offset, 4).hex())
        return real(self, model)

    monkeypatch.setattr(OnnxGraphWriter, "lower", peeking)
    streampack.build(source, out)
    random(9, 300, 300).tofile(source.with_name("w0"))
    assert "_run_passes" in rebuild(source, out, steps)


def test_a_lost_op_shard_is_restored(source, out, steps):
    streampack.build(source, out, incremental=True)
    before = files(out)
    next(out.glob("op_*.c")).unlink()
    assert rebuild(source, out, steps) == {"split_graph"}
    assert files(out) == before


@pytest.mark.parametrize(
    ("upset", "message"),
    [
        (lambda path: os.truncate(path, 100), "is truncated"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.symlink_to(path.rename(path.parents[1] / "elsewhere")), "escapes"),
    ],
)
def test_the_data_files_of_an_unread_graph_are_still_checked(source, out, upset, message):
    streampack.build(source, out)
    upset(source.with_name("w1"))
    with pytest.raises(streampack.SourceError, match=message):
        streampack.build(source, out, incremental=True)


def test_typed_fields_of_an_unread_graph(source, out, steps):
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer.append(helper.make_tensor("ids", onnx.TensorProto.INT64, [900], range(900)))
    streampack.build(save_model(source, model), out, target="pack")
    next(out.glob("*.data")).unlink()
    assert streampack.build(source, out, target="pack", incremental=True).converted == 5
    assert streampack.open(out)["ids"].tolist() == list(range(900))


def test_nothing_in_a_memo_is_run(source, out, steps, tmp_path):
    class Running:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    streampack.build(source, out)
    memos = (stamps := Stamps.load(out)).memos(out)
    *key, _ = json.loads(memos[""][1]["passes"])
    memos[""][1]["passes"] = json.dumps([*key, base64.b64encode(pickle.dumps(Running())).decode()])
    stamps.save(out, memos)
    random(9, 300, 300).tofile(source.with_name("w0"))
    assert "_run_passes" in rebuild(source, out, steps)
    assert not (tmp_path / "ran").exists()


def test_such_a_rebuild_does_not_import_onnx(source, out):
    build = "streampack.build(*sys.argv[1:], dtype='f16', incremental=True)"
    code = f"import sys, streampack; {build}; print('onnx' in sys.modules)"
    command = [sys.executable, "-c", code, source, out]
    assert subprocess.check_output(command) == b"True\n"
    random(9, 300, 300).tofile(source.with_name("w0"))
    assert subprocess.check_output(command) == b"False\n"


def test_a_dry_run_knows_a_custom_op_shard_without_a_manifest(source, out, tmp_path):
    (templates := tmp_path / "templates").mkdir()
    (templates / "op.c.j2").write_text("/* {{ shard }} {{ blocks | length }} */\n")
    streampack.build(source, out, templates=templates)
    (out / "model.manifest").unlink()
    shutil.rmtree(out / ".streampack")
    assert "model.manifest" in streampack.build(source, out, templates=templates, dry_run=True).files_written
