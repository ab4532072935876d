"""The targets safetensors and zarr, read back by their own libraries."""

import json
import os
import shutil
from unicodedata import normalize

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tensorstore
import torch
import zarr
from support import cast, cli, contents, flip_byte, layers, mlp, random, save, save_model
from writers import NARROW_DTYPES, NUMPY_DTYPES, WRITERS, from_torch, random_array

import streampack

TARGETS = ["safetensors", "zarr"]


def read_safetensors(out):
    index = out / "model.safetensors.index.json"
    names = (
        set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]
    )
    loaded = [safetensors.torch.load_file(out / name) for name in names]
    return contents({name: from_torch(tensor) for part in loaded for name, tensor in part.items()})


def read_zarr(out):
    members = zarr.open_group(out / "model.zarr", mode="r").members(max_depth=None)
    arrays = {path: node for path, node in members if isinstance(node, zarr.Array)}
    return contents({node.attrs.get("name", path): np.asarray(node[...]) for path, node in arrays.items()})


READERS = {"safetensors": read_safetensors, "zarr": read_zarr}


def tree(out):
    """Every file and folder, and what shows that a file was touched."""
    paths = [path for path in out.rglob("*") if ".streampack" not in path.parts]
    return {str(path.relative_to(out)): path.is_file() and path.stat().st_ctime_ns for path in paths}


def every_dtype(dtypes):
    generator = np.random.default_rng(0)
    shapes = [(), (0, 3), (3,), (2, 3, 5)]
    return {
        f"{dtype}.{n}": random_array(generator, dtype, shape)
        for dtype in dtypes
        for n, shape in enumerate(shapes)
    }


@pytest.mark.parametrize("target", TARGETS)
def test_every_dtype_and_shape(tmp_path, out, target):
    arrays = every_dtype(NUMPY_DTYPES + NARROW_DTYPES * (target == "safetensors"))
    arrays |= {"large": random(0, 1, 1501, 1700), "long": random(1, 2_500_001)}
    WRITERS["safetensors"](tmp_path / "m", arrays)
    streampack.build(tmp_path / "m", out, target=target)
    assert READERS[target](out) == contents(arrays)
    assert streampack.verify(out, tmp_path / "m").ok
    assert streampack.diff(out / f"model.{target}", tmp_path / "m").equal


def test_tensorstore_reads_narrow_types_and_parts_of_large_arrays(tmp_path, out):
    arrays = every_dtype(NARROW_DTYPES) | {"large": random(0, 1501, 1700)}
    WRITERS["safetensors"](tmp_path / "m", arrays)
    assert (
        "zarr-python cannot open 'bfloat16'" in streampack.build(tmp_path / "m", out, target="zarr").notes[0]
    )
    specs = {name: {"driver": "zarr3", "kvstore": f"file://{out}/model.zarr/{name}"} for name in arrays}
    assert contents(
        {name: tensorstore.open(spec).result().read().result() for name, spec in specs.items()}
    ) == contents(arrays)
    large = zarr.open_array(out / "model.zarr/large", mode="r")
    assert large.chunks == (501, 1700)
    assert np.array_equal(large[1400:, 5], arrays["large"][1400:, 5])


@pytest.mark.parametrize("target", TARGETS)
def test_names_stay_text(tmp_path, out, target):
    names = [
        "",
        ".",
        "..",
        "../up",
        "/absolute/x",
        "a",
        "a/b",
        "g/h/i",
        "g/c",
        "c",
        "0",
        "zarr.json",
        "g/zarr.json",
    ]
    names += [
        "__x",
        "a%2Fb",
        "%",
        "back\\slash",
        "é 名\n\0",
        "x" * 300,
        "x" * 301,
        "t//",
        "A",
        "m.0123456789abcdef.data",
    ]
    arrays = {name: random(index, 2) for index, name in enumerate(names)}
    streampack.build(save(tmp_path / "m", arrays), out, target=target)
    assert READERS[target](out) == contents(arrays)
    assert sorted(os.listdir(tmp_path)) == ["m", "out"]
    assert len(streampack.inspect(out / f"model.{target}").tensors) == len(names)


def test_zarr_paths_stay_apart_where_letter_case_and_spelling_do_not_count(tmp_path, out):
    names = ["aW", "aw", "caf\u00e9", "cafe\u0301", "G/x", "g/y", "H", "h/z", "i/Zarr.JSON", "i/j", "plain"]
    arrays = {name: random(index, 2) for index, name in enumerate(names)}
    streampack.build(save(tmp_path / "m", arrays), out, target="zarr")
    paths = [str(path) for path in (out / "model.zarr").rglob("*")]
    assert len({normalize("NFD", path).casefold() for path in paths}) == len(paths)
    assert read_zarr(out) == contents(arrays)
    assert (out / "model.zarr/plain").is_dir()


