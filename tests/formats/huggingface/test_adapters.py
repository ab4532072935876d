"""--lora, against PEFT."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from adapters import adapted, save_adapter
from gguf_files import tensors_of, values_of
from language_models import (
    VOCABULARY,
    config_in,
    edit_json,
    load,
    logits,
    random_model,
    save_byte_level,
    save_model,
)
from safetensors.torch import load_file, save_file
from support import cli, stored

import streampack

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

QV = ["q_proj", "v_proj"]
EXPERTS = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]}
GPT2 = {
    "vocab_size": VOCABULARY,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXTRAL = {"num_local_experts": 3}
GPT_OSS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64, "head_dim": 16}
BIASED = {"attention_bias": True}
# The model's type and settings, and the adapter's settings.
FEATURES = {
    "linear": ("llama", {}, {"target_modules": "all-linear"}),
    "several chunks": ("llama", {"intermediate_size": 9001}, {"target_modules": "all-linear", "r": 7}),
    "patterns": (
        "llama",
        {},
        {
            "target_modules": "all-linear",
            "rank_pattern": {"proj": 9, r"layers\.1\..*": 2, "q_proj": 5},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 1.5, "up_proj": 20},
        },
    ),
    "rslora": ("llama", {}, {"target_modules": QV, "use_rslora": True, "rank_pattern": {"q_proj": 3}}),
    "dora": ("llama", {"intermediate_size": 9001}, {"target_modules": "all-linear", "use_dora": True}),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "dora embedding": ("llama", {"vocab_size": 9001}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "fan_in_fan_out": (
        "gpt2",
        GPT2,
        {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True},
    ),
    "dora fan_in_fan_out": ("gpt2", GPT2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d and linear": (
        "gpt2",
        GPT2 | {"tie_word_embeddings": False},
        {"target_modules": ["c_proj", "lm_head"]},
    ),
    "saved modules": ("llama", {}, {"target_modules": QV, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "all biases": ("llama", BIASED, {"target_modules": QV, "bias": "all"}),
    "lora bias": ("llama", BIASED, {"target_modules": QV, "lora_bias": True, "bias": "lora_only"}),
    "tokens": ("llama", {}, {"target_modules": QV, "trainable_token_indices": [700, 0, 5, 6]}),
    "experts apart": ("mixtral", MIXTRAL, EXPERTS | {"alpha_pattern": {"down_proj": 11}}),
    "experts by their old names": ("mixtral", MIXTRAL, {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    "router": ("mixtral", MIXTRAL, {"target_modules": [], "target_parameters": ["mlp.gate.weight"]}),
    "transposed experts": ("gpt_oss", GPT_OSS, EXPERTS),
}


def assert_within_one_rounding(found, exact):
    """Where terms cancel, what remains is the rounding of the sum in f32, so that is allowed too."""
    assert found.keys() == exact.keys()
    for name, tensor in found.items():
        slack = 4 * torch.finfo(torch.float32).eps * exact[name].abs().max()
        half_a_step = exact[name].abs() * torch.finfo(tensor.dtype).eps / 2
        assert ((tensor.float() - exact[name]).abs() <= half_a_step + slack).all(), name


def merge(base, adapter, out, **options):
    report = streampack.build(base, out, target="safetensors", lora=adapter, **options)
    return report, load_file(out / "model.safetensors")


@pytest.mark.parametrize("feature", FEATURES)
def test_a_merge_is_within_one_rounding_of_pefts_in_f32(feature, tmp_path, out):
    kind, sizes, settings = FEATURES[feature]
    base = random_model(kind, **sizes).to(torch.bfloat16)
    save_model(tmp_path / "base", base)
    model = adapted(base.float(), **settings)
    model.save_pretrained(tmp_path / "adapter")
    # PEFT's sums in f32 are off by several roundings themselves, so f32 is held to its merge in f64.
    for dtype, expected, theirs in (
        ("keep", torch.bfloat16, torch.float32),
        ("f16", torch.float16, torch.float32),
        ("f32", torch.float32, torch.float64),
    ):
        copy.deepcopy(model).to(theirs).merge_and_unload().save_pretrained(tmp_path / "theirs")
        exact = load_file(tmp_path / "theirs/model.safetensors")
        _, found = merge(tmp_path / "base", tmp_path / "adapter", out, dtype=dtype)
        assert {tensor.dtype for tensor in found.values()} == {expected}
        assert_within_one_rounding(found, exact)
    assert streampack.verify(out, tmp_path / "base", lora=tmp_path / "adapter").problems == []


class Convolutions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.plane = torch.nn.Conv1d(5, 7, 3), torch.nn.Conv2d(6, 9, (3, 2))
        self.point, self.space = torch.nn.Conv2d(6, 6, 1), torch.nn.Conv3d(2, 5, 2)
        self.attention = torch.nn.MultiheadAttention(8, 2)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_serialization", [True, False])
def test_convolutions_and_a_base_that_is_one_file(use_dora, safe_serialization, tmp_path, out):
    torch.save((base := Convolutions()).state_dict(), tmp_path / "base.pt")
    targets = ["line", "plane", "point", "space", *["attention"] * (not use_dora)]
    model = adapted(base, target_modules=targets, use_dora=use_dora)
    model.save_pretrained(tmp_path / "adapter", safe_serialization=safe_serialization)
    _, found = merge(tmp_path / "base.pt", tmp_path / "adapter", out)
    assert_within_one_rounding(found, model.merge_and_unload().state_dict())


@pytest.mark.parametrize("feature", ["several chunks", "dora", "dora embedding", "transposed experts"])
def test_the_bytes_depend_on_no_kernel_and_no_thread(feature, tmp_path, use_kernels, need_extension):
    kind, sizes, settings = FEATURES[feature]
    save_model(tmp_path / "base", base := random_model(kind, **sizes))
    adapter = save_adapter(tmp_path / "adapter", base, **settings)
    merge(tmp_path / "base", adapter, tmp_path / "usual")
    use_kernels("numpy")
    merge(tmp_path / "base", adapter, tmp_path / "plain", jobs=1, max_memory="1M")
    assert stored(tmp_path / "usual") == stored(tmp_path / "plain")


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": QV}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": QV, "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": QV, "modules_to_save": ["embed_tokens"]}, False),
        ({"target_modules": QV, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": QV, "trainable_token_indices": [3, 9]}, True),
        ({"target_modules": QV, "trainable_token_indices": {"embed_tokens": [3, 9]}}, True),
    ],
)
@pytest.mark.parametrize("vocabulary", [VOCABULARY, VOCABULARY + 8])
def test_a_tied_model_answers_as_it_did_in_training(settings, stays_tied, vocabulary, tmp_path, out):
    base = random_model("llama", tie_word_embeddings=True)
    save_model(tmp_path / "base", base)
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = adapted(base, task_type="CAUSAL_LM", **settings)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=vocabulary != VOCABULARY or "auto")
    _, found = merge(tmp_path / "base", tmp_path / "adapter", out)
    assert config_in(out)["tie_word_embeddings"] == stays_tied == ("lm_head.weight" not in found)
    assert config_in(out)["vocab_size"] == vocabulary
    torch.testing.assert_close(logits(load(out)), logits(model), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def base():
    return random_model("llama", hidden_size=256, tie_word_embeddings=True)


@pytest.fixture
def folder(base, tmp_path):
    return save_model(tmp_path / "base", base)


def test_several_adapters_are_added_with_their_scales(base, folder, tmp_path, out):
    first, second = (save_adapter(tmp_path / name, base, seed) for seed, name in enumerate(("a=1", "b")))
    result = cli(
        "build", folder, "-o", out, "--target", "safetensors", "--lora", first, "--lora", f"{second}=-.5"
    )
    assert result.returncode == 0, result.stderr
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base), first).merge_and_unload()
    model = peft.PeftModel.from_pretrained(model, second)
    with peft.helpers.rescale_adapter_scale(model, -0.5):
        torch.testing.assert_close(logits(load(out)), logits(model), atol=2e-4, rtol=0)
    before = stored(out)
    streampack.build(folder, out, target="safetensors", lora={first: 1, second: -0.5})
    assert stored(out) == before
    assert streampack.inspect(out).options["lora"] == ["a=1=1.0", "b=-0.5"]
    with pytest.raises(streampack.UsageError, match="had --lora"):
        streampack.verify(out, folder)


@pytest.mark.parametrize("target", ["pack", "safetensors", "gguf"])
def test_untouched_tensors_are_neither_read_nor_converted_again(base, folder, tmp_path, out, target):
    options = {"target": target, "dtype": "q8_0" if target == "gguf" else "f16", "incremental": True}
    streampack.build(folder, out, **options)
    for seed in (1, 2):
        adapter = save_adapter(tmp_path / f"adapter-{seed}", base, seed)
        report = streampack.build(folder, out, lora=adapter, **options)
        assert report.converted == len(report.difference.changed) == 4
    if target == "pack":  # A container's other tensors are copied, which counts as a read.
        touched = sum(
            weight.nbytes for name, weight in base.state_dict().items() if name.split(".")[-2] in QV
        )
        assert report.bytes_read == touched + sum(
            t.nbytes for t in load_file(adapter / "adapter_model.safetensors").values()
        )
    assert streampack.build(folder, out, lora=adapter, **options).bytes_read == 0
    assert streampack.build(folder, out, lora={adapter: 2}, **options).converted == 4
    streampack.build(folder, tmp_path / "clean", lora={adapter: 2}, **options)
    assert stored(out) == stored(tmp_path / "clean")


@pytest.mark.parametrize(
    "feature", ["linear", "dora", "fan_in_fan_out", "dora fan_in_fan_out", "experts apart", "gemma"]
)
def test_a_merge_goes_to_gguf_without_a_rounding_on_the_way(feature, tmp_path):
    with_norms = (
        "gemma2",
        {"head_dim": 16, "query_pre_attn_scalar": 16},
        {"target_modules": QV, "modules_to_save": ["norm"]},
    )
    kind, sizes, settings = FEATURES.get(feature, with_norms)
    base = random_model(kind, **sizes).to(torch.bfloat16)
    folder, adapter = (
        save_model(tmp_path / "base", base),
        save_adapter(tmp_path / "lora", base.float(), **settings),
    )
    merge(folder, adapter, tmp_path / "merged", dtype="f32")
    for dtype in ("f32", "q8_0"):
        streampack.build(tmp_path / "merged", tmp_path / "two.gguf", dtype=dtype)
        streampack.build(folder, tmp_path / "one.gguf", dtype=dtype, lora=adapter)
        one, two = tensors_of(tmp_path / "one.gguf"), tensors_of(tmp_path / "two.gguf")
        assert one.keys() == two.keys()
        for name in one:
            np.testing.assert_array_equal(values_of(one[name]), values_of(two[name]), name)


def test_a_base_without_the_prefix_of_its_class_and_a_new_head(tmp_path, out):
    kind = transformers.AutoModelForSequenceClassification
    model = random_model("bert", kind, num_labels=2)
    model.bert.save_pretrained(tmp_path / "base")
    model = adapted(model, target_modules=["query", "value"], task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    report, _ = merge(tmp_path / "base", tmp_path / "adapter", out)
    assert "adds 'classifier." in " ".join(report.notes)
    torch.testing.assert_close(logits(load(out, kind)), logits(model), atol=2e-4, rtol=0)


def test_the_adapters_tokenizer_replaces_all_of_the_bases(base, folder, tmp_path, out):
    (folder / "added_tokens.json").write_text("{}")
    save_byte_level(adapter := save_adapter(tmp_path / "adapter", base), "digits")
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    merge(folder, adapter, out)
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (adapter / name).read_bytes()
    assert not (out / "added_tokens.json").exists() and not (out / "adapter_config.json").exists()


def test_an_adapter_with_a_name_and_a_config_file(base, folder, tmp_path):
    save_adapter(tmp_path / "saved" / "french", base)
    (tmp_path / "streampack.toml").write_text('source = "base"\nlora = ["saved=0.5"]\ntarget = "safetensors"')
    assert cli("build", "--config", tmp_path / "streampack.toml").returncode == 0
    merge(folder, f"{tmp_path}/saved/french/adapter_model.safetensors=0.5", tmp_path / "direct")
    assert stored(tmp_path / "streampack-out") == stored(tmp_path / "direct")


def test_an_obfuscated_merge_is_verified_without_its_key(base, folder, tmp_path, out):
    first, second = (save_adapter(tmp_path / str(seed), base, seed) for seed in (1, 2))
    streampack.build(
        folder, out, target="pack", dtype="int8", lora=first, obfuscate="key", rename="^model=secret"
    )
    assert b"secret" not in (out / "model.manifest").read_bytes()
    assert streampack.verify(out, folder, lora=first).problems == []
    assert not streampack.verify(out, folder, lora=second).ok


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base"),
        ({"layer_replication": [[0, 1]]}, {}, "sets layer_replication"),
        ({"alora_invocation_tokens": [1]}, {}, "sets alora_invocation_tokens"),
        ({"use_something_new": True}, {}, "sets use_something_new"),
        ({"r": 8}, {}, "the rank 8, but its tensors have 4"),
        ({"rank_pattern": {"(": 1}}, {}, "regular expressions"),
        ({"lora_alpha": "many"}, {}, "no number"),
        ({"use_dora": True}, {}, "use_dora and the tensors"),
        ({}, {f"{Q}.lora_B.weight": None}, "lacks lora_A or lora_B"),
        ({}, {f"{Q}.lora_E": torch.ones(4)}, "of a kind that cannot be merged"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(4, 255)}, r"is no update of .*q_proj.weight.*\[256, 256\]"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(0)}, "holds no floats"),
        ({}, {f"{Q}.lora_B.bias": torch.ones(256)}, "no tensor .*q_proj.bias"),
        ({}, {f"{Q}.lora_B.weight": torch.full((256, 4), torch.nan)}, "may have diverged"),
        ({}, {f"{Q}.base_layer.weight": torch.ones(3, 256)}, r"is \[3, 256\]"),
        ({}, {"base_model.model.value_head.weight": torch.ones(3)}, "no tensor 'value_head.weight'"),
        (
            {},
            {f"mtp.layers.1.mlp.up_proj.lora_{part}.weight": torch.ones(4, 4) for part in "AB"},
            "no tensor 'mtp",
        ),
        (
            {},
            {
                f"layers.0.self_attn.q_proj.lora_{part}.weight": torch.ones(*shape)
                for part, shape in (("A", (4, 256)), ("B", (256, 4)))
            },
            "two of its modules",
        ),
        ({}, {f"{Q}x.lora_{part}.weight": torch.ones(4, 4) for part in "AB"}, "no tensor .*q_projx"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_an_error(
    base, folder, tmp_path, out, settings, tensors, message
):
    adapter = save_adapter(tmp_path / "adapter", base)
    edit_json(adapter / "adapter_config.json", **settings)
    edited = load_file(path := adapter / "adapter_model.safetensors") | tensors
    save_file({name: tensor for name, tensor in edited.items() if tensor is not None}, path)
    with pytest.raises(streampack.StreampackError, match=message):
        merge(folder, adapter, out)
    assert not (out / "model.safetensors").exists()


def test_a_later_adapter_may_not_undo_an_earlier_one(base, folder, tmp_path, out):
    adapter = save_adapter(tmp_path / "adapter", base, modules_to_save=["input_layernorm"])
    with pytest.raises(streampack.ConversionError, match="would undo an earlier --lora"):
        merge(folder, [adapter, adapter], out)


def test_an_adapter_as_the_source_gets_the_command_to_use(base, folder, tmp_path, out):
    adapter = save_adapter(tmp_path / "my adapter", base)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    command = f"streampack build {folder} --lora '{adapter}'"
    assert command in " ".join(streampack.build(adapter, out, target="safetensors").notes)
    result = cli("build", adapter, "-o", tmp_path / "m.gguf")
    assert result.returncode == 2 and command in result.stderr
    with pytest.raises(streampack.SourceError, match=r"has no adapter_config\.json"):
        streampack.build(folder, out, lora=folder)
    assert json.loads(cli("inspect", adapter, "--json").stdout)["notes"]


def test_the_newer_of_a_final_save_and_the_last_checkpoint_is_merged(base, folder, tmp_path, out):
    run = save_adapter(tmp_path / "run", base, 1)
    (run / "tokenizer.json").write_text("of the run before")
    (save_adapter(run / "checkpoint-9", base, 2) / "trainer_state.json").write_text("{}")
    for newer in (run / "checkpoint-9", run):
        (newer / "adapter_model.safetensors").touch()
        merge(folder, run, out)
        merge(folder, newer / "adapter_model.safetensors", tmp_path / "expected")
        assert stored(out) == stored(tmp_path / "expected")
        assert ((out / "tokenizer.json").read_text() == "of the run before") == (newer == run)
    with pytest.raises(streampack.SourceError, match="is an adapter"):
        streampack.build(run, out, average=run / "checkpoint-9")
