"""Published models. Run with -s to see the errors that docs/formats.md quotes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors import safe_open
from support import random, rounded, run, save_model, value

import streampack

pytestmark = pytest.mark.usefixtures("remove_large_files")

TOKENS = np.random.default_rng(0).integers(1000, 20000, (4, 32))
PHONEMES = np.random.default_rng(0).integers(3, 60, (1, 48))
HELLO_WORLD = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]])
KOKORO_PROBE = "/decoder/decoder/decode.3/Div_4_output_0"

# Repository, file, inputs, and the relative L2 errors measured independently for f16 and bf16 storage.
ONNX_MODELS = {
    "MiniLM": (
        "Xenova/all-MiniLM-L6-v2",
        "onnx/model.onnx",
        {
            "input_ids": TOKENS,
            "attention_mask": np.ones_like(TOKENS),
            "token_type_ids": np.zeros_like(TOKENS),
        },
        {"f16": 6.2e-4, "bf16": 4.2e-3},
    ),
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        # Without noise, so that the waveform repeats.
        {"input": PHONEMES, "input_lengths": np.array([48]), "scales": np.array([0, 1, 0], np.float32)},
        {"f16": 3.4e-2, "bf16": 1.6e-1},
    ),
    "Kokoro": (
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "onnx/model.onnx",
        # Its error depends on the input: random phonemes and styles give up to 30 times as much.
        {"input_ids": HELLO_WORLD, "style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)},
        {"f16": 2.2e-4, "bf16": 1.9e-3},
    ),
}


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
        error = np.linalg.norm(outputs(out / "model.onnx", out)[0] - expected[0]) / np.linalg.norm(
            expected[0]
        )
        print(f"{name} {dtype}: relative L2 error {error:.1e}")
        assert 0 < error <= 2 * known_error
        assert streampack.inspect(out).nbytes < 0.52 * source.stat().st_size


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