def test_metadata_is_kept(tmp_path, out):
    metadata = {"format": "pt", "note": 'é"\n'}
    safetensors.numpy.save_file(layers(2), tmp_path / "m", metadata)

    def found(**options):
        streampack.build(tmp_path / "m", out, target="safetensors", incremental=True, **options)
        return [safetensors.safe_open(path, "np").metadata() for path in out.glob("*.safetensors")]

    assert found(max_shard_size=1) == [metadata, metadata]
    assert found(obfuscate="key") == [{"format": "pt"}]
    streampack.build(tmp_path / "m", out, target="zarr")
    assert zarr.open_group(out / "model.zarr", mode="r").attrs.asdict() == metadata
    torch.save({"w": torch.ones(2)}, tmp_path / "m")
    assert found() == [{"format": "pt"}]


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"target": "safetensors", "max_shard_size": "7K"}, "model-00002-of-00003.safetensors"),
        ({"target": "zarr"}, "model.zarr/w3/c.0.0"),
    ],
)
def test_only_what_changed_is_rewritten(tmp_path, out, monkeypatch, options, changed):
    arrays = layers(6)

    def build(**more):
        return streampack.build(
            save(tmp_path / "m", arrays), out, dtype="f16", incremental=True, **options, **more
        )

    build()
    before = tree(out)
    arrays["w3"] = random(9, 40, 40)
    planned = build(dry_run=True)
    assert tree(out) == before
    with monkeypatch.context() as patch:
        patch.setattr("streampack.pack.ownership.file_digest", hash_if_small)
        report = build()
    touched = {name for name, stamp in tree(out).items() if stamp != before[name]}
    assert touched == set(report.files_written) == {changed, "model.manifest"}
    assert planned.files_written == report.files_written
    assert READERS[options["target"]](out) == cast(arrays, np.float16)
    assert changed not in streampack.compact(out).files_written

    flip_byte(out / changed, 1000)
    assert streampack.verify(out).problems == [f"{out / changed} was edited or is out of date"]
    assert build().files_written == [changed]
    assert streampack.verify(out).ok


def hash_if_small(file, hasher):
    content = file.read()
    assert len(content) < 3000, "an unchanged copy of the weights was read"
    return hasher(content)


def test_a_folder_follows_any_changes_as_a_clean_build_would(tmp_path, out):
    steps = [
        ({"a/b/c": random(0, 3), "d": random(1, 2, 3)}, {"target": "zarr"}),
        ({"a": random(0, 3), "d/e": random(1, 3, 2)}, {"target": "zarr"}),
        ({"a": random(0), "d": random(1, 0)}, {"target": "zarr"}),
        (layers(3), {"target": "safetensors", "max_shard_size": 1}),
        (layers(2), {"target": "safetensors", "max_shard_size": 1}),
        (layers(2), {"target": "safetensors"}),
        (layers(2), {"target": "pack"}),
    ]
    for arrays, options in steps:
        source = save(tmp_path / "m", {name: np.asarray(array) for name, array in arrays.items()})
        streampack.build(source, out, incremental=True, **options)
        streampack.compact(out)
        shutil.rmtree(tmp_path / "clean", ignore_errors=True)
        streampack.build(source, tmp_path / "clean", **options)
        assert tree(out).keys() == tree(tmp_path / "clean").keys()
        assert all(
            (out / name).read_bytes() == (tmp_path / "clean" / name).read_bytes()
            for name, is_file in tree(out).items()
            if is_file and name != "model.manifest"  # which also lists what was removed
        )


@pytest.mark.parametrize("target", TARGETS)
def test_a_graph_is_dropped_with_a_note(tmp_path, out, target):
    result = cli("build", save_model(tmp_path / "m", mlp(layers(2))), "-o", out, "--target", target)
    assert "holds no graph" in result.stderr
    assert READERS[target](out) == contents(layers(2))


def test_refusals(tmp_path, out):
    np.savez(tmp_path / "m.npz", wide=np.zeros(2, complex), __metadata__=np.zeros(2))
    for exclude, cause in (("wide", "reserves the name"), ("__*", "cannot hold complex128.*'wide'")):
        with pytest.raises(streampack.ConversionError, match=cause):
            streampack.build(tmp_path / "m.npz", out, target="safetensors", exclude=exclude)
    with pytest.raises(streampack.UsageError, match="zarr does not use --max-shard-size"):
        streampack.build(tmp_path / "m.npz", out, target="zarr", max_shard_size="1G")


@pytest.mark.parametrize(
    ("target", "writer"), [("safetensors", "safetensors"), ("zarr", "zarr 2"), ("zarr", "zarr 3")]
)
def test_no_file_of_the_users_is_touched(tmp_path, out, target, writer):
    out.mkdir()
    WRITERS[writer](out / f"model.{target}", layers(1))
    before = tree(out)
    for source in (out / f"model.{target}", save(tmp_path / "m", layers(2))):
        with pytest.raises(streampack.OutputError):
            streampack.build(source, out, target=target)
    assert tree(out) == before


@pytest.mark.parametrize("mishap", ["model.manifest", "model.zarr/w1/zarr.json"])
def test_a_removed_array_goes_wholly(tmp_path, out, mishap):
    streampack.build(save(tmp_path / "m", layers(2)), out, target="zarr")
    flip_byte(out / mishap, 20)
    streampack.build(save(tmp_path / "m", layers(1)), out, target="zarr", incremental=True)
    assert sorted(os.listdir(out / "model.zarr")) == ["w0", "zarr.json"]


def test_a_file_that_may_be_the_users_now_is_left_with_a_note(tmp_path, out):
    source = save(tmp_path / "m", layers(2))
    streampack.build(source, out, target="safetensors")
    save(out / "model.safetensors", layers(1))
    assert (
        "left 'model.safetensors'"
        in streampack.build(source, out, target="safetensors", max_shard_size=1).notes[0]
    )
    assert (out / "model.safetensors").exists()


def test_the_copy_may_not_join_its_source_folder(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(streampack.OutputError, match="would become part of the source"):
        streampack.build(tmp_path, tmp_path, target="safetensors")


def test_nothing_is_written_or_deleted_through_a_link(tmp_path, out):
    source = save(tmp_path / "m", layers(2))
    streampack.build(source, out, target="zarr")
    (out / "model.zarr/w1").rename(tmp_path / "kept")
    (out / "model.zarr/w1").symlink_to(tmp_path / "kept")
    before = tree(tmp_path / "kept")
    with pytest.raises(streampack.OutputError, match="did not write it"):
        streampack.build(source, out, target="zarr", dtype="f16")
    streampack.build(source, out, target="zarr", exclude="w1")
    assert tree(tmp_path / "kept") == before
