"""A state_dict as the source, and torch tensors and floats from a pack."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from gguf_files import tensors_of, values_of
from language_models import random_model
from support import contents, layers, mlp, random, save_model, stored

import streampack


def test_a_state_dict_gives_what_its_file_gives(tmp_path, out):
    state = random_model("llama", tie_word_embeddings=True).bfloat16().state_dict()
    wide = torch.randn(700, 900, requires_grad=True)
    state |= {"turned": wide.T, "part": wide[3:, 5::2], "repeated": wide[0].expand(3, -1), "none": wide[:0]}
    state |= {
        "flags": wide > 0,
        "step": torch.tensor(3),
        "conjugate": torch.randn(4, dtype=torch.cfloat).conj(),
    }
    state |= {"eight": wide.to(torch.float8_e5m2), "optimizer": {"inner": wide[1], "rate": 0.1}}
    torch.save(state, tmp_path / "state.pt")
    for dtype in ("keep", "int8"):
        report = streampack.build(state, out, target="safetensors", dtype=dtype)
        streampack.build(tmp_path / "state.pt", tmp_path / "from file", target="safetensors", dtype=dtype)
        assert stored(out) == stored(tmp_path / "from file") and report.skipped == {"optimizer.rate": "float"}


def test_arrays_of_any_layout(out):
    values = random(0, 600, 500)
    records = np.zeros(5, [("a", "u1"), ("b", "f4")])
    arrays = {
        "c": values,
        "f": values.T,
        "back": values[::-1],
        "field": records["b"],
        "scalar": np.float16(2),
    }
    streampack.build(arrays | {"big": values.astype(">f4")}, out, target="pack")
    assert stored(out) == contents(arrays | {"big": values})


def test_a_rebuild_sees_a_change_in_place_and_converts_only_that(out):
    arrays, options = layers(4), {"dtype": "f16", "incremental": True}
    assert streampack.build(arrays, out, **options).converted == 4
    assert not streampack.build(arrays, out, **options).stale
    arrays["w2"][-1, -1] = 5
    assert streampack.build(arrays, out, **options).converted == 1
    assert stored(out) == contents({name: values.astype(np.float16) for name, values in arrays.items()})


def test_it_is_not_copied(out):
    arrays = {"w": np.ones((4096, 4096), np.float32)}
    streampack.build(layers(1), out, target="pack", dtype="f16")
    tracemalloc.start()
    streampack.build(arrays, out, target="pack", dtype="f16", jobs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < arrays["w"].nbytes / 4


def freed():
    (tensor := torch.ones(9)).untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, device="meta"), "device meta"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (freed, "no storage"),
        (lambda: np.array(["text"]), "dtype str"),
        (lambda: [1.0], "holds no tensor"),
    ],
)
def test_what_has_no_plain_values_is_refused(make, message, out):
    with pytest.raises(streampack.SourceError, match=message):
        streampack.build({"w": make()}, out, target="pack")


@pytest.mark.parametrize("target", ["pack", "safetensors"])
def test_a_torch_tensor_shares_the_arrays_memory_and_spares_the_file(target, out):
    state = {"a": torch.randn(300, 70).bfloat16(), "b": torch.tensor(True), "c": torch.ones(0, 2)}
    streampack.build(state, out, target=target)
    with streampack.open(out) as pack:
        tensors = {name: pack.torch(name) for name in pack}
        assert tensors["a"].data_ptr() == pack["a"].ctypes.data
    del pack
    gc.collect()
    assert all(torch.equal(tensors[name], tensor) for name, tensor in state.items())
    tensors["a"].zero_()
    assert streampack.verify(out).ok


def test_dequantizing_int8_along_any_axis_and_floats(tmp_path, out):
    weights = layers(2, (64, 64))
    streampack.build(save_model(tmp_path / "m.onnx", mlp(weights)), out, dtype="int8", rule="w1=bf16")
    with streampack.open(out) as pack:
        np.testing.assert_array_equal(pack.dequantize("w0"), pack["w0"] * pack["w0.scale"])
        for name, values in weights.items():
            assert pack.dequantize(name).dtype == np.float32
            np.testing.assert_allclose(pack.dequantize(name), values, atol=0.02)
    code = "import streampack, sys; streampack.open('.').dequantize('w0'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=out)


def test_dequantizing_blocks(small_llama, tmp_path):
    streampack.build(small_llama, tmp_path / "m.gguf", dtype="q4_k_m")
    with streampack.open(tmp_path / "m.gguf") as pack:
        for name, tensor in tensors_of(tmp_path / "m.gguf").items():
            np.testing.assert_array_equal(pack.dequantize(name), values_of(tensor))


def test_codes_whose_scales_are_not_recorded_are_not_given_as_values(out):
    codes = {"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "b.qweight": torch.ones(2, 2).int()}
    streampack.build(codes | {"a.weight_scale": torch.ones(1)}, out, target="pack")
    with streampack.open(out) as pack:
        for name in codes:
            with pytest.raises(streampack.PackError, match="--dtype f32"):
                pack.dequantize(name)
