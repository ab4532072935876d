"""What a build may touch, and what it leaves after a failure."""

import os

import numpy as np
import onnx
import pytest
from support import cast, cli, contents, data_file, files, layers, mlp, random, save, save_model, stored

import streampack


@pytest.fixture
def built(tmp_path, out):
    source = save(tmp_path / "m", layers(3))
    streampack.build(source, out, dtype="f16", incremental=True)
    return source


def test_a_second_build_in_the_same_folder_is_refused(tmp_path, out):
    source, seen = save(tmp_path / "m", layers(3)), []
    (tmp_path / "alias").symlink_to(out)
    streampack.build(
        source, out, progress=lambda *_: seen.append(cli("build", source, "-o", tmp_path / "alias"))
    )
    assert [result.returncode for result in seen] == [2]
    assert "another streampack build" in seen[0].stderr
    assert stored(out) == contents(layers(3))


@pytest.mark.parametrize("route", ["same folder", "linked folder", "hard link"])
def test_an_output_never_overwrites_its_source(tmp_path, route):
    (tmp_path / "models").mkdir()
    source, output = save_model(tmp_path / "models/model.onnx", mlp(layers(2))), tmp_path / "models"
    if route == "linked folder":
        (output := tmp_path / "link").symlink_to("models")
    elif route == "hard link":
        (output := tmp_path / "other").mkdir()
        os.link(source, output / "model.onnx")
    before = files(output)
    with pytest.raises(streampack.OutputError, match="would overwrite or delete the source"):
        streampack.build(source, output, target="onnx")
    assert files(output) == before


def test_an_earlier_output_can_be_a_source_but_not_in_place(tmp_path, out):
    streampack.build(save_model(tmp_path / "m.onnx", mlp(layers(2))), out, target="onnx")
    with pytest.raises(streampack.OutputError, match="would overwrite or delete the source"):
        streampack.build(out / "model.onnx", out, target="pack", dtype="f16")
    streampack.build(out / "model.onnx", tmp_path / "again", target="pack", dtype="f16")
    assert stored(tmp_path / "again") == cast(layers(2), np.float16)


