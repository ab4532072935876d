"""Tensors whose values a narrow dtype cannot hold, and quantized ones that need their scales."""

import ml_dtypes
import numpy as np
import pytest
import torch
from int8_reference import quantized
from safetensors.torch import load_file, save_file
from support import cast, contents, layers, mlp, random, run, save, save_model, stored, value
from writers import WRITERS

import streampack
from streampack.pack.folder import stamps_path
from streampack.weights.screening import Screen


def with_rows(array, rows, factor):
    array[rows] *= np.float32(factor)
    return array


FAINT = {
    "throughout": random(0, 40, 40) * 1e-9,
    "subnormal": random(1, 40, 40) * 3e-7,
    "a scalar": np.array(1e-12, np.float32),
    "behind zeros": with_rows(random(2, 700, 500) * 1e-9, slice(600), 0),
    "but for a few": with_rows(random(3, 100, 100), slice(95), 1e-10),
}
SOUND = {
    "zeros": np.zeros((700, 500), np.float32),
    "a padding row": with_rows(random(4, 700, 500), 0, 0),
    "a faint start": with_rows(random(5, 900, 500), slice(600), 1e-10),
    "small": random(6, 40, 40) * 1e-5,
    "empty": np.zeros((0, 4), np.float32),
}


@pytest.mark.parametrize("writer", ["safetensors", "torch transposed", "torch deflated", "zarr 3 sharded"])
def test_f16_keeps_what_it_would_flush(tmp_path, out, writer):
    WRITERS[writer](source := tmp_path / "m", FAINT | SOUND)
    for _ in range(2):  # the second build goes by what the first remembered
        report = streampack.build(source, out, dtype="f16", incremental=True, report=tmp_path / "r.html")
        assert stored(out) == contents(FAINT) | cast(SOUND, np.float16)
        (note,) = (note for note in report.notes if "is kept" in note)
        assert "and 2 more is kept: the values are too small for float16" in note
    assert streampack.verify(out, source).ok


@pytest.mark.parametrize(
    ("source", "option", "size"),
    [(ml_dtypes.bfloat16, "f16", 1e-9), (np.float64, "f16", 1e-9), (np.float64, "f32", 1e-60)],
)
def test_each_dtype_has_its_own_limit(tmp_path, out, source, option, size):
    weights = {"w": (random(0, 9, 9).astype(float) * size).astype(source)}
    WRITERS["safetensors"](tmp_path / "m", weights)
    streampack.build(tmp_path / "m", out, dtype=option)
    assert stored(out) == contents(weights)


def test_a_tensor_that_grows_is_narrowed_and_a_rule_insists(tmp_path, out):
    source = save(tmp_path / "m", {"w": FAINT["throughout"]})
    assert "warning: a --rule narrows 'w'" in streampack.build(source, out, rule="*=f16").notes[0]
    assert stored(out)["w"][0] == "float16"
    for weight, dtype in [(FAINT["throughout"], "float32"), (SOUND["small"], "float16")] * 2:
        streampack.build(save(source, {"w": weight}), out, dtype="f16", incremental=True)
        assert stored(out)["w"][0] == dtype


@pytest.mark.parametrize("options", [{"dtype": "f16"}, {"compute": "f16"}], ids=str)
@pytest.mark.parametrize("faint", [slice(4, None), slice(96)])
def test_a_few_ordinary_rows_do_not_hide_the_others(tmp_path, out, faint, options):
    weights = {"w": with_rows(random(7, 100, 100), faint, 1e-10)}
    streampack.build(save_model(tmp_path / "m", mlp(weights)), out, **options)
    assert stored(out) == contents(weights)


@pytest.mark.parametrize("target", ["mace", "barracuda"])
def test_a_target_with_one_dtype_refuses(tmp_path, out, target):
    source = save_model(tmp_path / "m", mlp({"w": FAINT["throughout"]}, inputs=[value("x", [1, 40])]))
    with pytest.raises(streampack.ConversionError, match="'w' would become zero in float16"):
        streampack.build(source, out, target=target, dtype="f16")


