"""A copy of the old build becomes the new one, for every target, from few bytes."""

import fcntl
import json
import os
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
import sloika_models
from deltas import assert_arrived, copy, ship, tree
from support import cli, data_file, flip_byte, layers, mlp, random, save, save_model, stored, value

import streampack
from streampack import DeltaError, FolderBusyError, OutputError, PackError
from streampack.pack.journal import Journal

pytestmark = pytest.mark.usefixtures("no_waiting")

ALLOWANCE = 64 << 10
SHAPE = (300, 300)
FIRST = layers(4, SHAPE)
SECOND = FIRST | {"w1": random(10, *SHAPE)}
SMALL = layers(3)
TARGETS = {
    "c": {"target": "c"},
    "incbin": {"target": "c", "embed": "incbin"},
    "array": {"target": "c", "embed": "array"},
    "pack": {"target": "pack"},
    "onnx": {"target": "onnx"},
    "mace": {"target": "mace"},
    "mace-cpp": {"target": "mace-cpp"},
    "barracuda": {"target": "barracuda"},
    "safetensors": {"target": "safetensors"},
    "shards": {"target": "safetensors", "max_shard_size": 1},
    "zarr": {"target": "zarr"},
}


def graphs(folder, *models):
    width = next(iter(models[0].values())).shape[0]
    ends = {"inputs": [value("x", [1, width])], "outputs": [value("y", [1, width])]}
    return [save_model(folder / f"{n}.onnx", mlp(model, **ends)) for n, model in enumerate(models)]


def weights(folder, *models):
    return [save(folder / f"{n}.safetensors", model) for n, model in enumerate(models)]


def arrives(shipment):
    update = streampack.apply(shipment.file, shipment.device)
    assert_arrived(shipment)
    return update


@pytest.fixture
def small(tmp_path):
    return ship(tmp_path, *graphs(tmp_path, SMALL, SMALL | {"w1": random(9, 40, 40)}), target="onnx")


@pytest.mark.parametrize("incremental", [True, False], ids=["incremental", "clean"])
@pytest.mark.parametrize("kind", TARGETS)
def test_one_changed_tensor_costs_at_most_its_size(tmp_path, kind, incremental):
    shipment = ship(tmp_path, *graphs(tmp_path, FIRST, SECOND), incremental=incremental, **TARGETS[kind])
    assert shipment.file.stat().st_size <= SECOND["w1"].nbytes + ALLOWANCE
    assert arrives(shipment).changed
    stamps = {path: path.lstat().st_ctime_ns for path in shipment.device.rglob("*") if not path.is_dir()}
    again = arrives(shipment)
    assert (again.changed, again.files_written, again.bytes_written) == (False, [], 0)
    assert {path: path.lstat().st_ctime_ns for path in stamps} == stamps


def test_weights_as_text_are_rendered_again(tmp_path):
    def model(name, seed):
        numbers = iter(range(100))
        root = sloika_models.flipflop(
            lambda *shape: random(n if (n := next(numbers)) != 3 else seed, *shape), 96
        )
        return sloika_models.save(tmp_path / name, root)

    shipment = ship(tmp_path, model("a.pkl", 3), model("b.pkl", 200), target="flappie")
    assert shipment.file.stat().st_size <= 3 * 96 * 96 * 4 + 4096
    assert "model.h" in arrives(shipment).files_written


def test_templates_are_not_run_on_the_device(tmp_path, monkeypatch):
    (templates := tmp_path / "templates").mkdir()
    (templates / "model.mk.j2").write_text("# {{ data_file }} {{ data_size }}\n")
    sources = graphs(tmp_path, SMALL, SMALL | {"w1": random(9, 40, 40)})
    shipment = ship(tmp_path, *sources, embed="array", templates=templates)
    monkeypatch.delattr("streampack.formats.c.writer.Renderer")
    assert "model.mk" in arrives(shipment).files_written


