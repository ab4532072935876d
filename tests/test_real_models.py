"""Published models. Run with -s to see the errors that docs/precision.md quotes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from real_models import KOKORO_PROBE, ONNX_MODELS, PHONEMES
from safetensors import safe_open
from support import random, rounded, run, save_model, value

import streampack

pytestmark = pytest.mark.usefixtures("remove_large_files")


def run_with_probe(path, feeds, folder):
    """Without a real voice the waveform is chaotic, so an inner value comes first."""
    model = onnx.load(path, load_external_data=False)
    model.graph.output.insert(0, value(KOKORO_PROBE))
    return run(save_model(folder / "probed.onnx", model), **feeds)


@pytest.mark.parametrize("name", ONNX_MODELS)
def test_onnx_models_run(download, tmp_path, out, name):
    repository, file, feeds, errors = ONNX_MODELS[name]
    source = download(repository, file)

    def outputs(path, folder):
        return run_with_probe(path, feeds, folder) if name == "Kokoro" else run(path, **feeds)

    expected = outputs(source, tmp_path)
    streampack.build(source, out, target="onnx")
    for found, wanted in zip(outputs(out / "model.onnx", out), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    for dtype, known_error in errors.items():
        streampack.build(source, out, target="onnx", dtype=dtype)
        error = relative_error(outputs(out / "model.onnx", out)[0], expected[0])
        print(f"{name} {dtype}: relative L2 error {error:.1e}")
        assert 0 < error <= 2 * known_error
        assert streampack.inspect(out).nbytes < 0.52 * source.stat().st_size


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ONNX_MODELS)
def test_f16_arithmetic_is_as_good_as_onnxruntimes_converter(download, tmp_path, out, name):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    repository, file, feeds, _ = ONNX_MODELS[name]
    model = onnx.load(download(repository, file))
    if name == "Kokoro":
        model.graph.output.insert(0, value(KOKORO_PROBE))
    source = save_model(tmp_path / "source.onnx", model)
    rival = save_model(tmp_path / "rival.onnx", convert_float_to_float16(model, keep_io_types=True))
    streampack.build(source, out, target="onnx", compute="f16")
    expected = run(source, **feeds)[0]
    ours, theirs = (relative_error(run(path, **feeds)[0], expected) for path in (out / "model.onnx", rival))
    print(f"{name} --compute f16: relative L2 error {ours:.2e}; onnxruntime's converter {theirs:.2e}")
    assert 0 < ours <= 1.5 * theirs
    assert streampack.inspect(out).nbytes < 0.52 * source.stat().st_size


def test_minilm_in_int8(download, out):
    repository, file, feeds, _ = ONNX_MODELS["MiniLM"]
    source = download(repository, file)
    report = streampack.build(source, out, target="onnx", dtype="int8")
    size = (
        sum((out / name).stat().st_size for name in ("model.onnx", report.data_file)) / source.stat().st_size
    )
    found, expected = run(out / "model.onnx", **feeds)[0], run(source, **feeds)[0]
    pooled = [states.mean(axis=1) for states in (found, expected)]
    cosine = (
        np.prod([rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in pooled], axis=0)
        .sum(axis=1)
        .min()
    )
    print(f"MiniLM int8: {size:.3f}x, error {relative_error(found, expected):.1e}, cosine {cosine:.4f}")
    (seeded,) = streampack.verify(out, source, run=True).outputs
    assert seeded.relative_error == pytest.approx(relative_error(found, expected), rel=0.3)
    assert size <= 0.3 and cosine >= 0.997


def test_piper_keeps_its_length_with_an_int8_decoder(download, out):
    repository, file, feeds, _ = ONNX_MODELS["piper"]
    source = download(repository, file)
    streampack.build(source, out, target="onnx", rule="dec.*=int8")
    found, expected = run(out / "model.onnx", **feeds)[0], run(source, **feeds)[0]
    assert found.shape == expected.shape
    print(f"piper dec.*=int8: relative L2 error {relative_error(found, expected):.1e}")
    assert 0 < relative_error(found, expected) < 0.1


def test_kokoro_has_no_error_but_that_of_rounding(download, tmp_path, out):
    source = download(*ONNX_MODELS["Kokoro"][:2])
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.ndim >= 2 and array.size >= 1024:
            tensor.CopyFrom(numpy_helper.from_array(rounded(array), tensor.name))
    streampack.build(source, out, target="onnx", dtype="f16")
    feeds = {"input_ids": PHONEMES[:, :24], "style": random(0, 1, 256) / 10, "speed": np.ones(1, np.float32)}
    expected = run(save_model(tmp_path / "rounded.onnx", model), **feeds)
    np.testing.assert_array_equal(run(out / "model.onnx", **feeds), expected)


@pytest.mark.parametrize("repository", ["openai-community/gpt2", "facebook/bart-large-cnn"])
@pytest.mark.parametrize(("dtype", "reference"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_checkpoints_equal_the_reference_casts(download, out, repository, dtype, reference):
    source = download(repository, "model.safetensors")
    streampack.build(source, out, dtype=dtype)
    with safe_open(source, "numpy") as original, streampack.open(out) as pack:
        assert set(pack) == set(original.keys())
        for name, array in pack.items():
            expected = original.get_tensor(name).astype(reference)
            assert array.dtype == reference
            assert np.array_equal(array.view(np.uint16), expected.view(np.uint16)), name
