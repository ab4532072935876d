import json

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from readers import assert_whole_and_tidy
from support import cast, cli, data_file, files, layers, mlp, random, run, save, save_model

import streampack

OPTIONS = {"dtype": "f16", "incremental": True}


@pytest.mark.parametrize("target", ["c", "onnx"])
def test_compact_gives_a_clean_builds_bytes_without_the_source(tmp_path, out, target):
    near = random(0, 40, 40)
    near[10, 10] += 1
    final = {
        "near": near,
        "w3": random(3, 40, 40),
        "w0": random(0, 40, 40),
        "twin": near,
        "new": random(7, 40, 40),
    }
    for tensors in (layers(5), final):
        streampack.build(source := save_model(tmp_path / "m", mlp(tensors)), out, target=target, **OPTIONS)
    clean = streampack.build(source, tmp_path / "clean", target=target, **OPTIONS)
    size = data_file(out).stat().st_size
    source.unlink()

    result = streampack.compact(out)
    assert result.bytes_freed == size - clean.bytes_appended > 0
    assert files(out) | {"model.manifest": b""} == files(tmp_path / "clean") | {"model.manifest": b""}
    assert_whole_and_tidy(out, cast(final, np.float16))
    assert "is compact already" in cli("compact", out).stdout
    next(path for path in out.glob("model.*") if path.suffix in (".h", ".onnx")).write_text("edited")
    assert "restored 'model." in cli("compact", out).stderr


def test_after_compact_a_build_has_nothing_to_do(tmp_path, out):
    for count in (3, 2):
        streampack.build(source := save(tmp_path / "m", layers(count)), out, **OPTIONS)
    assert json.loads(cli("compact", out, "--json").stdout)["bytes_freed"] == 3200
    report = streampack.build(source, out, **OPTIONS)
    assert (report.bytes_read, report.stale, report.data_file) == (0, False, data_file(out).name)


def test_open_readers_keep_their_values_through_rebuilds_and_a_compaction(tmp_path, out):
    tensors, x = layers(4, (128, 128)), random(0, 1, 128)

    def build(**options):
        source = save_model(tmp_path / "m", mlp(tensors))
        streampack.build(source, out, **{"target": "onnx", "incremental": True, **options})

    def hold():
        # Without these, ONNX Runtime would copy the weights and never look at the file again.
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(out / "model.onnx", options)
        return streampack.open(out), session, dict(tensors), session.run(None, {"x": x})

    build()
    held = [hold()]
    for step in range(22):
        tensors[f"w{step % 4}"] = random(100 + step, 128, 128)
        if step == 20:
            build()
            assert streampack.compact(out).bytes_freed > 0
        else:
            build(incremental=step < 20)
        held.append(hold())
        for pack, session, values, outputs in held:
            assert all(np.array_equal(pack[name], array) for name, array in values.items())
            np.testing.assert_array_equal(session.run(None, {"x": x}), outputs)
    np.testing.assert_allclose(held[-1][3], run(tmp_path / "m", x=x), rtol=1e-3)


BEFORE = layers(6)
AFTER = {
    "w0": BEFORE["w0"],
    "w1": random(9, 40, 40),
    "w2": BEFORE["w2"].reshape(20, 80),
    "moved": BEFORE["w3"],
    "w4": BEFORE["w5"],
    "new": random(8, 2),
}


@pytest.mark.parametrize("first", ["source", "output"])
@pytest.mark.parametrize("second", ["source", "output"])
def test_diff(tmp_path, first, second):
    def side(name, kind, tensors):
        source = save(tmp_path / name, tensors)
        streampack.build(source, tmp_path / f"{name}-out", dtype="f16")
        return source if kind == "source" else tmp_path / f"{name}-out"

    a, b = side("a", first, BEFORE), side("b", second, AFTER)
    result = cli("diff", a, b)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "added   new",
        "removed w4",
        "renamed w3 -> moved",
        "renamed w5 -> w4",
        "changed w1: values changed",
        "changed w2: shape changed from [40, 40] to [20, 80]",
        "1 added, 1 removed, 2 renamed, 2 changed, 1 tensor unchanged",
    ]
    same = cli("diff", a, side("c", second, BEFORE), "--json")
    assert (same.returncode, json.loads(same.stdout)["unchanged"]) == (0, 6)


def test_a_tensor_that_takes_anothers_old_values_is_changed_but_a_swap_is_renamed(tmp_path):
    a, b, c = layers(3).values()
    before = save(tmp_path / "before", {"p": a, "q": b})
    difference = streampack.diff(before, save(tmp_path / "after", {"p": c, "q": a}))
    assert ([change.name for change in difference.changed], difference.renamed) == (["p", "q"], [])
    assert len(streampack.diff(before, save(tmp_path / "after", {"p": b, "q": a})).renamed) == 2


def test_diff_refuses_an_output_without_its_data(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(1)), out)
    data_file(out).unlink()
    with pytest.raises(streampack.PackError, match="cannot read the data file"):
        streampack.diff(out, tmp_path / "m")


def test_diff_sees_dtypes_and_graphs(tmp_path, out):
    model = mlp(layers(2))
    source = save_model(tmp_path / "m", model)
    streampack.build(source, out, dtype="f16")
    streampack.build(source, tmp_path / "kept")
    assert streampack.diff(source, out).equal
    assert streampack.diff(
        out, save(tmp_path / "half", {n: w.astype("f2") for n, w in layers(2).items()})
    ).equal
    assert (
        streampack.diff(tmp_path / "kept", out).changed[0].reason == "dtype changed from float32 to float16"
    )

    model.graph.node.append(helper.make_node("Relu", ["y"], ["z"]))
    difference = streampack.diff(out, save_model(source, model))
    assert (difference.equal, difference.graph_changed, difference.unchanged) == (False, True, 2)