WIDE = {
    "an outlier in each row": with_rows(random(0, 900, 700), -1, 1e5).T.copy(),
    "a mask": random(1, 64, 64) + np.triu(np.full((64, 64), -1e4, np.float32), 1),
}
WIDE["the same mask"] = WIDE["a mask"].copy()
NARROW = layers(2) | {
    "rows of any size": random(2, 64, 64) * np.exp(random(3, 64, 1) * 5),
    "an identity with noise": np.eye(64, dtype=np.float32) + random(4, 64, 64) * 1e-9,
}


def test_int8_keeps_what_it_cannot_span(tmp_path, out):
    source = save(tmp_path / "m", NARROW | WIDE)
    for converted in (10, 0):
        report = streampack.build(source, out, dtype="int8", incremental=True, report=tmp_path / "r.html")
        assert stored(out) == quantized(NARROW) | contents(WIDE) and report.converted == converted
        (note,) = report.notes
        assert all(repr(name) in note for name in WIDE) and "int8 cannot span" in note
    assert streampack.verify(out, source).ok
    assert not streampack.build(source, out, dtype="int8", check=True).stale


def test_the_range_is_that_of_the_channels(tmp_path, out):
    weight, x = with_rows(random(0, 64, 64), -1, 1e5), with_rows(random(1, 64, 2), -1, 1e-5).T.copy()
    source = save_model(tmp_path / "m", mlp({"w": weight}))
    streampack.build(source, out, target="onnx", dtype="int8")
    np.testing.assert_array_equal(run(out / "model.onnx", x=x), run(source, x=x))


@pytest.mark.parametrize("detour", [False, True])
def test_what_was_quantized_unchecked_is_mended(tmp_path, out, monkeypatch, detour):
    source = save(tmp_path / "m", NARROW | WIDE)
    with monkeypatch.context() as patch:
        patch.setattr("streampack.recipes.kernels.int8.is_too_wide", lambda *_: False)
        streampack.build(source, out, dtype="int8")
    stamps_path(out).unlink()
    result = streampack.verify(out, source)
    assert result.ok and "a new build would give 'a mask'" in result.notes[-1]
    if detour:  # which leaves the ruined bytes in the data file
        streampack.build(source, out, dtype="bf16", incremental=True)
    assert streampack.build(source, out, dtype="int8", incremental=True).converted == 2
    assert stored(out) == quantized(NARROW) | contents(WIDE)


def test_an_ordinary_model_is_not_read_for_its_ranges(tmp_path, out, monkeypatch):
    monkeypatch.setattr(Screen, "workers", None)
    for count in (2, 3):
        streampack.build(save(tmp_path / "m", layers(count)), out, dtype="int8", incremental=True)
        assert stored(out) == quantized(layers(count))


FP8 = torch.from_numpy(random(0, 64, 64) * 50).to(torch.float8_e4m3fn)
INT8, INT32, UINT8 = (torch.ones(64, 64, dtype=dtype) for dtype in (torch.int8, torch.int32, torch.uint8))
SCALES = torch.from_numpy(np.abs(random(1, 64, 32)))
SCHEMES = {
    "per channel": {
        "l.weight": FP8,
        "l.weight_scale": SCALES,
        "l.input_scale": SCALES[0, 0],
        "k_scale": SCALES,
    },
    "by blocks": {"l.weight": FP8, "l.weight_scale_inv": SCALES},
    "two levels": {
        "l.weight": FP8,
        "l.weight_scale": SCALES[0, 0],
        "m.weight": UINT8,
        "m.weight_scale_2": SCALES[0, 0],
    },
    "DeepSeek": {"l.weight": FP8, "l.scale": SCALES},
    "Mistral": {"l.weight": FP8, "l.qscale_weight": SCALES, "l.qscale_act": SCALES},
    "TensorRT": {"l.weight": FP8, "l.weights_scaling_factor": SCALES},
    "quanto": {"l.weight._data": FP8, "l.weight._scale": SCALES},
    "a tree of scales": {"l.weight": FP8, "scales.l.weight": SCALES},
    "no module": {"W": FP8, "W_Scale": SCALES},
    "slashes": {"l/kernel": INT8, "l/kernel_scale": SCALES},
    "compressed-tensors": {"l.weight_packed": INT32, "l.weight_scale": SCALES, "l.weight_zero_point": SCALES},
    "GPTQ": {"l.qweight": INT32, "l.qzeros": INT32, "l.scales": SCALES},
    "MLX": {"l.weight": INT32, "l.scales": SCALES, "l.biases": SCALES},
    "HQQ": {"l.W_q": UINT8, "l.scale": SCALES, "l.zero": SCALES},
    "nf4": {"l.weight": UINT8, "l.weight.absmax": SCALES, "l.weight.nested_quant_map": SCALES},
    "bitsandbytes": {"l.weight": INT8, "l.SCB": SCALES},
    "a quantizer module": {"l.weight": FP8, "l.weight_quantizer._amax": SCALES},
    "wrapped twice": {"l.weight._data._data": UINT8, "l.weight._scale": SCALES, "l.weight._shift": SCALES},
    "like a layer scale": {"output_layer": FP8, "output_layer_scale": SCALES},
    "our own": {"w": INT8, "w.scale": SCALES[0]},
}


