"""An output folder of any target is a source."""

import numpy as np
import pytest
from support import (
    cast,
    contents,
    data_file,
    flip_byte,
    layers,
    mlp,
    random,
    run,
    save,
    save_model,
    stored,
    value,
)

import streampack
from streampack.core import registry


@pytest.fixture
def graph(tmp_path):
    weights = layers(3)
    model = mlp(weights, inputs=[value("x", [1, 40])], outputs=[value("y", [1, 40])])
    return save_model(tmp_path / "m.onnx", model)


@pytest.mark.parametrize(
    "target", sorted(set(registry.target_names(*registry.built_in())) - {"flappie", "gguf"})
)
def test_its_tensors_come_back_as_they_are_stored(graph, tmp_path, out, target):
    streampack.build(graph, out, target=target, dtype="f16")
    notes = streampack.build(out, tmp_path / "again", target="safetensors").notes
    assert not any("beside it" in note for note in notes)
    assert sorted(content for *_, content in stored(tmp_path / "again").values()) == sorted(
        content for *_, content in stored(out).values()
    )
    assert streampack.verify(tmp_path / "again", out).ok


@pytest.mark.parametrize("dtype", ["keep", "f16", "int8"])
@pytest.mark.parametrize("target", ["c", "pack"])
def test_its_graph_computes_the_same(graph, tmp_path, out, target, dtype):
    streampack.build(graph, out, target=target, dtype=dtype)
    streampack.build(out, tmp_path / "again", target="onnx")
    streampack.build(graph, tmp_path / "direct", target="onnx", dtype=dtype)
    x = random(9, 1, 40)
    assert np.array_equal(run(tmp_path / "again/model.onnx", x=x), run(tmp_path / "direct/model.onnx", x=x))


@pytest.mark.parametrize(
    ("first", "second", "file"), [("barracuda", "barracuda", "model.nn"), ("mace-cpp", "mace", "model.pb")]
)
def test_a_lowered_graph_goes_to_its_own_format(graph, tmp_path, out, first, second, file):
    streampack.build(graph, out, target=first)
    streampack.build(out, tmp_path / "again", target=second)
    streampack.build(graph, tmp_path / "direct", target=second)
    assert (tmp_path / "again" / file).read_bytes() == (tmp_path / "direct" / file).read_bytes()


def test_a_build_follows_its_changes(tmp_path, out):
    tensors = layers(3)
    for converted in (3, 1):
        tensors["w1"] += 1
        streampack.build(save(tmp_path / "m", tensors), out, incremental=True)
        report = streampack.build(out, tmp_path / "again", dtype="f16", incremental=True)
        assert (report.converted, stored(tmp_path / "again")) == (converted, cast(tensors, np.float16))


def test_a_model_beside_the_build_stays_the_source(tmp_path):
    save(tmp_path / "model.safetensors", layers(2))
    for _ in range(2):
        streampack.build(tmp_path, tmp_path, dtype="f16", target="pack")
    assert streampack.build(tmp_path, tmp_path, target="pack").notes == []
    assert stored(tmp_path) == contents(layers(2))


def test_another_model_beside_the_build_gets_a_note(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(2)), out)
    save(out / "reference.safetensors", layers(1))
    assert streampack.build(out, tmp_path / "again").notes == [
        "read 'reference.safetensors', not the build beside it; name 'model.manifest' to convert that"
    ]
    assert streampack.build(out / "model.manifest", tmp_path / "again").tensors == 2


def test_damage_is_refused(tmp_path, out):
    streampack.build(save(tmp_path / "m", layers(2)), out, target="pack")
    with pytest.raises(streampack.OutputError, match="would overwrite or delete the source"):
        streampack.build(out, out, target="pack", dtype="f16")
    flip_byte(data_file(out), 7000)
    with pytest.raises(streampack.SourceError, match="tensor 'w1' is damaged"):
        streampack.build(out, tmp_path / "again", dtype="f16")
    data_file(out).unlink()
    with pytest.raises(streampack.SourceError, match="cannot read the data file"):
        streampack.build(out, tmp_path / "again")
