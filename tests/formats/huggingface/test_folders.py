"""Which files of a folder are the model, and what is said about the others."""

import json
import os
import threading

import numpy as np
import pytest
import torch
import zarr
from support import contents, layers, mlp, random, raw_safetensors, save, save_shards, stored
from watcher import PATIENCE

import streampack

INDEX = "model.safetensors.index.json"


def write(path, number):
    """A checkpoint whose one tensor tells which file it came from."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".safetensors":
        save(path, {f"t{number}": np.full(2, number, np.float32)})
    else:
        torch.save({f"t{number}": torch.full([2], float(number))}, path)


def folder_of(tmp_path, *names):
    for number, name in enumerate(names):
        write(tmp_path / "model" / name, number)
    return tmp_path / "model"


def saved_optimizer(path):
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), path)
    return optimizer.state_dict()


@pytest.mark.parametrize(
    "saves",
    [
        ["single", "pickle", "variant", "side"],
        ["shards", "pickle", "variant", "side"],
        ["shards", "stale single"],
        ["pickle", "variant", "side"],
        ["single", "named in the config"],
    ],
    ids=" + ".join,
)
def test_the_choice_is_that_of_transformers(tmp_path, out, saves):
    from transformers import AutoModel, BertConfig, BertModel

    folder = tmp_path / "model"
    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    config.save_pretrained(folder)
    for seed, kind in enumerate(saves):
        torch.manual_seed(seed)
        model = BertModel(config)
        arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        if kind in ("single", "shards"):
            model.save_pretrained(folder, max_shard_size="50KB" if kind == "shards" else "1GB")
        elif kind == "pickle":
            torch.save(model.state_dict(), folder / "pytorch_model.bin")
        else:
            names = {"variant": "model.fp16", "stale single": "model"}
            save(folder / f"{names.get(kind, 'other')}.safetensors", arrays)
    if "named in the config" in saves:
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(settings | {"transformers_weights": "other.safetensors"})
        )
    saved_optimizer(folder / "optimizer.pt")
    (note,) = streampack.build(folder, out, target="pack").notes
    loaded = AutoModel.from_pretrained(folder).state_dict()
    assert stored(out) == contents({name: tensor.numpy() for name, tensor in loaded.items()})
    read = {os.path.basename(info.file) for info in streampack.inspect(folder).tensors}
    others = {path.name for path in folder.iterdir() if path.suffix in (".bin", ".safetensors")} - read
    assert others and all(repr(name) in note.partition("left out")[2] for name in others)
    assert "optimizer" not in note


@pytest.mark.parametrize(
    "names",
    [
        ("pytorch_model.bin", "value_head.safetensors"),
        ("pytorch_model.bin", "pytorch_model_fsdp.bin", "adapter_model.safetensors"),
        ("Model.SafeTensors", "consolidated.safetensors", "2_Dense/model.safetensors"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors", "tf_model.h5"),
        ("adapter_model.safetensors", "adapter_model.bin"),
        ("adapter_model.bin", "new_embeddings.safetensors"),
        ("pytorch_model.fp16.bin", "value_head.safetensors"),
    ],
    ids=str,
)
def test_the_first_file_is_chosen_and_the_others_are_named(tmp_path, out, names):
    folder = folder_of(tmp_path, *names)
    for notes in (streampack.build(folder, out).notes, streampack.inspect(folder).notes):
        assert any(all(repr(name) in note for name in names) for note in notes)
    assert list(stored(out)) == ["t0"]


TRAINING_STATE = [
    *(
        "optimizer.pt",
        "Optimizer.bin",
        "optimizer_1.bin",
        "optimizer.safetensors",
        "scheduler.pt",
        "scaler.pt",
    ),
    *("optimizer_latest.safetensors", "sched_200.pt", "rng_state_latest.pth"),
    *("rng_state.pth", "rng_state_3.pth", "training_args.bin", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
]


def test_training_state_is_never_the_model(tmp_path, out):
    folder = folder_of(tmp_path, "opt-125m.pt", *TRAINING_STATE)
    assert streampack.build(folder, out).notes == [] and list(stored(out)) == ["t0"]
    (folder / "opt-125m.pt").unlink()
    with pytest.raises(streampack.SourceError, match="no model in it, only training state"):
        streampack.build(folder, out)


@pytest.mark.parametrize(
    "name",
    ["checkpoint_with_optimizer.pt", "net_cosine_scheduler.pth", "opt.safetensors", "epoch_3_of_10.pt"],
)
def test_a_model_may_be_named_after_its_training(tmp_path, out, name):
    assert streampack.build(folder_of(tmp_path, name), out).notes == []


def test_an_index_that_adds_to_the_single_file(tmp_path, out):
    folder = folder_of(tmp_path, "model.safetensors", "mtp.safetensors")
    (folder / "config.json").write_text("{}")
    (folder / INDEX).write_text(
        json.dumps({"weight_map": {"t0": "model.safetensors", "t1": "mtp.safetensors"}})
    )
    assert streampack.build(folder, out).notes == [] and list(stored(out)) == ["t0", "t1"]


def test_training_state_is_known_by_its_content_too(tmp_path, out):
    (folder := tmp_path / "model").mkdir()
    state = saved_optimizer(path := folder / "last.pt")
    for content in (state, {"optimizer": state}, {"cpu": torch.get_rng_state()}):
        torch.save(content, path)
        with pytest.raises(streampack.SourceError, match=r"only training state \('last.pt'\)"):
            streampack.build(folder, out)
        assert "'last.pt' is training state, not a model" in streampack.build(path, out).notes
    torch.save({"model": {"w": torch.ones(2)}, "optimizer": state}, path)
    assert "are training state; --subtree" in streampack.build(folder, out).notes[0]
    assert not any("training" in note for note in streampack.build(folder, out, subtree="model").notes)


@pytest.mark.parametrize("other", ["optimizer.pt", "value_head.safetensors", "pytorch_model.bin"])
def test_watch_mode_waits_for_weights_that_are_gone(tmp_path, out, caplog, other):
    folder, stop, errors = folder_of(tmp_path, "model.safetensors", other), threading.Event(), []
    reports = streampack.watch(folder, out, stop=stop, on_error=errors.append, quiet_period=0.05)

    def save_once_it_has_noticed():
        for _ in range(PATIENCE * 50):
            if errors or caplog.records or stop.wait(0.02):
                break
        write(folder / "model.safetensors", 7)

    next(reports)
    (folder / "model.safetensors").unlink()
    trainer = threading.Thread(target=save_once_it_has_noticed)
    trainer.start()
    next(reports)
    stop.set()
    trainer.join()
    assert list(stored(out)) == ["t7"]
    assert "only training state" in str(errors) or "model.safetensors to come back" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ("model-00001-of-00002.safetensors",),
        ("pytorch_model-2-of-3.fp16.bin",),
        ("consolidated.00.pth", "consolidated.01.pth"),
        ("mp_rank_01_model_states.pt", "mp_rank_00_model_states.pt"),
        ("model0-mp2.safetensors", "model1-mp2.safetensors"),
        ("weights.00.safetensors", "weights.01.safetensors"),
    ],
    ids=str,
)
def test_a_piece_that_is_named_alone_gets_a_note(tmp_path, out, names):
    (note,) = streampack.build(folder_of(tmp_path, *names) / names[0], out).notes
    assert note.startswith(f"{names[0]!r} is one piece of a larger model")


def test_other_pieces_and_files_that_are_none(tmp_path, out):
    def notes(path):
        return " ".join(streampack.build(path, out).notes)

    whole = ["lora_rank8.pt", "lora_rank16.pt", "model_001.safetensors", "model_002.safetensors"]
    whole += ["epoch1.pt", "epoch2.pt", "consolidated.00.pth", "model-00001-of-00001.safetensors"]
    folder = folder_of(tmp_path, "a.safetensors", "b.safetensors", "unet/w.pt", "adapter_model.bin", *whole)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"t0": "a.safetensors", "t1": "b.safetensors"}}))
    (folder / "model_index.json").write_text("{}")
    assert f"name {INDEX!r} to convert all of it" in notes(folder / "b.safetensors")
    assert "one component of the model" in notes(folder / "unet")
    assert "only a model together with its base" in notes(folder / "adapter_model.bin")
    assert [notes(folder / name) for name in [*whole, INDEX]] == [""] * 9
    write(folder / "mp_rank_00/w.pt", 0)
    write(folder / "mp_rank_01/w.pt", 1)
    assert all("one piece" in notes(folder / path) for path in ("mp_rank_00", "mp_rank_01/w.pt"))
    zarr.open_group(tmp_path / "store").create_array("w", data=random(0, 3))
    assert "one part of the zarr store" in notes(tmp_path / "store/w") and not notes(tmp_path / "store")


def test_the_pieces_of_several_processes_are_not_offered_as_models(tmp_path, out):
    with pytest.raises(streampack.SourceError, match="pieces of several processes"):
        streampack.build(folder_of(tmp_path, "consolidated.00.pth", "consolidated.01.pth"), out)


def test_a_folder_of_models_names_them(tmp_path, out):
    with pytest.raises(streampack.SourceError, match="name one of its folders: 'unet'"):
        streampack.build(folder_of(tmp_path, "unet/model.safetensors"), out)


@pytest.mark.parametrize("overlay", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_two_copies(tmp_path, out, overlay):
    folder, newer = save_shards(tmp_path / "model", [layers(2)]), random(9, 3)
    save(folder / overlay, {"w1": newer, "w0": newer})
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["w1"] = overlay
    (folder / INDEX).write_text(json.dumps(index))
    for source in (folder, folder / INDEX):
        (note,) = streampack.build(source, out).notes
        assert (
            stored(out) == contents(layers(1) | {"w1": newer}) and "the index says which one counts" in note
        )


SERIES = [
    "model-{:05}-of-000003.safetensors",
    "model-{}-of-3.safetensors",
    "model_{:05}_of_00003.safetensors",
    "model-{:05}-of-00003.fp16.safetensors",
    "model.fp16-{:05}-of-00003.safetensors",
    "model.safetensors-{:05}-of-00003.safetensors",
    "pytorch_model_{:05}-of-00003.bin",
    "pytorch_model-{:05}-of-00003.fp16.bin",
    "part{}of3.PT",
]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("pattern", SERIES)
def test_a_missing_shard_is_noticed_in_any_numbering(tmp_path, out, pattern, first):
    names = [pattern.format(first + number) for number in range(3)]
    folder = folder_of(tmp_path, *names)
    assert streampack.build(folder, out).notes == [] and list(stored(out)) == ["t0", "t1", "t2"]
    for name in names[:0:-1]:
        (folder / name).rename(tmp_path / name)
        with pytest.raises(streampack.SourceError, match=f"{name} is missing"):
            streampack.build(folder, out)
        (tmp_path / name).rename(folder / name)


def test_a_gap_in_a_series_without_a_total(tmp_path, out):
    with pytest.raises(streampack.SourceError, match=r"model-00002\.safetensors is missing"):
        streampack.build(folder_of(tmp_path, "model-00001.safetensors", "model-00003.safetensors"), out)


@pytest.mark.parametrize(
    "index",
    [
        "model.safetensors.index.fp16.json",
        "model.fp16.safetensors.index.json",
        "diffusion_pytorch_model.safetensors.index.json",
        "pytorch_model.bin.index.fp16.json",
        "MODEL.PT.INDEX.JSON",
    ],
)
def test_an_index_is_found_under_any_name(tmp_path, out, index):
    suffix = ".safetensors" if "safetensors" in index else ".bin"
    folder = folder_of(tmp_path, f"a{suffix}")
    (folder / index).write_text(json.dumps({"weight_map": {"t0": f"a{suffix}", "t1": f"b{suffix}"}}))
    with pytest.raises(streampack.SourceError, match=f"b{suffix} is missing"):
        streampack.build(folder, out)


@pytest.mark.parametrize(
    "text", ['{"weight_map": {', "\nversion 2\n", "// shards\n{}", "<html>", "\0" * 50, "[1]"]
)
@pytest.mark.parametrize("beside_a_single_file", [False, True])
def test_an_index_that_is_no_json_is_called_that(tmp_path, out, text, beside_a_single_file):
    folder = save_shards(tmp_path / "model", [layers(1)])
    (folder / INDEX).write_text(text)
    if beside_a_single_file:
        write(folder / "model.safetensors", 0)
    for source in (folder, folder / INDEX):
        with pytest.raises(streampack.SourceError, match=r"the index is .*not (valid JSON|a JSON object)"):
            streampack.build(source, out)


@pytest.mark.parametrize("spaces", [b" ", b"\r\n\t", b" " * 1000])
def test_a_header_that_starts_with_white_space(tmp_path, out, spaces):
    from safetensors.numpy import load_file

    header = spaces + b'{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}'
    (source := tmp_path / "m.safetensors").write_bytes(raw_safetensors(header, b"\1\2"))
    streampack.build(source, out)
    assert stored(out) == contents(load_file(source))


@pytest.mark.parametrize("shared", [(), ("m.onnx",), ("m.data",), ("m.onnx", "m.data")], ids=str)
def test_onnx_data_in_the_hub_cache(tmp_path, out, shared):
    import onnx
    from huggingface_hub.utils import _shared_blobs

    onnx.save(mlp(layers(2)), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    repository = tmp_path / "hub/models--owner--name"
    (snapshot := repository / "snapshots/main/onnx").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, name in enumerate(("m.onnx", "m.data")):
        blob = real = repository / "blobs" / str(number)
        if name in shared:
            real = _shared_blobs.shared_blob_path(repository.parent, str(number) * 64)
            real.parent.mkdir(parents=True)
            (real.parents[1] / _shared_blobs.SHARED_BLOBS_MARKER_NAME).touch()
            blob.symlink_to(real)
        (tmp_path / name).rename(real)
        (snapshot / name).symlink_to(blob)
    for source in (snapshot, snapshot / "m.onnx"):
        streampack.build(source, out, target="onnx")
        assert stored(out) == contents(layers(2))
    real.rename(tmp_path / "private")
    real.symlink_to(tmp_path / "private")
    with pytest.raises(streampack.SourceError, match="escapes the model's folder"):
        streampack.build(snapshot, out)
