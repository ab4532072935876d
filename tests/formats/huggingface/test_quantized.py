"""Quantized checkpoints as a source. Each scheme's own library packs them, and says what they stand for."""

import copy
import os
import subprocess
import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from adapters import save_adapter
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from gguf_files import tensors_of, values_of
from language_models import config_in, load, logits, random_model, save_model, write_json
from safetensors.torch import load_file, save_file
from support import layers, save, stored
from transformers.integrations import finegrained_fp8, mxfp4

import streampack


def save_checkpoint(folder, tensors, dtype="float16", **settings):
    folder.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    write_json(
        folder / "config.json", {"model_type": "llama", "dtype": dtype, "quantization_config": settings}
    )
    return folder


def decoded(source, out, dtype="f32"):
    streampack.build(source, out, target="safetensors", dtype=dtype)
    assert not (out / "config.json").exists() or "quantization_config" not in config_in(out)
    assert streampack.verify(out, source).problems == []
    return load_file(out / "model.safetensors")


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert torch.equal(tensor, expected[name]), name


def compress(model, folder, **weights):
    """As llm-compressor does, but with random scales and zero points."""
    config = {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    apply_quantization_config(model, QuantizationConfig(**config), show_progress=False)
    largest = {"int": 2 ** (weights["num_bits"] - 1), "float": 448 if weights["num_bits"] == 8 else 6}
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            scale = (0.5 + torch.rand(module.weight_scale.shape)) * 0.3 / largest[weights["type"]]
            module.weight_scale.data = scale.log2().round().exp2() if "scale_dtype" in weights else scale
            if hasattr(module, "weight_zero_point"):
                zeros = torch.randint(-2, 2, module.weight_zero_point.shape) * (
                    not weights.get("symmetric", True)
                )
                module.weight_zero_point.data = zeros.to(module.weight_zero_point.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_model(folder, model)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {
        name: weight for name, weight in model.state_dict().items() if name.endswith((".weight", ".bias"))
    }


INT8, FLOAT8 = {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 8}
GROUPS = {"type": "int", "strategy": "group", "group_size": 32}
COMPRESSED = {
    "fp8 tensor": FLOAT8 | {"strategy": "tensor"},
    "fp8 channel": FLOAT8 | {"strategy": "channel"},
    "fp8 cropped blocks": FLOAT8 | {"strategy": "block", "block_structure": [48, 40]},
    "int8 channel": INT8 | {"strategy": "channel"},
    "int8 tensor with a zero point": INT8 | {"strategy": "tensor", "symmetric": False},
    "int4": GROUPS | {"num_bits": 4},
    "int4 with zero points": GROUPS | {"num_bits": 4, "symmetric": False},
    "int3 with zero points": GROUPS | {"num_bits": 3, "symmetric": False},
    "mxfp4": GROUPS | {"type": "float", "num_bits": 4, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8},
}


@pytest.mark.parametrize("scheme", COMPRESSED)
def test_compressed_tensors(scheme, tmp_path, out):
    expected = compress(
        random_model("llama", intermediate_size=4192), tmp_path / "source", **COMPRESSED[scheme]
    )
    assert_equal(
        decoded(tmp_path / "source", out), {name: weight.float() for name, weight in expected.items()}
    )
    load(out)


def test_compressed_tensors_with_int8_activations(tmp_path, out):
    from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize

    weight, scale, zero = (
        torch.randn(40, 24),
        torch.rand(40, 1) / 9 + 0.01,
        torch.randint(-9, 9, (40, 1)).char(),
    )
    arguments = QuantizationArgs(strategy="channel", symmetric=False)
    codes = quantize(weight, scale, zero, arguments, torch.int8)
    tensors = {
        "a.weight": codes,
        "a.weight_scale": scale,
        "a.weight_zero_point": zero,
        "a.input_scale": scale[0].clone(),
    }
    source = save_checkpoint(
        tmp_path / "source", tensors, quant_method="compressed-tensors", format="int-quantized"
    )
    assert_equal(decoded(source, out), {"a.weight": dequantize(codes, scale, zero, arguments)})


@pytest.mark.parametrize(("block", "scale_format"), [((128, 128), None), ((64, 32), "ue8m0"), (None, None)])
def test_transformers_fp8(block, scale_format, tmp_path, out):
    settings = SimpleNamespace(weight_block_size=block, scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=settings)
    weights = {"a.weight": torch.randn(768, 384), "experts.down_proj": torch.randn(3, 128, 256)}
    tensors = finegrained_fp8.Fp8Quantize(quantizer).convert(weights)
    source = save_checkpoint(tmp_path / "source", tensors, quant_method="fp8", weight_block_size=block)
    restore = finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one
    expected = {name: restore(tensors[name], tensors[f"{name}_scale_inv"], torch.float32) for name in weights}
    assert_equal(decoded(source, out), expected)


def test_fp8_blocks_that_are_cropped_although_the_shapes_divide(tmp_path, out):
    codes, scales = (torch.randn(576, 192) * 50).to(torch.float8_e4m3fn), torch.rand(5, 2)
    tensors = {"a.weight": codes, "a.weight_scale_inv": scales}
    source = save_checkpoint(tmp_path / "source", tensors, quant_method="fp8", weight_block_size=[128, 128])
    expected = finegrained_fp8._dequantize_fp8_weight(codes, scales, [128, 128], torch.float32)
    assert_equal(decoded(source, out), {"a.weight": expected})
    assert_equal(decoded(source / "model.safetensors", out), {"a.weight": expected})


def test_fp8_without_a_config_as_comfyui_saves_it(tmp_path, out):
    codes, scale = (torch.randn(8, 4, 3, 3) * 50).to(torch.float8_e4m3fn), torch.tensor(0.01)
    marker = torch.zeros(2).to(torch.float8_e4m3fn)
    tensors = {"a.weight": codes, "a.scale_weight": scale, "a.scale_input": scale + 1, "scaled_fp8": marker}
    save_file(tensors, tmp_path / "m.safetensors")
    assert_equal(decoded(tmp_path / "m.safetensors", out), {"a.weight": codes.float() * scale})


def test_a_weight_that_is_named_like_a_scale_stays_and_values_are_compared_decoded(tmp_path, out):
    weights = {"a.weight": (torch.randn(8, 8) * 50).to(torch.float8_e4m3fn), "a.weight_scale": torch.rand(1)}
    learned = {"altup.correct_output_scale": torch.rand(8), "head.output_scale": torch.rand(1)}
    source = save_checkpoint(
        tmp_path / "source", weights | learned | {"self_attn.k_scale": torch.rand(1)}, quant_method="fp8"
    )
    assert decoded(source, out).keys() == {"a.weight", *learned}
    (change,) = streampack.diff(source, out / "model.safetensors", values=True).changed
    assert change.largest_difference == 0


def test_mxfp4(tmp_path, out):
    """Packing it takes a GPU, but any bytes are valid."""
    blocks = torch.randint(256, (3, 1000, 5, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 1000, 5), dtype=torch.uint8)
    source = save_checkpoint(
        tmp_path / "source", {"e.w_blocks": blocks, "e.w_scales": scales}, quant_method="mxfp4"
    )
    assert_equal(decoded(source, out, "bf16"), {"e.w": mxfp4.convert_moe_packed_tensors(blocks, scales)})


@pytest.fixture(scope="session")
def packer(tmp_path_factory):
    """Imports one module of AutoGPTQ or AutoAWQ. As a whole, they need a GPU and an older transformers."""
    if not (os.environ.get("CI") or os.environ.get("STREAMPACK_DOWNLOAD")):
        pytest.skip("this downloads two packages; set STREAMPACK_DOWNLOAD=1")
    folder = tmp_path_factory.mktemp("packers")
    only_python = (
        "--no-deps",
        "--only-binary=:all:",
        "--python-version=3.11",
        "--platform=manylinux2014_x86_64",
    )
    packages = "auto-gptq==0.7.1", "autoawq==0.2.7.post3"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", folder, *only_python, *packages],
        check=True,
    )

    def module(name):
        parts = name.split(".")
        with pytest.MonkeyPatch.context() as patch:
            for package in (".".join(parts[:depth]) for depth in range(1, len(parts))):
                patch.setitem(sys.modules, package, ModuleType(package))
                sys.modules[package].__path__ = [str(folder.joinpath(*package.split(".")))]
            return import_module(name)

    return module


def linear_and_groups(inputs, outputs, group, bits):
    """A layer whose weights are exactly codes times scales, with a scale and a zero point for each group."""
    torch.manual_seed(bits)
    scales = (torch.rand(outputs, inputs // group) / 50 + 0.01).half()
    zeros = torch.randint(1, 2**bits, scales.shape)
    return (
        torch.nn.Linear(inputs, outputs, bias=False),
        scales,
        zeros,
        torch.randint(2**bits, (outputs, inputs)),
    )


@pytest.mark.download
@pytest.mark.parametrize(
    ("bits", "group", "is_shuffled"),
    [(4, 32, False), (4, 64, True), (3, 32, True), (2, 32, False), (8, 320, False)],
)
def test_gptq(packer, bits, group, is_shuffled, tmp_path, out):
    linear, scales, zeros, codes = linear_and_groups(320, 896, group, bits)
    order = (torch.randperm(320) if is_shuffled else torch.arange(320)).int() // group
    linear.weight.data = (codes - zeros[:, order]) * scales[:, order].float()
    layer = packer("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, group, 320, 896, False)
    layer.pack(linear, scales.float(), zeros.float(), order)
    expected = {"a.weight": layer(torch.eye(320)).T}
    assert torch.equal(expected["a.weight"], linear.weight)
    tensors = {f"a.{name}": tensor for name, tensor in layer.state_dict().items()} | {"a.scales": scales.T}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": -1 if group == 320 else group}
    assert_equal(decoded(save_checkpoint(tmp_path / "source", tensors, **settings), out), expected)
    # The second version stores the zero points as they are, and the packer takes one off each.
    layer.pack(linear, scales.float(), zeros.float() + 1, order)
    tensors["a.qzeros"] = layer.qzeros
    second = save_checkpoint(tmp_path / "second", tensors, **settings, checkpoint_format="gptq_v2")
    assert_equal(decoded(second, out), expected)


@pytest.mark.download
def test_awq(packer, tmp_path, out):
    linear, scales, zeros, codes = linear_and_groups(320, 928, 64, 4)
    linear.weight.data = (codes - zeros.repeat_interleave(64, 1)) * scales.repeat_interleave(64, 1).float()
    gemm = packer("awq.modules.linear.gemm")
    layer = gemm.WQLinear_GEMM.from_linear(
        linear, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    expected = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 64).T
    assert torch.equal(expected, linear.weight.half())
    tensors = {f"a.{name}": tensor for name, tensor in layer.state_dict().items()}
    source = save_checkpoint(
        tmp_path / "source", tensors, quant_method="awq", bits=4, group_size=64, version="GEMM"
    )
    assert_equal(decoded(source, out, "f16"), {"a.weight": expected})


@pytest.mark.parametrize("target", ["pack", "safetensors", "zarr"])
def test_our_own_int8(target, tmp_path, out):
    source = save(tmp_path / "m.safetensors", layers(2, (30, 5, 9)) | {"bias": np.ones(3, np.float32)})
    streampack.build(source, tmp_path / "int8", target=target, dtype="int8")
    with streampack.open(tmp_path / "int8") as pack:
        expected = {
            name: torch.from_numpy(pack[name] * pack[f"{name}.scale"][:, None, None]) for name in ("w0", "w1")
        }
    assert_equal(decoded(tmp_path / "int8", out), expected | {"bias": torch.ones(3)})
    streampack.build(tmp_path / "int8", out, target="safetensors", dtype="int8")
    assert stored(out) == stored(tmp_path / "int8")


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A folder in 4 bits, and the model that it stands for."""
    model, folder = random_model("llama"), tmp_path_factory.mktemp("quantized")
    floats = copy.deepcopy(model)
    floats.load_state_dict(compress(model, folder, **COMPRESSED["int4 with zero points"]))
    return folder, floats


def test_keep_copies_it(quantized, out):
    streampack.build(quantized[0], out, target="safetensors")
    assert_equal(load_file(out / "model.safetensors"), load_file(quantized[0] / "model.safetensors"))
    assert config_in(out) == config_in(quantized[0])


def test_it_takes_an_adapter_and_goes_to_gguf(quantized, tmp_path):
    folder, model = quantized
    adapter = save_adapter(tmp_path / "adapter", model)
    for name, source in (("a", folder), ("b", save_model(tmp_path / "floats", model))):
        streampack.build(source, tmp_path / f"{name}.gguf", lora=adapter)
        streampack.build(source, tmp_path / name, target="safetensors", lora=adapter)
    assert torch.equal(logits(load(tmp_path / "a")), logits(load(tmp_path / "b")))
    found, expected = tensors_of(tmp_path / "a.gguf"), tensors_of(tmp_path / "b.gguf")
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_array_equal(values_of(found[name]), values_of(expected[name]))


WORDS = torch.zeros(8, 64, dtype=torch.int32)
GPTQ = {"a.qweight": WORDS, "a.qzeros": WORDS[:2, :8].clone(), "a.scales": torch.ones(2, 64)}
FP8 = torch.ones(64, 64).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"quant_method": "bitsandbytes"}, {"a.weight": WORDS.byte()}, "with bitsandbytes"),
        ({"load_in_8bit": True}, {"a.weight": WORDS.char()}, "with bitsandbytes"),
        ({"quant_method": "hqq"}, {"a.W_q": WORDS.byte()}, "with hqq"),
        ({"quant_method": "awq", "version": "gemv"}, GPTQ, "awq in the layout gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, GPTQ, "format marlin"),
        (
            {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
            GPTQ,
            "nvfp4-pack-quantized",
        ),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, GPTQ, "transform_config"),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, GPTQ, "unknown form"),
        ({"quant_method": "gptq", "group_size": 32}, {"a.qweight": WORDS}, "lacks 'a.scales'"),
        ({"quant_method": "gptq", "group_size": 48}, GPTQ | {"a.scales": torch.ones(2, 63)}, "does not fit"),
        ({"quant_method": "gptq", "group_size": 16}, GPTQ, "'a.scales' is float32"),
        ({"quant_method": "gptq"}, GPTQ | {"a.g_idx": torch.arange(64).int()}, "a group that has no scale"),
        ({"quant_method": "fp8"}, {"a.weight": FP8}, "no part of a whole fp8 layer"),
        ({"quant_method": "fp8"}, {"a.weight": FP8, "a.weight_scale_inv": torch.ones(2, 2)}, "does not fit"),
    ],
)
def test_other_schemes_and_broken_layers_are_refused_by_name(settings, tensors, message, tmp_path, out):
    source = save_checkpoint(tmp_path / "source", tensors, **settings)
    with pytest.raises(streampack.StreampackError, match=message):
        streampack.build(source, out, target="safetensors", dtype="f16")
    streampack.build(source, out, target="safetensors")
    assert (out / "model.safetensors").exists()