def bits(tensors):
    return {
        name: (tensor.dtype, tensor.flatten().view(torch.uint8).tolist()) for name, tensor in tensors.items()
    }


def export(tmp_path, tensors, **options):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "m")
    report = streampack.build(tmp_path / "m", tmp_path / "out", target="safetensors", **options)
    return load_file(tmp_path / "out/model.safetensors"), report.notes


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.usefixtures("no_waiting")
def test_codes_and_scales_that_cannot_be_decoded_stay_as_they_are(tmp_path, scheme):
    plain = {"l.bias": SCALES[0], "norm.scale": SCALES[1]}
    for options in ({"dtype": "bf16"}, {"rule": "*=bf16"}):
        found, (note,) = export(tmp_path, SCHEMES[scheme] | plain, **options)
        assert bits(found) == bits(
            SCHEMES[scheme] | {name: array.bfloat16() for name, array in plain.items()}
        )
        assert "quantized weights and their scales" in note
    assert bits(export(tmp_path, SCHEMES[scheme], dtype="int8")[0]) == bits(SCHEMES[scheme])


def test_codes_stay_codes_without_their_scales(tmp_path):
    found, notes = export(tmp_path, SCHEMES["by blocks"], dtype="f32", include="*.weight")
    assert found["l.weight"].dtype == FP8.dtype and "scales" in notes[0]


def test_float8_without_scales_is_cast(tmp_path):
    plain = (FP8.float() / 50).to(FP8.dtype)
    tensors = {"proj": plain, "logit_scale": SCALES[0, 0], "l.weight": plain, "l.norm.scale": FP8[0]}
    tensors |= {"l.scale_proj.weight": SCALES, "l.multiscale_blocks.0.weight": SCALES}
    found, notes = export(tmp_path, tensors, dtype="bf16")
    assert bits(found) == bits({name: tensor.bfloat16() for name, tensor in tensors.items()}) and not notes


def test_codes_whose_scales_are_not_found_get_a_warning(tmp_path):
    _, (note,) = export(tmp_path, {"l.weight": FP8, "l.alpha": SCALES}, dtype="bf16")
    assert "'l.weight' are as large as quantized codes, but no scales" in note


@pytest.mark.parametrize("subtree", [None, "model"])
def test_scales_that_are_not_read(tmp_path, out, subtree):
    for checkpoint in (
        {"model": {"l.weight": FP8}, "scales": {"l.weight": SCALES}},
        {"model": {"l.weight": FP8, "l.weight_scale": 0.01}},
    ):
        torch.save(checkpoint, tmp_path / "m")
        streampack.build(tmp_path / "m", out, dtype="bf16", subtree=subtree)
        assert "bfloat16" not in {dtype for dtype, _, _ in stored(out).values()}


@pytest.mark.parametrize("target", ["safetensors", "zarr"])
def test_an_int8_export_says_who_can_read_it(tmp_path, out, target):
    (note,) = streampack.build(save(tmp_path / "m", layers(1)), out, target=target, dtype="int8").notes
    assert "only a reader that multiplies each int8 tensor by its NAME.scale" in note
