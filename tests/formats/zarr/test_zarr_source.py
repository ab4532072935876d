import json
import os
import pickle
import shutil

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr
import zarr.codecs.numcodecs as extra
import zstandard
from support import cli, contents, random, stored
from zarr import codecs

import streampack
from streampack.engine import staging

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "w.zarr"


def expect(store, out, **options):
    report = streampack.build(store, out, target="pack", **options)
    values = np.asarray(zarr.open_array(store, mode="r")[...])
    assert stored(out) == contents({"w": values.astype(values.dtype.newbyteorder("<"))})
    return report


def edit_metadata(store, **fields):
    document = next(path for path in (store / "zarr.json", store / ".zarray") if path.exists())
    document.write_text(json.dumps(json.loads(document.read_text()) | fields))


def inner_shards(**settings):
    return codecs.ShardingCodec(chunk_shape=(4, 5), **settings)


V2_CODECS = "blosc bz2 gzip lz4 lzma zlib zstd crc32 adler32 fletcher32 base64"
SETTINGS = {
    **{
        f"v2 {name}": lambda name=name: {"zarr_format": 2, "compressors": {"id": name}}
        for name in V2_CODECS.split()
    },
    "v2 filters": lambda: {
        "zarr_format": 2,
        "order": "F",
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
        "filters": [
            numcodecs.FixedScaleOffset(0, 100, "f4", "i8"),
            numcodecs.Delta("i8"),
            numcodecs.Shuffle(8),
        ],
    },
    "v2 narrowing": lambda: {
        "zarr_format": 2,
        "filters": [numcodecs.BitRound(5), numcodecs.AsType("f2", "f4")],
    },
    "v3 chain": lambda: {
        "compressors": [codecs.GzipCodec(), codecs.ZstdCodec(checksum=True), codecs.Crc32cCodec()]
    },
    "v3 big-endian": lambda: {"serializer": codecs.BytesCodec(endian="big")},
    "v3 numcodecs": lambda: {
        "filters": [
            codecs.TransposeCodec(order=(1, 0)),
            extra.FixedScaleOffset(offset=0, scale=100, astype="i2"),
        ],
        "compressors": [extra.Shuffle(elementsize=2), extra.LZMA()],
    },
    "v3 v2 keys": lambda: {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "v3 index first": lambda: {"serializer": inner_shards(index_location="start"), "compressors": None},
    "v3 compressed shards": lambda: {"serializer": inner_shards()},
    "v3 nested shards": lambda: {"serializer": inner_shards(), "shards": (16, 20), "compressors": None},
}


@pytest.mark.parametrize("settings", SETTINGS)
def test_codecs(store, out, settings):
    array = zarr.create_array(
        store, shape=(19, 23), chunks=(8, 10), dtype="f4", fill_value=7, **SETTINGS[settings]()
    )
    array[4:, :14] = random(0, 15, 14)
    expect(store, out)


@pytest.mark.parametrize("seed", range(12))
def test_random_grids(store, out, seed, monkeypatch):
    monkeypatch.setattr(staging, "_BAND", 1)
    generator = np.random.default_rng(seed)
    rank = 1 + seed % 3
    shape = [int(size) for size in generator.uniform(0.6, 1.4, rank) * 1.5e6 ** (1 / rank)]
    chunks = [int(size / generator.choice([0.7, 1, 2.3, 6.5])) for size in shape]
    settings = {"compressors": None} if seed % 2 else {}
    if seed % 4 > 1:
        settings["filters"] = [codecs.TransposeCodec(order=generator.permutation(rank).tolist())]
    if seed >= 6:
        settings["shards"] = tuple(2 * size for size in chunks)
    zarr.create_array(store, data=random(seed, *shape), chunks=tuple(chunks), **settings)
    expect(store, out, max_memory="1M")


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
@pytest.mark.parametrize("fill", [None, 1.5, np.nan])
def test_tensorstore(store, out, driver, dtype, fill):
    compression = {"compressor": {"id": "zstd"}} if driver == "zarr" else {"codecs": [{"name": "zstd"}]}
    array = tensorstore.open(
        {"driver": driver, "kvstore": {"driver": "file", "path": str(store)}, "metadata": compression},
        create=True,
        dtype=getattr(tensorstore, dtype),
        shape=(9, 10),
        fill_value=fill and np.array(fill, getattr(ml_dtypes, dtype, dtype)),
        chunk_layout=tensorstore.ChunkLayout(chunk_shape=(4, 4)),
    ).result()
    array[:5] = random(0, 5, 10).astype(array.dtype.numpy_dtype)
    assert streampack.build(store, out).missing_chunks == 3
    assert stored(out) == contents({"w": array.read().result()})


@pytest.mark.parametrize("shards", [None, (4, 8)])
def test_missing_chunks_are_counted_or_refused(store, out, shards):
    array = zarr.create_array(
        store, shape=(9, 6), chunks=(2, 2), shards=shards, dtype="f4", fill_value=np.nan
    )
    array[:3] = 1
    report = expect(store, out)
    assert report.missing_chunks == streampack.inspect(store).missing_chunks == 9
    assert "9 missing chunks of 'w' were filled" in report.notes[0]
    assert expect(store, out, incremental=True).missing_chunks == 9
    result = cli("build", store, "-o", out, "--incremental", "--strict-chunks")
    assert result.returncode == 2 and "'w' lacks 9 of its 15 chunks" in result.stderr
    array[3:] = 2
    assert expect(store, out, strict_chunks=True).notes == []


@pytest.mark.parametrize("version", [2, 3])
def test_a_rebuild_reads_only_the_arrays_that_changed(store, out, version):
    group = zarr.open_group(store, mode="w", zarr_format=version)
    arrays = {f"layers.{index}.w": random(index, 30, 30) for index in range(4)}
    for name, values in arrays.items():
        group.create_array(name.replace(".", "/"), data=values, chunks=(10, 10))
    zarr.consolidate_metadata(store)

    def rebuild():
        report = streampack.build(store, out, incremental=True)
        assert stored(out) == contents(arrays)
        return report.bytes_read // 3600

    assert (rebuild(), rebuild()) == (4, 0)
    group["layers/1/w"][-1, -1] = arrays["layers.1.w"][-1, -1] = 5
    assert rebuild() == 2  # hashed, then converted
    group["layers/2/w"][:10] = arrays["layers.2.w"][:10] = 0  # deletes chunks
    assert rebuild() == 1
    arrays[".new"] = random(9, 30, 30)
    group.create_array(".new", data=arrays[".new"])
    del group["layers/0"], arrays["layers.0.w"]
    assert rebuild() == 1
    (store / "layers/3/w/.DS_Store").touch()
    assert rebuild() == 0


def test_ways_to_name_a_store(tmp_path, store, out):
    zarr.open_group(store, mode="w").create_array("g/a", data=random(0, 3))
    names = {store: "g.a", store / "zarr.json": "g.a", tmp_path: "g.a", store / "g": "a", store / "g/a": "a"}
    for path, name in names.items():
        streampack.build(path, out, incremental=True)
        assert list(stored(out)) == [name]
    (store / "zarr.json").unlink()
    for _ in range(2):
        streampack.build(store, store / "out", target="zarr", subtree="g/", incremental=True)
        assert stored(store / "out") == contents({"a": random(0, 3)})


def break_with(action):
    return lambda store: action(store / "c/0")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda store: (store / "manifest.ocdbt").touch(), "is an Orbax checkpoint"),
        (lambda store: (store / "zarr.json").write_text("{"), "not a JSON object"),
        (lambda store: edit_metadata(store, data_type="string"), "has the dtype .*string"),
        (lambda store: edit_metadata(store, codecs=[{"name": "novel"}]), "novel"),
        (lambda store: edit_metadata(store, shape=[1 << 40]), "limit of 16,777,216 chunks"),
        (lambda store: edit_metadata(store, shape=[1] * 65), "rank 65"),
        (break_with(lambda chunk: chunk.write_bytes(b"")), "c/0 is truncated"),
        (break_with(lambda chunk: chunk.write_bytes(chunk.read_bytes()[:-3])), "c/0 is truncated"),
        (break_with(lambda chunk: chunk.write_bytes(zstandard.compress(bytes(1 << 28)))), "expands to more"),
        (break_with(lambda chunk: chunk.write_text("version https://git-lfs.github.com/spec/v1")), "Git LFS"),
        (break_with(lambda chunk: (chunk.unlink(), os.mkfifo(chunk))), "not a regular file"),
        (break_with(lambda chunk: (chunk.unlink(), chunk.symlink_to("gone"))), "c/0"),
    ],
)
def test_bad_stores(store, out, damage, cause):
    zarr.create_array(store, data=random(0, 300), chunks=(100,))
    damage(store)
    with pytest.raises(streampack.SourceError, match=cause):
        streampack.build(store, out)