@pytest.mark.parametrize("name", ["CMakeLists.txt", "model.c", "model.manifest"])
def test_a_file_that_we_did_not_write_is_not_overwritten(tmp_path, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(streampack.OutputError, match=f"{name} exists and streampack did not write it"):
        streampack.build(save(tmp_path / "m", layers(1)), out)
    assert files(out) == {name: b"mine"}


def test_files_that_we_did_not_write_are_not_deleted(built, out):
    mine = ["main.c", "tensor_0123456789abcdef.c", "model.0123456789abcdef.data", "model.o"]
    for name in mine:
        (out / name).write_text("mine")
    report = streampack.build(built, out, target="pack")
    assert set(files(out)) == {*mine, "model.manifest", report.data_file}


def test_a_file_that_took_the_name_of_one_of_ours_is_not_deleted(tmp_path, out):
    source = save_model(tmp_path / "m.onnx", mlp(layers(2)))
    streampack.build(source, out, target="onnx")
    save_model(out / "model.onnx", mlp(layers(1)))
    streampack.build(source, out, target="pack")
    assert onnx.load(out / "model.onnx") == mlp(layers(1))


def test_a_folder_holds_one_tag(built, out):
    with pytest.raises(streampack.OutputError, match="a build tagged 'model'"):
        streampack.build(built, out, tag="other")


def test_an_output_that_is_a_file_is_refused(built):
    with pytest.raises(streampack.OutputError, match="is not a folder"):
        streampack.build(built, built)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_failed_conversion_leaves_the_previous_output_whole(built, out, incremental):
    before = files(out)
    save(built, {"a": random(7, 40, 40), "z": np.full(3, 1e6, np.float32)})
    with pytest.raises(streampack.ConversionError, match="'z'"):
        streampack.build(built, out, dtype="f16", incremental=incremental)
    assert files(out) == before


@pytest.mark.parametrize("no_mmap", [False, True])
@pytest.mark.parametrize("change", ["rewritten", "replaced", "deleted"])
def test_a_source_that_changes_while_it_is_read_is_not_committed(built, out, change, no_mmap):
    before = files(out)
    save(built, layers(5))

    def interfere(*_):
        if change == "rewritten":
            built.write_bytes(built.read_bytes()[:-4] + bytes(4))
        elif change == "replaced":
            os.replace(save(built.with_name("next"), layers(6)), built)
        else:
            built.unlink(missing_ok=True)

    with pytest.raises(streampack.SourceError, match=r"changed while it was being read|No such file"):
        streampack.build(built, out, dtype="f16", incremental=True, no_mmap=no_mmap, progress=interfere)
    assert files(out) == before


def test_a_short_read_is_never_filled_with_zeros(tmp_path, out, monkeypatch):
    source, real_preadv = save(tmp_path / "m", layers(1, (300, 300))), os.preadv

    def read_in_pieces(descriptor, buffers, offset):
        return real_preadv(descriptor, [buffers[0][:1000]], offset)

    def end_early(descriptor, buffers, offset):
        return 0 if 50_000 < offset < 60_000 else read_in_pieces(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", read_in_pieces)
    streampack.build(source, out, no_mmap=True)
    monkeypatch.setattr(os, "preadv", end_early)
    with pytest.raises(streampack.SourceError, match="changed while"):
        streampack.build(source, out, no_mmap=True)
    assert stored(out) == contents(layers(1, (300, 300)))


def test_the_commit_order(tmp_path, out, monkeypatch):
    source = tmp_path / "m.onnx"
    onnx.save(mlp(layers(2)), source)
    streampack.build(source, out, incremental=True)
    onnx.save(mlp({**layers(2), "w1": random(9, 40, 40)}), source)
    steps, names = [], {}

    def record(function, describe):
        real = getattr(os, function)

        def recorded(*arguments, **keywords):
            result = real(*arguments, **keywords)
            if (step := describe(result, *arguments)) and steps[-1:] != [step]:
                steps.append(step)
            return result

        monkeypatch.setattr(os, function, recorded)

    def kind(path):
        name = os.path.basename(path)
        kinds = {
            ".streampack-tmp-": "temporary",
            "tensor_": "shard",
            "model.manifest": "manifest",
            "out": "folder",
        }
        other = (
            "data" if name.endswith(".data") else name if name in ("stamps", "memos", "m.onnx") else "index"
        )
        return next((kind for prefix, kind in kinds.items() if name.startswith(prefix)), other)

    record("open", lambda descriptor, path, *_: names.update({descriptor: kind(path)}))
    record("fsync", lambda _, descriptor: f"sync {names[descriptor]}")
    record("replace", lambda _, __, target: f"rename {kind(target)}")
    record("unlink", lambda _, path: f"remove {kind(path)}")
    streampack.build(source, out, incremental=True)
    assert steps == [
        "sync m.onnx",
        "sync data",
        "sync temporary",
        *("rename manifest", "sync folder"),
        *("rename shard", "sync folder"),
        *("rename index", "sync folder"),
        *("remove shard", "sync folder"),
        *("rename memos", "rename stamps"),
    ]


def test_open_gives_read_only_views_that_outlive_the_pack(built, out):
    with streampack.open(out) as pack:
        array = pack["w1"]
        assert (len(pack), "w1" in pack, "w9" in pack, pack.get("w9")) == (3, True, False, None)
        assert np.shares_memory(array, pack["w1"])
        assert not array.flags.writeable
    old_data = data_file(out)
    streampack.build(save(built, {"other": random(0, 2)}), out)
    assert not old_data.exists()
    np.testing.assert_array_equal(array, layers(3)["w1"].astype(np.float16))
    with pytest.raises(streampack.PackError, match="closed"):
        pack["w1"]


def test_open_checks_the_data_file(built, out, tmp_path):
    streampack.build(save(built, {**layers(3), "w0": random(9, 40, 40)}), tmp_path / "other", dtype="f16")
    data_file(out).write_bytes(data_file(tmp_path / "other").read_bytes())
    with pytest.raises(streampack.PackError, match="belongs to another build"):
        streampack.open(out)
    os.truncate(data_file(out), 100)
    with pytest.raises(streampack.PackError, match="is truncated"):
        streampack.open(out)
    with pytest.raises(streampack.PackError, match="holds no manifest"):
        streampack.open(tmp_path)