def write_gguf(path, tensors, name):
    """With the vocabulary and the merges of a Llama 3, by count and size."""
    letters = np.random.default_rng(0).integers(97, 123, (408_000, 10), np.uint8)
    words = [bytes(row) for row in letters]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_token_list(words[:128_000])
    writer.add_token_merges(words[128_000:])
    for key, array in tensors.items():
        writer.add_tensor(key, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.slow
def test_a_large_header_is_coded_against_the_old_one(tmp_path):
    sources = [write_gguf(tmp_path / "a", FIRST, "first"), tmp_path / "b"]
    sources[1].write_bytes(sources[0].read_bytes().replace(FIRST["w1"].tobytes(), SECOND["w1"].tobytes()))
    shipment = ship(
        tmp_path, *sources, target="gguf", then={"target": "gguf", "metadata": ["general.name=a longer name"]}
    )
    assert (shipment.new / "model.gguf").stat().st_size > 8 << 20
    # The tensor compresses a little, which must not hide the cost of the header.
    alone = ship(tmp_path / "alone", *weights(tmp_path, FIRST, SECOND), target="pack")
    assert shipment.file.stat().st_size <= alone.file.stat().st_size + ALLOWANCE // 4
    arrives(shipment)


@pytest.fixture
def tuned_llama(small_llama, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    folder = copy(small_llama, tmp_path / "tuned")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] *= torch.tensor(1.01)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("split", [{}, {"max_shard_size": "200K"}], ids=["whole", "split"])
def test_one_file_may_have_any_name(tmp_path, small_llama, tuned_llama, split):
    old, new, device, file = (tmp_path / name for name in ("v1.gguf", "v2.gguf", "mine.GGUF", "d"))
    for source, output in ((small_llama, old), (tuned_llama, new), (small_llama, device)):
        streampack.build(source, output, dtype="q4_k_m", **split)
    streampack.build(small_llama, tmp_path / "folder", dtype="q4_k_m", **split)
    result = streampack.delta(old, new, file)
    assert result.stored == 1
    assert result.nbytes == file.stat().st_size < result.stored_bytes
    expected = [path.read_bytes() for path in sorted(tmp_path.glob("v2*.gguf"))]
    assert (len(expected) > 1) == bool(split)
    for output, pattern in ((device, "mine*.GGUF"), (tmp_path / "folder", "folder/*.gguf")):
        assert "/" not in streampack.apply(file, output).data_file
        assert [path.read_bytes() for path in sorted(tmp_path.glob(pattern))] == expected
        assert streampack.verify(output).ok
        assert not streampack.apply(file, output).changed

    streampack.build(tuned_llama, tmp_path / "other", target="safetensors")
    streampack.delta(new, tmp_path / "other", file)
    with pytest.raises(DeltaError, match="needs a folder"):
        streampack.apply(file, device)


@pytest.mark.slow
def test_assets_change_come_and_go(tmp_path, small_llama, tuned_llama):
    config = json.loads((tuned_llama / "config.json").read_text())
    (tuned_llama / "config.json").write_text(json.dumps(config | {"eos_token_id": 5}))
    (tuned_llama / "chat_template.jinja").write_text("{{ messages }}")
    (tuned_llama / "generation_config.json").unlink()
    shipment = ship(tmp_path, small_llama, tuned_llama, target="safetensors", max_shard_size="500K")
    (shipment.device / "config.json").write_text("{}")
    with pytest.raises(PackError, match=r"config\.json was edited"):
        streampack.apply(shipment.file, shipment.device)
    assert (shipment.device / "config.json").read_text() == "{}"
    copy(shipment.old, shipment.device)
    update = arrives(shipment)
    assert {"config.json", "chat_template.jinja"} <= set(update.files_written)
    assert "tokenizer.json" not in update.files_written
    assert update.files_removed == ["generation_config.json"]


@pytest.mark.parametrize("kind", ["pack", "shards", "zarr"])
def test_moved_and_repeated_tensors_are_references(tmp_path, kind):
    fresh = random(20, *SHAPE)
    after = {"a/b": FIRST["w3"], "c": FIRST["w0"].reshape(-1), "d": fresh, "e": fresh, "f": fresh[:0]}
    before = {"w3": FIRST["w3"], "c": FIRST["w0"], "gone": FIRST["w1"]}
    shipment = ship(tmp_path, *weights(tmp_path, before, after), incremental=False, **TARGETS[kind])
    assert shipment.file.stat().st_size < fresh.nbytes
    arrives(shipment)


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("change", ["in place", "renamed", "grown", "shrunk"])
def test_small_changes_are_coded_against_the_old_tensor(tmp_path, dtype, change):
    generator, width = np.random.default_rng(0), np.dtype(dtype).itemsize
    before = generator.integers(0, 256, 600_001 * width, np.uint8).view(f"u{width}")
    after = before + generator.integers(-1, 2, len(before)).astype(before.dtype)
    after = {"grown": np.concatenate([after, after[:99]]), "shrunk": after[:300_000]}.get(change, after)
    models = {"w": before.view(dtype)}, {"v" if change == "renamed" else "w": after.view(dtype)}
    shipment = ship(tmp_path, *models, incremental=False, target="pack")
    assert shipment.file.stat().st_size < len(after) * 0.3
    arrives(shipment)


def test_a_tensor_is_coded_alone_if_that_is_smaller(tmp_path):
    before = {"w": random(0, 1000, 600), "noise": np.zeros(1 << 20, np.uint8)}
    noise = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    shipment = ship(tmp_path, before, {"w": np.ones((1000, 600), np.float32), "noise": noise}, target="pack")
    assert shipment.file.stat().st_size < noise.nbytes + 2048
    arrives(shipment)


@pytest.mark.parametrize(("first", "second"), [("c", "shards"), ("zarr", "mace"), ("shards", "safetensors")])
def test_the_target_may_change(tmp_path, first, second):
    (source,) = graphs(tmp_path, SMALL)
    arrives(ship(tmp_path, source, source, then=TARGETS[second], **TARGETS[first]))


def test_an_append_keeps_the_data_file_and_brings_the_dead_extents(tmp_path):
    models = [SMALL | {"w1": SMALL["w1"] + np.float32(step)} for step in range(3)]
    shipment = ship(tmp_path, *graphs(tmp_path, *models), target="onnx")
    assert "dead tensors" in streampack.delta(shipment.old, shipment.new, shipment.file).notes[0]
    inode = data_file(shipment.device).stat().st_ino
    assert arrives(shipment).bytes_written == 2 * SMALL["w1"].nbytes
    assert data_file(shipment.device).stat().st_ino == inode
    assert (
        streampack.build(tmp_path / "2.onnx", shipment.device, target="onnx", incremental=True).converted == 0
    )


@pytest.mark.parametrize("state", ["linked", "longer"])
def test_bytes_that_others_may_count_on_are_not_written(tmp_path, small, state):
    path = data_file(small.device)
    if state == "linked":
        os.link(path, tmp_path / "link")
    else:
        path.write_bytes(path.read_bytes() + b"of a lost manifest")
    before = path.read_bytes()
    with path.open("rb") as held:
        arrives(small)
        assert held.read() == before


def test_going_back_and_forth(tmp_path, small):
    streampack.delta(small.new, small.old, tmp_path / "back")
    arrives(small)
    streampack.apply(tmp_path / "back", small.device)
    assert stored(small.device) == stored(small.old)
    assert streampack.verify(small.device).ok
    arrives(small)


def test_builds_that_forked_from_one_data_file_need_a_compaction(tmp_path, small):
    fork = copy(small.old, tmp_path / "fork")
    streampack.build(
        *graphs(tmp_path, SMALL | {"w2": random(8, 40, 40)}), fork, target="onnx", incremental=True
    )
    with pytest.raises(DeltaError, match="run streampack compact"):
        streampack.delta(fork, small.new, small.file)
    streampack.compact(small.new)
    streampack.delta(fork, small.new, small.file)
    arrives(small._replace(device=fork))


def test_delta_replaces_only_a_delta(tmp_path, small):
    made = small.file.read_bytes()
    streampack.delta(small.old, small.new, small.file)
    assert small.file.read_bytes() == made
    for path in (tmp_path / "0.onnx", small.old):
        with pytest.raises(OutputError, match="is not a delta"):
            streampack.delta(small.old, small.new, path)


@pytest.mark.parametrize("side", ["old", "new"])
def test_delta_finds_damage_and_keeps_the_earlier_file(tmp_path, small, side):
    folder, made = getattr(small, side), small.file.read_bytes()
    (info,) = (info for info in streampack.inspect(folder).tensors if info.name == "w1")
    flip_byte(data_file(folder), info.offset)
    with pytest.raises(PackError, match="are damaged"):
        streampack.delta(small.old, small.new, small.file)
    assert small.file.read_bytes() == made
    assert not list(tmp_path.glob(".streampack-tmp-*"))


def test_tags_must_agree(tmp_path):
    with pytest.raises(DeltaError, match="same --tag"):
        ship(tmp_path, SMALL, SMALL, incremental=False, target="pack", then={"target": "pack", "tag": "b"})


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("name", ["model.onnx", "*.data"])
def test_a_folder_that_was_edited_is_left_alone(small, name, is_new):
    if is_new:
        arrives(small)
    flip_byte(next(small.device.glob(name)), 10)
    before = tree(small.device)
    with pytest.raises(PackError, match=r"was edited|is damaged"):
        streampack.apply(small.file, small.device)
    assert tree(small.device) == before


@pytest.mark.parametrize(
    ("target", "name"), [("onnx", "model.onnx"), ("mace", "model.data"), ("zarr", "model.zarr/notes.txt")]
)
def test_a_file_of_the_user_is_never_replaced(tmp_path, target, name):
    (source,) = graphs(tmp_path, SMALL)
    shipment = ship(tmp_path, source, source, target="pack", then={"target": target})
    (shipment.device / name).parent.mkdir(exist_ok=True)
    (shipment.device / name).write_text("mine")
    before = tree(shipment.device)
    with pytest.raises(OutputError, match="streampack did not write it"):
        streampack.apply(shipment.file, shipment.device)
    assert tree(shipment.device) == before


def test_apply_takes_the_lock(small):
    descriptor = os.open(small.device, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    with pytest.raises(FolderBusyError):
        streampack.apply(small.file, small.device)
    os.close(descriptor)


def test_progress_reaches_its_total(small):
    for function, arguments in (
        (streampack.delta, (small.old, small.new, small.file)),
        (streampack.apply, (small.file, small.device)),
    ):
        calls = []
        function(*arguments, progress=lambda *call, calls=calls: calls.append(call))
        assert calls[-1][0] == calls[-1][1] >= SMALL["w1"].nbytes


def test_the_commands(tmp_path, small):
    made = cli("delta", small.old, small.new, "-o", tmp_path / "d", "--json")
    assert json.loads(made.stdout).items() >= {"tensors": 3, "stored": 1, "stored_bytes": 6400}.items()
    shutil.rmtree(small.device / ".streampack")
    assert "updated 3 files" in cli("apply", tmp_path / "d", small.device).stdout
    assert_arrived(small)
    again = cli("apply", tmp_path / "d", small.device, "--quiet")
    assert (again.returncode, again.stdout, again.stderr) == (0, "", "")
    swapped = cli("apply", small.device, tmp_path / "d")
    assert (swapped.returncode, "the delta comes first" in swapped.stderr) == (2, True)


def test_an_edited_asset_is_not_silently_removed(tmp_path, small_llama):
    shipment = ship(tmp_path, small_llama, small_llama, target="safetensors")
    (shipment.new / "config.json").write_text("{}")
    streampack.build(small_llama, shipment.new, target="safetensors", incremental=True)
    with pytest.raises(DeltaError, match=r"config\.json is your own file.*make your edit in the source"):
        streampack.delta(shipment.old, shipment.new, shipment.file)


def test_a_copy_of_one_file_needs_its_name_and_its_hidden_folder(tmp_path, small_llama):
    old, new, file, device = (tmp_path / name for name in ("v1.gguf", "v2.gguf", "d", "device"))
    streampack.build(small_llama, old)
    streampack.build(small_llama, new, metadata=["general.name=new"])
    streampack.delta(old, new, file)
    device.mkdir()
    for name in ("v1.gguf", "mine.gguf"):
        shutil.copy(old, device / name)
        with pytest.raises(PackError, match=rf"has no \.{name}\.streampack beside it"):
            streampack.apply(file, device / name)
        copy(tmp_path / ".v1.gguf.streampack", device / f".{name}.streampack")
    with pytest.raises(PackError, match=r"describes 'v1\.gguf'; a copy must keep that name"):
        streampack.apply(file, device / "mine.gguf")
    streampack.apply(file, device / "v1.gguf")
    assert (device / "v1.gguf").read_bytes() == new.read_bytes()


def test_a_device_may_have_another_implementation_of_protobuf(tmp_path):
    metadata = {"format": "pt", "format_version": "1", "f": "", "\u00e9": "a"}
    shipment = ship(tmp_path, SMALL, layers(4), target="safetensors", metadata=metadata)
    pure = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    assert cli("apply", shipment.file, shipment.device, env=pure).stderr == ""
    assert_arrived(shipment)


def test_the_journal_of_a_killed_build_excuses_no_edit(small):
    arrives(small)
    with pytest.raises(KeyboardInterrupt), Journal(small.device, "a build", dry_run=False) as journal:
        journal.record_start("", appends=False)
        raise KeyboardInterrupt
    (small.device / "model.onnx").write_text("mine")
    with pytest.raises(PackError, match="was edited"):
        streampack.apply(small.file, small.device)


def test_a_copy_that_has_followed_a_link_is_told_so(tmp_path):
    shipment = ship(tmp_path, *graphs(tmp_path, SMALL, SMALL | {"w1": random(9, 40, 40)}), target="mace")
    with pytest.raises(PackError, match=r"model\.data must be a symbolic link"):
        streampack.apply(shipment.file, shutil.copytree(shipment.old, tmp_path / "followed"))