@pytest.mark.parametrize(
    ("size", "chunk", "cause"), [(38, 20, "would expand from"), (40, 40, "chunks of 4.0 TiB")]
)
def test_an_empty_store_cannot_stand_for_terabytes(store, out, size, chunk, cause):
    zarr.create_array(store, shape=(1 << size,), chunks=(1 << chunk,), dtype="f4")
    with pytest.raises(streampack.SourceError, match=cause):
        streampack.build(store, out)


def test_an_array_that_lost_its_metadata_is_not_dropped(store, out):
    group = zarr.open_group(store, mode="w")
    for name in "ab":
        group.create_array(name, data=random(0, 3))
    (store / "b/zarr.json").unlink()
    with pytest.raises(streampack.SourceError, match="an array without metadata"):
        streampack.build(store, out)
    shutil.rmtree(store / "b")
    (store / "b").symlink_to(".")
    with pytest.raises(streampack.SourceError, match="through a link"):
        streampack.build(store, out)


def test_arrays_that_cannot_be_read_can_be_left_out(store, out):
    group = zarr.open_group(store, mode="w")
    for name in ("good", "novel"):
        group.create_array(name, data=random(0, 3))
    group.create_array("vast", shape=(1 << 38,), chunks=(1 << 20,), dtype="f4")
    edit_metadata(store / "novel", codecs=[{"name": "zfp"}])
    streampack.build(store, out, include="good")
    assert list(stored(out)) == ["good"]


