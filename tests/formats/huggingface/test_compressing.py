"""--dtype fp8 and w8a16, against transformers and compressed-tensors."""

import math
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from language_models import config_in, load, logits, random_model, save_model
from real_models import smollm2
from safetensors.torch import load_file, save_file

import streampack

each_scheme = pytest.mark.parametrize("scheme", ["fp8", "w8a16"])
MODELS = {
    "llama": {"tie_word_embeddings": True, "intermediate_size": 9004},
    "qwen2": {},
    "phi3": {},
    "gemma2": {"head_dim": 16},
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
}


@each_scheme
@pytest.mark.parametrize("kind", MODELS)
def test_transformers_computes_with_the_values_that_the_folder_stands_for(kind, scheme, tmp_path, out):
    source = save_model(tmp_path / "source", random_model(kind, **MODELS[kind]).bfloat16())
    report = streampack.build(
        source, out, dtype=scheme, rule="model.layers.1.self_attn.*=keep", report=tmp_path / "r.html"
    )
    errors = [
        tensor.relative_error for tensor in report.statistics.tensors if tensor.dtype != tensor.source_dtype
    ]
    assert errors and all(1e-3 < error < (0.04 if scheme == "fp8" else 0.012) for error in errors)
    streampack.build(out, tmp_path / "floats", target="safetensors", dtype="bf16")
    assert "quantization_config" not in config_in(tmp_path / "floats")
    assert torch.equal(logits(load(out)), logits(load(tmp_path / "floats")))
    streampack.build(out / "model.manifest", tmp_path / "by manifest", target="pack", dtype="bf16")
    assert streampack.diff(tmp_path / "by manifest", tmp_path / "floats").equal
    original, floats = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "floats"))
    with streampack.open(out) as pack:
        for name, weight in original.items():
            values = torch.from_numpy(pack.dequantize(name if name in pack else f"{name}_packed"))
            assert torch.equal(values.bfloat16(), floats[name])
            assert (values - weight).norm() <= (0 if "1.self_attn" in name else 0.04) * weight.norm()
    assert streampack.verify(out, source).problems == []
    assert streampack.compact(out).files_written == []


@each_scheme
def test_the_bytes_depend_on_no_kernel_and_zeros_stay_zeros(scheme, small_llama, tmp_path, use_kernels):
    model = load(small_llama)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[:2] *= torch.tensor([[0], [1e-7]])
    source = save_model(tmp_path / "source", model.half())
    streampack.build(source, tmp_path / "usual", dtype=scheme)
    use_kernels("numpy")
    streampack.build(source, tmp_path / "plain", dtype=scheme)
    assert streampack.diff(tmp_path / "usual", tmp_path / "plain").equal
    assert logits(load(tmp_path / "plain")).isfinite().all()


def test_what_would_not_load_is_refused(small_llama, tmp_path, out):
    gpt2 = save_model(tmp_path / "gpt2", random_model("gpt2", n_embd=32, n_layer=1, n_head=2))
    tensors = load_file(small_llama / "model.safetensors")
    save_file(tensors, tmp_path / "bare.safetensors")
    mixture = save_model(tmp_path / "mixture", random_model("mixtral"))
    for source, options, message in (
        (gpt2, {}, "this is a gpt2"),
        (tmp_path / "bare.safetensors", {}, "the source has none"),
        (mixture, {"rule": "*.w1.*=keep"}, "takes all experts"),
        (small_llama, {"exclude": "*norm*"}, "--exclude leaves out"),
        (small_llama, {"rule": "*up_proj*=w8a16"}, "only one of"),
        (small_llama, {"rule": "*embed*=fp8"}, "matches no linear layer"),
        (small_llama, {"target": "pack"}, "is for --target safetensors"),
    ):
        with pytest.raises(streampack.StreampackError, match=message):
            streampack.build(source, out, dtype="fp8", **options)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_bytes((small_llama / "config.json").read_bytes())
    with pytest.raises(streampack.OutputError, match="would load wrongly"):
        streampack.build(small_llama, tmp_path / "mine", dtype="fp8")
    tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(tensors, save_model(tmp_path / "broken", load(small_llama)) / "model.safetensors")
    with pytest.raises(streampack.ConversionError, match=r"up_proj.*holds NaN"):
        streampack.build(tmp_path / "broken", out, dtype="w8a16")


@pytest.mark.slow
def test_the_perplexity_of_smollm2_stays_within_three_percent(download, tmp_path, remove_large_files):
    source = smollm2(download)
    text = topics["compound"]
    tokens = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids

    def perplexity(folder):
        model = load(folder)
        with torch.no_grad():
            model(tokens[:, :2])  # The first pass expands the weights.
            batch = tokens[0, :2048].view(4, 512)
            # bf16 is slow on most CPUs, and transformers' own float() refuses a quantized model.
            return math.exp(torch.nn.Module.float(model)(batch, labels=batch).loss)

    expected = perplexity(source)
    for scheme in ("fp8", "w8a16"):
        streampack.build(source, tmp_path / scheme, dtype=scheme)
        found = perplexity(tmp_path / scheme)
        print(f"{scheme}: {found:.3f}, against {expected:.3f}")
        assert found == pytest.approx(expected, rel=0.03)
