"""A small random model of each architecture must give transformers' results in llama.cpp."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from gguf_files import keys_of, tensors_of
from language_models import (
    SIZES,
    TEXT,
    VOCABULARY,
    edit_json,
    random_model,
    save_model,
    save_wordpiece,
    write_json,
)
from safetensors.torch import load_file, save_file

import streampack

pytestmark = pytest.mark.slow

EXACT = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1
FACTORS = {"long_factor": [1 + n / 2 for n in range(6)], "short_factor": [1 + n / 9 for n in range(6)]}
GEMMA = {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 77.0}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}


def rope(kind="default", **more):
    return {"rope_type": kind, "rope_theta": 500.0, **more}


def stretched(kind, **more):
    return {"rope_parameters": rope(kind, factor=4.0, original_max_position_embeddings=64, **more)}


MODELS = {
    "llama": ("llama", {"rope_parameters": rope()}),
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "tie_word_embeddings": True},
    ),
    "llama 3": ("llama", stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "linear rope": ("llama", {"rope_parameters": rope("linear", factor=3.0)}),
    "dynamic rope": ("llama", {"rope_parameters": rope("dynamic", factor=3.0)}),
    "mistral": ("mistral", {"rope_parameters": rope(), "sliding_window": None}),
    "mixtral": ("mixtral", {"rope_parameters": rope(), "num_local_experts": 4}),
    "qwen2": ("qwen2", {"rope_parameters": rope()}),
    "yarn": ("qwen2", stretched("yarn")),
    "yarn with a factor of attention": ("qwen2", stretched("yarn", attention_factor=1.5)),
    "qwen3": ("qwen3", {"rope_parameters": rope(), "head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", {"rope_parameters": rope(), **EXPERTS}),
    "gemma2": ("gemma2", {"rope_parameters": rope(), "final_logit_softcapping": 9.0, **GEMMA}),
    "gemma3": (
        "gemma3_text",
        {"rope_parameters": {"full_attention": rope("linear", factor=2.0), **LOCAL}, **GEMMA},
    ),
    "gemma3 with another period": (
        "gemma3_text",
        {"layer_types": ["sliding_attention", "full_attention"] * 3, **GEMMA},
    ),
    "phi3": ("phi3", {"rope_parameters": rope()}),
    "longrope": (
        "phi3",
        {
            "rope_parameters": rope("longrope", partial_rotary_factor=0.75, **FACTORS),
            "original_max_position_embeddings": 32,
        },
    ),
    "gpt2": (
        "gpt2",
        {
            "vocab_size": VOCABULARY,
            "n_embd": 64,
            "n_layer": 2,
            "n_head": 4,
            "n_inner": 96,
            "n_positions": 256,
        },
    ),
}


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_same_logits(llama_cpp, model, folder, tolerance=1e-5):
    streampack.build(folder, path := folder.with_name("m.gguf"))
    llama_cpp(
        "results",
        "-m",
        path,
        "-p",
        TEXT[:90],
        "-o",
        results := folder.with_name("results"),
        "-c",
        256,
        *EXACT,
    )
    found = tensors_of(results)
    ids = found["tokens"].data.tolist()
    assert len(ids) > 32
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].numpy()
    assert relative_error(found["logits"].data.reshape(expected.shape), expected) < tolerance


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_those_of_transformers(tmp_path, llama_cpp, name):
    model_type, settings = MODELS[name]
    model = random_model(model_type, **settings)
    # llama.cpp takes GELU from a table of f16.
    tolerance = 2e-3 if model_type.startswith(("gemma", "gpt2")) else 1e-5
    assert_same_logits(llama_cpp, model, save_model(tmp_path / "model", model), tolerance)


def test_the_text_model_of_a_gemma3_that_also_sees(tmp_path, llama_cpp):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = random_model("gemma3", text_config=SIZES | GEMMA, vision_config=vision, mm_tokens_per_image=4)
    assert_same_logits(llama_cpp, model, save_model(tmp_path / "model", model), 2e-3)


def built(folder):
    streampack.build(folder, path := folder.with_name(f"{folder.name}.gguf"))
    return path.read_bytes()


@pytest.mark.parametrize("name", ["llama 3", "linear rope", "yarn", "gemma3", "longrope"])
def test_a_config_of_transformers_4_gives_the_same_file(tmp_path, name):
    folder = save_model(tmp_path / "new", random_model(MODELS[name][0], **MODELS[name][1]))
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    if name == "gemma3":
        config["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
        scaling = scaling["full_attention"]
        del config["layer_types"]
    config |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if name != "llama 3":
        scaling["type"] = scaling.pop("rope_type")
    write_json(shutil.copytree(folder, tmp_path / "old") / "config.json", config | {"rope_scaling": scaling})
    assert built(tmp_path / "old") == built(folder)


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3_moe", "gemma2", "gpt2"])
def test_other_ways_of_saving_give_the_same_file(tmp_path, name):
    model = random_model(MODELS[name][0], **MODELS[name][1])
    expected = built(save_model(tmp_path / "plain", model))
    assert built(save_model(tmp_path / "sharded", model, max_shard_size="100KB")) == expected
    # Its state_dict has the experts stacked, and any tied tensor twice.
    (pickled := shutil.copytree(tmp_path / "plain", tmp_path / "pickled")).joinpath(
        "model.safetensors"
    ).unlink()
    state = {
        key: tensor for key, tensor in model.state_dict().items() if (name, key) != ("gpt2", "lm_head.weight")
    }
    torch.save(state, pickled / "pytorch_model.bin")
    assert built(pickled) == expected


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_bert_gives_the_embeddings_of_transformers(tmp_path, llama_cpp, pooling):
    model, folder = random_model("bert", transformers.AutoModel), tmp_path / "model"
    model.save_pretrained(folder)
    save_wordpiece(folder)
    # Old checkpoints have other names for the norms' weights.
    weights = load_file(folder / "model.safetensors")
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma"): tensor for name, tensor in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")
    write_json(
        folder / "modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    )
    (folder / "1_Pooling").mkdir()
    write_json(
        folder / "1_Pooling/config.json", {"pooling_mode_max_tokens": False, f"pooling_mode_{pooling}": True}
    )
    report = streampack.build(folder, path := tmp_path / "m.gguf")
    assert "bert.pooler.dense" in report.notes[-1]

    text = "The quick brown fox, 1234"
    options = "--embd-normalize", -1, "--embd-output-format", "array", "-fa", "off", "-t", 1
    # llama.cpp prints on a thread of its own, and on a busy machine it can exit before that has finished.
    attempts = (llama_cpp("embedding", "-m", path, "-p", text, *options) for _ in range(10))
    (found,) = json.loads(next(printed for printed in attempts if printed.rstrip().endswith("]]")))
    ids = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).encode(text)
    with torch.no_grad():
        states = model(torch.tensor([ids])).last_hidden_state[0].numpy()
    assert (
        relative_error(np.array(found), states.mean(axis=0) if pooling == "mean_tokens" else states[0]) < 2e-3
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "rwkv"}, "'rwkv'.* one of llama, mistral"),
        ("llama", {"rope_parameters": rope("spiral")}, "'spiral'.*'linear' or 'yarn' or 'llama3'"),
        ("llama", {"rope_parameters": rope("yarn", factor=2.0, beta_fast=16)}, "beta_fast is 16"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"num_hidden_layers": 3}, r"lacks 'layers\.2\..*and 6 more"),
        ("llama", {"num_hidden_layers": 1}, r"no place for 'model\.layers\.1\."),
        ("llama", {"num_hidden_layers": 10**9}, "at most 1024"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight' has the shape \[32, 64\].* \[64, 64\]"),
        ("llama", {"hidden_size": "64"}, "hidden_size is '64', and should be"),
        ("llama", {"attention_bias": True}, "lacks .*bias"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "no codes that it fits"),
        ("llama with biases", {"tie_word_embeddings": False}, "lacks 'lm_head.weight'"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma2", {"query_pre_attn_scalar": 50}, "query_pre_attn_scalar is 50"),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 5}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, name, changes, message):
    folder = save_model(tmp_path / "model", random_model(MODELS[name][0], **MODELS[name][1]))
    edit_json(folder / "config.json", **changes)
    with pytest.raises(streampack.StreampackError, match=message):
        streampack.build(folder, tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_sliding_window_that_llama_cpp_ignores_gets_a_warning(tmp_path):
    folder = save_model(tmp_path / "model", random_model("mistral", sliding_window=100))
    assert "beyond 100 tokens" in streampack.build(folder, tmp_path / "m.gguf").notes[0]
    assert keys_of(tmp_path / "m.gguf")["llama.context_length"] == 256
