import json

import numpy as np
import pytest
from support import cli, layers, mlp, random, save, save_model

import streampack


def figures(old, new):
    changes = streampack.diff(old, new, values=True).changed
    return {change.name: (change.largest_difference, change.relative_difference) for change in changes}


def expected(old, new):
    difference = new.astype(float) - old
    return pytest.approx(
        (np.abs(difference).max(), np.linalg.norm(difference) / np.linalg.norm(old.astype(float)))
    )


def test_each_changed_tensor_gets_its_largest_and_relative_difference(tmp_path):
    old = {"large": random(0, 900, 700), "ids": np.arange(5), "zeros": np.zeros(3), "grown": np.ones(2)}
    new = {
        "large": old["large"].astype(np.float16),
        "ids": np.arange(5) * 2,
        "zeros": np.ones(3) * 2,
        "grown": np.ones(3),
    }
    old |= {"mask": np.array([-np.inf, np.nan, 4]), "broken": np.ones(4), "same": np.ones(7)}
    new |= {"mask": np.array([-np.inf, np.nan, 5]), "broken": np.full(4, np.nan), "same": np.ones(7)}
    paths = save(tmp_path / "old", old), save(tmp_path / "new", new)
    assert figures(*paths) == {
        **{name: expected(old[name], new[name]) for name in ("large", "ids")},
        "zeros": (2, None),
        "grown": (None, None),
        "mask": (1, 0.25),
        "broken": (None, None),
    }
    result = cli("diff", *paths, "--values")
    assert result.returncode == 1
    assert "mask: values changed (largest difference 1, relative difference 0.25)" in result.stdout
    assert all(
        change["largest_difference"] is None
        for change in json.loads(cli("diff", *paths, "--json").stdout)["changed"]
    )


@pytest.mark.parametrize("target", ["onnx", "safetensors", "gguf"])
def test_quantized_outputs_are_compared_by_what_they_stand_for(target, small_llama, tmp_path):
    source = small_llama if target == "gguf" else save_model(tmp_path / "m.onnx", mlp(layers(2, (64, 64))))
    streampack.build(source, tmp_path / "exact", target=target, dtype="f32")
    streampack.build(source, tmp_path / "small", target=target, dtype="q8_0" if target == "gguf" else "int8")
    found = figures(tmp_path / "exact", tmp_path / "small")
    with streampack.open(tmp_path / "exact") as exact, streampack.open(tmp_path / "small") as small:
        assert found and found == {name: expected(exact[name], small.dequantize(name)) for name in found}