def test_no_neighbour_hides_arrays(tmp_path, out):
    for name in ("emb.zarr", "dec/w"):
        zarr.create_array(tmp_path / "root" / name, data=random(0, 3))
    streampack.build(tmp_path / "root", out)
    assert list(stored(out)) == ["dec.w", "emb.zarr"]
    np.save(tmp_path / "root/step.npy", 1)
    with pytest.raises(streampack.SourceError, match="several models"):
        streampack.build(tmp_path / "root", out)


def test_chunks_under_other_keys_are_not_taken_for_missing(store, out):
    zarr.create_array(
        store, data=random(0, 3, 3), zarr_format=2, chunk_key_encoding={"name": "v2", "separator": "/"}
    )
    edit_metadata(store, dimension_separator=".")
    with pytest.raises(streampack.SourceError, match="has chunks such as '0/0'"):
        streampack.build(store, out)


def test_the_pickle_codec_is_never_run(tmp_path, store, out):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    zarr.create_array(store, data=random(0, 3), zarr_format=2, compressors=None)
    edit_metadata(store, filters=[{"id": "pickle"}])
    (store / "0").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(streampack.SourceError, match="codec 'pickle'"):
        streampack.build(store, out)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("version", "document"), [(2, ".zarray"), (3, "zarr.json")])
def test_a_change_to_the_metadata_alone_is_noticed(tmp_path, out, version, document):
    store = tmp_path / "w.zarr"
    zarr.create_array(store, data=np.ones(8, np.float32), chunks=(4,), zarr_format=version)
    streampack.build(store, out, incremental=True)
    for change, rest in (({"shape": [12]}, 0), ({"fill_value": 7}, 7)):
        (store / document).write_text(json.dumps(json.loads((store / document).read_text()) | change))
        streampack.build(store, out, incremental=True)
        assert stored(out) == contents({"w": np.float32([1] * 8 + [rest] * 4)})
