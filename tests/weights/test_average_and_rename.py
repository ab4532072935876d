import ml_dtypes
import numpy as np
import pytest
import torch
from gguf_files import tensors_of, values_of
from language_models import load, random_model, save_model
from support import cli, contents, layers, mlp, random, save, stored
from support import save_model as save_onnx

import streampack


def model(seed, dtype=np.float32):
    weights = {"large": random(seed, 700, 900), "bias": random(seed + 9, 5), "none": random(0, 0, 3)}
    mask = np.array([0, -np.inf], np.float32)
    fixed = {"ids": np.arange(4), "steps": np.array(seed), "same": random(99, 40), "mask": mask}
    return {name: values.astype(dtype) for name, values in weights.items()} | fixed


@pytest.mark.parametrize(
    ("dtype", "option"),
    [(np.float32, "keep"), (np.float64, "keep"), (ml_dtypes.bfloat16, "keep"), (ml_dtypes.bfloat16, "f32")],
)
def test_the_weighted_mean_is_rounded_once(dtype, option, tmp_path, out):
    models = [model(seed, dtype) for seed in (1, 2, 3)]
    first, second, third = (save(tmp_path / f"epoch={n}", tensors) for n, tensors in enumerate(models))
    result = cli(
        "build",
        first,
        "-o",
        out,
        "--target",
        "pack",
        "--dtype",
        option,
        "--average",
        second,
        "--average",
        f"{third}=0.3",
    )
    assert result.returncode == 0 and "'steps' are integer scalars" in result.stderr
    expected = dict(models[0])
    for name in ("large", "bias", "none"):
        mean = (
            sum(
                weight * tensors[name].astype(float)
                for weight, tensors in zip((1, 1, 0.3), models, strict=True)
            )
            / 2.3
        )
        expected[name] = (
            mean
            if dtype == np.float64
            else mean.astype(np.float32).astype(dtype if option == "keep" else np.float32)
        )
    assert stored(out) == contents(expected)
    assert (
        cli("verify", out, "--source", first, "--average", second, "--average", f"{third}=0.3").returncode
        == 0
    )
    assert cli("verify", out, "--source", first, "--average", second).returncode == 1


def test_a_rebuild_follows_each_model_and_its_weight(tmp_path, out):
    first, second = save(tmp_path / "a", layers(3)), save(tmp_path / "b", layers(3))
    options = {"target": "pack", "incremental": True}
    streampack.build(first, out, average=second, **options)
    assert stored(out) == contents(layers(3))
    assert streampack.build(first, out, average=second, **options).bytes_read == 0
    save(second, layers(3) | {"w1": random(7, 40, 40)})
    assert streampack.build(first, out, average=second, **options).converted == 1
    assert streampack.build(first, out, average={second: 0}, **options).stale
    assert stored(out) == contents(layers(3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": None}, "b lacks 'bias'"),
        ({"extra": random(0, 2)}, "a lacks 'extra'"),
        ({"bias": random(0, 6)}, r"'bias' is float32 \[5\] in .*a, and float32 \[6\] in .*b"),
        ({"bias": np.ones(5, np.int8)}, "and int8"),
        ({"ids": np.ones(4, np.int64)}, "'ids' differs between the models"),
    ],
)
def test_mismatched_tensors_are_errors_unless_they_are_left_out(changes, message, tmp_path, out):
    first = save(tmp_path / "a", model(1))
    second = save(
        tmp_path / "b", {name: values for name, values in (model(2) | changes).items() if values is not None}
    )
    with pytest.raises(streampack.StreampackError, match=message):
        streampack.build(first, out, target="pack", average=second)
    streampack.build(
        first, out, target="pack", average=second, rename="^=x.", exclude=[f"x.{name}" for name in changes]
    )
    assert "x.large" in stored(out)


def test_what_cannot_be_averaged_is_refused(tmp_path, out):
    plain, graph = save(tmp_path / "a", layers(1)), save_onnx(tmp_path / "m.onnx", mlp(layers(1)))
    codes = save(tmp_path / "q", {"a.weight": np.ones((4, 4), np.int8), "a.SCB": random(0, 4)})
    for source, options, message in (
        (plain, {"average": f"{plain}=-1"}, "add up to 0"),
        (plain, {"average": {plain: float("nan")}}, "not a finite number"),
        (plain, {"average": graph}, "--weights-only"),
        (graph, {"rename": "w=v"}, "--weights-only"),
        (codes, {"average": codes}, "is quantized"),
    ):
        with pytest.raises(streampack.StreampackError, match=message):
            streampack.build(source, out, target="pack", **options)
    streampack.build(graph, out, target="pack", average=plain, rename="w=v", weights_only=True)
    assert stored(out) == contents({"v0": layers(1)["w0"]})


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_soup_of_language_models_loads_and_goes_to_gguf(kind, tmp_path, out):
    sizes = (
        {"n_embd": 320, "n_layer": 1, "n_head": 4, "vocab_size": 704} if kind == "gpt2" else {"head_dim": 256}
    )
    first, second = random_model(kind, **sizes), random_model(kind, **sizes)
    with torch.no_grad():
        for weight in second.parameters():
            weight += torch.randn_like(weight)
    folders = [save_model(tmp_path / name, each) for name, each in (("a", first), ("b", second))]
    streampack.build(folders[0], out, target="safetensors", average=folders[1])
    for name, weight in load(out).state_dict().items():
        assert torch.equal(weight, (first.state_dict()[name] + second.state_dict()[name]) / 2)
    streampack.build(folders[0], tmp_path / "one.gguf", average=folders[1], max_memory="1M")
    streampack.build(out, tmp_path / "two.gguf")
    one, two = tensors_of(tmp_path / "one.gguf"), tensors_of(tmp_path / "two.gguf")
    for name in two:
        np.testing.assert_array_equal(values_of(one[name]), values_of(two[name]))


def test_renames_run_in_order_and_globs_see_the_new_names(tmp_path, out):
    source, options = save(tmp_path / "a", layers(3)), {"target": "pack", "incremental": True}
    renames = [r"w(?=\d)=layer.", r"\.(\d)$=.\1.weight"]
    streampack.build(source, out, rename=renames, exclude="layer.2.*", rule="layer.1.*=f16", **options)
    w0, w1, w2 = layers(3).values()
    assert stored(out) == contents({"layer.0.weight": w0, "layer.1.weight": w1.astype(np.float16)})
    assert streampack.verify(out, source).problems == []
    streampack.build(source, out, **options)
    report = streampack.build(source, out, rename={"w0": "t", "w1": "w0", "t": "w1"}, **options)
    assert report.converted == 0 and stored(out) == contents({"w0": w1, "w1": w0, "w2": w2})


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (r"\d=", "both 'w0' and 'w1' the name 'w'"),
        ("w0=w1", "both 'w0' and 'w1'"),
        ("w0=", "empty"),
        ("x=y", "matches no tensor"),
        ("w0", "is not REGEX=REPLACEMENT"),
        ("(=y", "is not valid"),
        (r"w=\2", "is not valid"),
    ],
)
def test_a_bad_rename_is_an_error(rename, message, tmp_path, out):
    with pytest.raises(streampack.UsageError, match=message):
        streampack.build(save(tmp_path / "a", layers(2)), out, rename=rename)
