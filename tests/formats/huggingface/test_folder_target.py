"""--target safetensors from a Hugging Face folder gives one that transformers loads."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from language_models import config_in, edit_json, load, logits, random_model, save_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import cli, files

import streampack


@pytest.fixture(scope="module")
def model():
    return random_model("llama", tie_word_embeddings=True)


@pytest.fixture
def folder(model, tmp_path):
    (save_model(tmp_path / "source", model) / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return tmp_path / "source"


def build(source, out, **options):
    return streampack.build(source, out, target="safetensors", **options)


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "100K"}, {"tag": "a"}, {"tag": "a", "max_shard_size": "100K"}]
)
def test_the_folder_loads_in_the_new_dtype(model, folder, out, options):
    (folder / "train.py").write_text("")
    (folder / "README.md").write_text("")
    build(folder, out, dtype="bf16", **options)
    loaded = load(out)
    assert loaded.dtype == torch.bfloat16
    for name, weight in model.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], weight.bfloat16())
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False) == "Hello"
    assert (out / "generation_config.json").exists() and not {"train.py", "README.md"} & files(out).keys()
    assert streampack.verify(out, folder).problems == []
    before = files(out)
    assert streampack.compact(out).files_written == [] and files(out) == before


def test_each_key_for_the_dtype_is_rewritten_and_a_byte_order_mark_is_dropped(folder, out):
    config = config_in(folder) | {"torch_dtype": "float32", "text_config": {"dtype": "float32"}}
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    build(folder, out)
    assert config_in(out) == config
    build(folder, out, dtype="f16")
    half = {"dtype": "float16"}
    assert config_in(out) == config | half | {"torch_dtype": "float16", "text_config": half}


def test_the_code_of_a_custom_model_and_further_templates_are_carried(folder, out):
    edit_json(folder / "config.json", auto_map={"AutoModel": "modeling_mine.Mine"})
    (folder / "additional_chat_templates").mkdir()
    names = "modeling_mine.py", "additional_chat_templates/rag.jinja", "preprocessor_config.json"
    for name in names:
        (folder / name).write_text(name)
    build(folder, out)
    assert [(out / name).read_text() for name in names] == list(names)
    shutil.rmtree(folder / "additional_chat_templates")
    assert build(folder, out, incremental=True).files_removed == [names[1]]


@pytest.mark.parametrize("form", ["pickle", "copies", "pickle without the key"])
def test_tied_weights_are_stored_once(model, folder, out, form):
    (folder / "model.safetensors").unlink()
    if form == "copies":
        save_file(
            {name: weight.clone() for name, weight in model.state_dict().items()},
            folder / "model.safetensors",
        )
    else:
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    if form == "pickle without the key":
        edit_json(folder / "config.json", tie_word_embeddings=None)
    build(folder, out, dtype="f16")
    assert "lm_head.weight" not in load_file(out / "model.safetensors")
    with streampack.open(out) as pack:
        assert np.shares_memory(pack["lm_head.weight"], pack["model.embed_tokens.weight"])
    assert streampack.verify(out, folder).problems == []
    assert streampack.compact(out).files_written == []
    if form != "pickle without the key":
        torch.testing.assert_close(logits(load(out).float()), logits(model), atol=0.1, rtol=0)


@pytest.mark.parametrize(("is_tied", "shift"), [(False, 0), (True, 1)])
def test_an_output_layer_that_is_not_tied_or_differs_stays(folder, out, is_tied, shift):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += shift
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=is_tied)
    build(folder, out)
    assert "lm_head.weight" in load_file(out / "model.safetensors")
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"include": "model.layers.*"}, "--include"),
        ({"rename": "^model=other"}, "--rename"),
        ({"dtype": "int8"}, "int8"),
        ({"subtree": "model"}, "--subtree"),
        ({"obfuscate": "key"}, "--obfuscate"),
    ],
)
def test_a_config_that_no_longer_fits_is_left_out(folder, out, options, cause):
    build(folder, out)
    notes = build(folder, out, incremental=True, **options).notes
    assert not (out / "config.json").exists()
    assert any(note.startswith("left out config.json") and cause in note for note in notes)
    assert (out / "tokenizer.json").exists() == (cause != "--obfuscate")


def test_only_the_models_own_file_takes_the_config_along(folder, out):
    build(folder / "model.safetensors", out)
    assert (out / "config.json").exists()
    shutil.copy(folder / "model.safetensors", folder / "ema.safetensors")
    assert "name the folder" in " ".join(build(folder / "ema.safetensors", out).notes)
    assert not (out / "config.json").exists()


def test_a_damaged_asset_is_named_and_spares_the_weights(folder, out):
    (folder / "config.json").write_text("{")
    (folder / "vocab.json").symlink_to("nowhere")
    notes = " ".join(build(folder, out).notes)
    assert "config.json is truncated" in notes and "left out vocab.json" in notes
    assert streampack.build(folder, out / "pack", target="pack").notes == []


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_file_of_the_users_stays(folder, out, when):
    build(folder, out) if when == "after" else out.mkdir()
    (out / "generation_config.json").write_text('{"temperature": 0.1}')
    for options in ({"dtype": "f16"}, {"include": "*norm*"}, {}):
        notes = build(folder, out, incremental=True, **options).notes
        assert any("'generation_config.json'" in note and "your own" in note for note in notes)
        assert (out / "generation_config.json").read_text() == '{"temperature": 0.1}'
        assert streampack.verify(out).ok
    assert not build(folder, out, incremental=True).stale
    (out / "generation_config.json").unlink()
    build(folder, out, incremental=True)
    assert files(out)["generation_config.json"] == files(folder)["generation_config.json"]


def test_a_changed_asset_is_all_that_a_rebuild_writes(folder, out):
    build(folder, out, dtype="f16")
    (folder / "chat_template.jinja").write_text("new")
    assert streampack.verify(out, folder).problems == [
        "chat_template.jinja differs from what the source gives"
    ]
    report = build(folder, out, dtype="f16", incremental=True)
    assert (report.bytes_read, report.files_written) == (0, ["chat_template.jinja", "model.manifest"])
    (folder / "merges.txt").write_text("added")
    (out / "tokenizer.json").unlink()
    assert not streampack.verify(out).ok
    build(folder, out, dtype="f16", incremental=True)
    assert {"merges.txt", "tokenizer.json"} <= files(out).keys() and streampack.verify(out, folder).ok


def test_a_repository_of_the_hub_cache_is_a_source(model, folder, tmp_path, out):
    repository = tmp_path / "hub" / "models--someone--tiny"
    for part in ("blobs", "refs", "snapshots/old", "snapshots/new"):
        (repository / part).mkdir(parents=True)
    for number, path in enumerate(folder.iterdir()):
        shutil.copy(path, repository / "blobs" / str(number))
        (repository / "snapshots/new" / path.name).symlink_to(f"../../blobs/{number}")
    with pytest.raises(streampack.SourceError, match="no refs/main; name one of its snapshots: 'new', 'old'"):
        build(repository, out)
    (repository / "refs/main").write_text("new")
    build(repository, out)
    assert torch.equal(logits(load(out, attn_implementation="eager")), logits(model))
    assert not any(path.is_symlink() for path in out.iterdir())
    assert cli("diff", repository, folder).returncode == 0
