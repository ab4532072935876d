import hashlib
import json

import numpy as np
import pytest
import safetensors
from support import cast, contents, files, layers, random, raw_safetensors, save, save_shards, stored

import streampack
from streampack.formats.safetensors.codes import FROM_CODE
from streampack.graph.element_types import TO_ONNX

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize("kind", ["safetensors", "onnx"])
def test_samples_match_what_the_reference_libraries_read(samples, out, kind):
    expected = json.loads((samples / kind / "expected.json").read_text())
    assert len(expected) >= 3
    for name, tensors in expected.items():
        streampack.build(samples / kind / name, out)
        found = {
            tensor: {"dtype": dtype, "shape": list(shape), "sha256": hashlib.sha256(data).hexdigest()}
            for tensor, (dtype, shape, data) in stored(out).items()
        }
        assert found == tensors, name


def test_every_dtype_passes_through_keep(tmp_path, out):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for code, dtype in FROM_CODE.items():
        content = np.random.default_rng(TO_ONNX[dtype]).bytes(dtype.nbytes(24))
        header[code] = {"dtype": code, "shape": [3, 8], "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    source = tmp_path / "m"
    source.write_bytes(raw_safetensors(header, data))
    streampack.build(source, out, target="pack")
    reference = {name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(source.read_bytes())}
    assert len(reference) == 22
    assert {name: data for name, (_, _, data) in stored(out).items()} == reference
    assert all(info.shape == [3, 8] for info in streampack.inspect(out).tensors)


def test_scalars_empty_tensors_and_integers(tmp_path, out):
    floats = {"scalar": np.array(1.5, np.float32), "empty": np.zeros((0, 3), np.float32), "": random(0, 3)}
    others = {"steps": np.array(7), "mask": np.array([True, False]), "z": np.array([1j], np.complex64)}
    streampack.build(save(tmp_path / "m", floats | others), out, dtype="f16")
    assert stored(out) == cast(floats, np.float16) | contents(others)


def test_a_file_without_tensors(tmp_path, out):
    assert streampack.build(save(tmp_path / "m", {}), out).tensors == 0
    assert stored(out) == {}
    assert streampack.verify(out).ok


@pytest.fixture
def sharded(tmp_path):
    weights = layers(4)
    shards = [{name: weights[name] for name in names} for names in (["w0", "w1"], ["w2", "w3"])]
    return save_shards(tmp_path / "model", shards)


def test_index_folder_and_bare_shards_agree(sharded, out):
    (sharded / "._model.safetensors").write_bytes(b"a resource fork")
    for source in (sharded / INDEX, sharded):
        streampack.build(source, out)
        assert stored(out) == contents(layers(4))
    (sharded / INDEX).unlink()
    (sharded / SECOND).rename(sharded / SECOND.upper())
    streampack.build(sharded, out)
    assert stored(out) == contents(layers(4))


def test_a_single_file_beside_the_shards_of_another_save_is_ambiguous(sharded, out):
    save(sharded / "model.safetensors", layers(1))
    with pytest.raises(streampack.SourceError, match="several models"):
        streampack.build(sharded, out)
    (sharded / INDEX).write_text('{"weight_map": {"w0": "model.safetensors"}}')
    streampack.build(sharded, out)
    assert stored(out) == contents(layers(1))


def test_files_that_are_no_series_are_merged_with_a_note(sharded, out):
    (sharded / INDEX).unlink()
    assert streampack.build(sharded, out).notes == []
    save(sharded / "adapter.safetensors", {"extra": layers(1)["w0"]})
    assert "were read as one model" in streampack.build(sharded, out).notes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_a_windows_editor(sharded, out, encoding):
    text = "\n" + json.dumps(json.loads((sharded / INDEX).read_text()), indent=2) + "\n\n"
    (sharded / INDEX).write_text(text, encoding, newline="\r\n")
    streampack.build(sharded, out)
    assert stored(out) == contents(layers(4))


def test_the_hugging_face_cache(tmp_path, sharded, out):
    snapshot, blobs = tmp_path / "snapshots" / "abc", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(list(sharded.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    for source in (snapshot, snapshot / INDEX):
        streampack.build(source, out)
        assert stored(out) == contents(layers(4))


def entry(begin, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "unknown format;": b"just some words in a file",
    "truncated or damaged zip": b"PK\x03\x04" + bytes(100),
    "no weight_map": b'{"hidden_size": 768}',
    "its header needs": raw_safetensors({"a": entry(0, 4)})[:20],
    "outside the file": raw_safetensors({"a": entry(0, 4)}, bytes(3)),
    "1 bytes follow": raw_safetensors({"a": entry(0, 4)}, bytes(5)),
    "overlaps": raw_safetensors({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)),
    "gap": raw_safetensors({"a": entry(4, 8)}, bytes(8)),
    "do not fit": raw_safetensors({"a": entry(0, 4, [2])}, bytes(4)),
    "unknown dtype 'F128'": raw_safetensors({"a": entry(0, 4, dtype="F128")}, bytes(4)),
    r"impossible shape \[-1": raw_safetensors({"a": entry(0, 4, [-1, -1])}, bytes(4)),
    r"impossible shape \[0": raw_safetensors({"a": entry(0, 0, [0, 1 << 70])}),
    "rank 65": raw_safetensors({"a": entry(0, 4, [1] * 65)}, bytes(4)),
    "lacks a valid": raw_safetensors({"a": 5}),
    "not valid JSON": raw_safetensors(b'{"a": '),
    "'a' twice": raw_safetensors(b'{"a": {}, "a": {}}'),
    "not valid Unicode": raw_safetensors({"\ud800": entry(0, 4)}, bytes(4)),
    "limit of 100 MB": (200_000_000).to_bytes(8, "little") + b"{}",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_and_the_output_stays(tmp_path, out, cause):
    source = save(tmp_path / "m.safetensors", layers(2))
    streampack.build(source, out)
    before = files(out)
    source.write_bytes(BAD_FILES[cause])
    with pytest.raises(streampack.SourceError, match=rf"m\.safetensors.*{cause}"):
        streampack.build(source, out, incremental=True)
    assert files(out) == before


def point_index_at(folder, location):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w2": location, "w3": location}}))


BAD_FOLDERS = {
    "missing shard": (f"{SECOND} is missing", lambda f: (f / SECOND).unlink()),
    "missing shard, no index": (
        f"{SECOND} is missing",
        lambda f: [(f / n).unlink() for n in (INDEX, SECOND)],
    ),
    "broken link": ("link to gone", lambda f: [(f / SECOND).unlink(), (f / SECOND).symlink_to("gone")]),
    "pointer": ("Git LFS", lambda f: (f / SECOND).write_bytes(LFS_POINTER)),
    "empty shard": ("is empty", lambda f: (f / SECOND).write_bytes(b"")),
    "lost tensor": ("'w3' in .* lacks it", lambda f: save(f / SECOND, {"w2": random(0, 1)})),
    "extra tensor": (
        "does not list 'x'",
        lambda f: save(f / SECOND, {n: random(0, 1) for n in ("w2", "w3", "x")}),
    ),
    "repeated tensor": ("'w0' is in both", lambda f: [save(f / SECOND, layers(4)), (f / INDEX).unlink()]),
    "parent path": ("escapes", lambda f: point_index_at(f, f"../model/{SECOND}")),
    "absolute path": ("escapes", lambda f: point_index_at(f, str(f / SECOND))),
    "two models": ("several models", lambda f: (f / "model.onnx").touch()),
    "no model": ("no model in it", lambda f: [path.unlink() for path in f.iterdir()]),
}


@pytest.mark.parametrize("case", BAD_FOLDERS)
def test_a_bad_checkpoint_is_named_and_the_output_stays(sharded, out, case):
    streampack.build(sharded, out)
    before = files(out)
    cause, damage = BAD_FOLDERS[case]
    damage(sharded)
    with pytest.raises(streampack.SourceError, match=cause):
        streampack.build(sharded, out, incremental=True)
    assert files(out) == before


def test_every_truncation_is_refused(tmp_path):
    whole = save(tmp_path / "m", {"a": random(0, 3), "b": np.arange(2)}).read_bytes()
    for length in range(len(whole)):
        (tmp_path / "m").write_bytes(whole[:length])
        with pytest.raises(streampack.SourceError, match=r"truncated|empty"):
            streampack.inspect(tmp_path / "m")


@pytest.mark.parametrize("target", ["safetensors", "zarr"])
def test_metadata_that_is_not_unicode_is_skipped_with_a_note(tmp_path, out, target):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = {"__metadata__": {"a": "\ud800", "\udc00": "b", "c": "d"}, "w": entry}
    (tmp_path / "m").write_bytes(raw_safetensors(header, b"x"))
    assert len(streampack.build(tmp_path / "m", out, target=target).skipped) == 2
    streampack.build(out / "model.manifest", tmp_path / "again", target="safetensors")
    assert safetensors.safe_open(tmp_path / "again/model.safetensors", "np").metadata() == {"c": "d"}
