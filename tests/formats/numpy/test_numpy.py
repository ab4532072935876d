import os
import zipfile

import ml_dtypes
import numpy as np
import pytest
from support import cli, contents, flip_byte, random, stored

import streampack
from streampack.engine import staging


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">c16", ">i2", "?"])
@pytest.mark.parametrize("order", "CF")
def test_npy(tmp_path, out, version, dtype, order):
    array = np.array(random(0, 3, 4, 5) * 100 * (1 + 2j if "c" in dtype else 1), dtype, order=order)
    with (tmp_path / "my weights.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    streampack.build(tmp_path / "my weights.npy", out)
    assert stored(out) == contents({"my weights": array.astype(array.dtype.newbyteorder("<"))})


def test_raw_records_need_a_name(tmp_path, out):
    types = {"b": ml_dtypes.bfloat16, "e4": ml_dtypes.float8_e4m3fn, "e5": ml_dtypes.float8_e5m2}
    arrays = {name: random(0, 3, 4).astype(dtype).T for name, dtype in types.items()}
    np.savez(path := tmp_path / "m.npz", **arrays)
    with pytest.raises(streampack.SourceError, match=r"tensor 'b' is raw 2-byte .* --raw-dtype bfloat16"):
        streampack.build(path, out)
    assert (
        cli("build", path, "-o", out, "--raw-dtype", "BF16", "--raw-dtype", "float8_e4m3fn").returncode == 0
    )
    assert stored(out) == contents(arrays)
    assert streampack.verify(out, path).ok
    assert streampack.diff(path, out).equal
    with pytest.raises(streampack.UsageError, match="only one type"):
        streampack.inspect(path, raw_dtype=["float8_e4m3fn", "float8_e4m3fnuz"])


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (np.array({"a": 1}), "is an object array"),
        (np.array(["label"]), "has the dtype '<U5'"),
        (np.zeros(2, [("a", "f4")]), r"has the dtype \[\('a'"),
        (np.zeros(2, "M8[s]"), "has the dtype '<M8"),
    ],
)
def test_what_is_not_numbers_is_refused_by_name(tmp_path, out, odd, cause):
    np.savez(path := tmp_path / "m.npz", **{"dense/w": random(0, 2), "odd": odd})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(streampack.SourceError, match=f"tensor 'odd' {cause}"):
        streampack.build(path, out)
    assert streampack.build(path, out, exclude="odd").skipped == {"notes.txt": "not an array"}
    assert stored(out) == contents({"dense/w": random(0, 2)})
    streampack.build(path, out, subtree="dense")
    assert list(stored(out)) == ["w"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("streamed", [0, 1 << 30])
def test_a_flipped_bit_in_an_archive_is_found_as_numpy_finds_it(
    tmp_path, out, monkeypatch, save, order, streamed
):
    monkeypatch.setattr(staging, "LARGEST_STREAMED", streamed)
    save(path := tmp_path / "m.npz", w=random(0, 300, 400).copy(order))
    flip_byte(path, 300_000)
    with pytest.raises(Exception, match=r"CRC|decompress"):
        np.load(path)["w"]
    with pytest.raises(streampack.SourceError, match=r"'w\.npy' in this archive is damaged"):
        streampack.build(path, out)


def test_several_arrays_in_one_npy_file(tmp_path, out):
    with (tmp_path / "m.npy").open("wb") as file:
        np.save(file, random(0, 2))
        np.save(file, random(1, 2))
    with pytest.raises(streampack.SourceError, match="holds several arrays"):
        streampack.build(tmp_path / "m.npy", out)


def test_a_header_above_the_limit(tmp_path, out):
    (tmp_path / "m").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\x7f" + bytes(100))
    with pytest.raises(streampack.SourceError, match="header above the limit"):
        streampack.build(tmp_path / "m", out)


def test_a_file_name_that_cannot_name_a_tensor(tmp_path, out):
    np.save(path := tmp_path / os.fsdecode(b"w\xff.npy"), random(0, 2))
    with pytest.raises(streampack.SourceError, match="not valid Unicode"):
        streampack.build(path, out)
