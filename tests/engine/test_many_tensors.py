"""Models with very many small tensors."""

import cProfile
import pstats
import resource
import subprocess

import ml_dtypes
import numpy as np
import pytest
from support import cast, cli, contents, data_file, files, random, save, save_shards, stored

import streampack
from streampack.engine import bundles, reuse
from streampack.formats.c.rendering import Renderer


def shards_of(count, size, seed=0):
    values = random(seed, count, size, 4, 8)
    return [{f"s{shard}.w{i}": values[shard, i] for i in range(size)} for shard in range(count)]


@pytest.mark.parametrize("seed", range(6))
def test_tensors_that_share_a_buffer_are_stored_as_they_are_alone(tmp_path, out, monkeypatch, seed):
    generator = np.random.default_rng(seed)
    kinds = [np.float32, np.float32, np.float16, ml_dtypes.bfloat16, np.float64, np.int8]
    tensors = {
        f"w{index:03}": (100 * random([seed, index], generator.choice([0, 1, 7, 32, 4096, 100_000]))).astype(
            kinds[index // 9 % 6]
        )
        for index in range(150)
    }
    tensors |= {"w004": np.float32([np.nan, 1]), "w005": np.float32([1e30, -np.inf])}
    source = save(tmp_path / "m.safetensors", tensors)
    options = {"dtype": "f16", "rule": "*7=bf16", "exclude": "*3", "on_overflow": "inf", "align": 4**seed}
    streampack.build(source, out, **options)
    with np.errstate(over="ignore"):
        expected = {
            name: array
            if array.dtype == np.int8
            else array.astype("bfloat16" if name[-1] == "7" else "float16")
            for name, array in tensors.items()
            if name[-1] != "3"
        }
    assert stored(out) == contents(expected)
    monkeypatch.setattr(bundles, "_kind", lambda job: None)
    streampack.build(source, tmp_path / "alone", **options)
    assert files(out) == files(tmp_path / "alone")


def test_an_overflow_among_small_tensors_names_its_own(tmp_path, out):
    (tensors,) = shards_of(1, 50)
    tensors["s0.w31"][1, 1] = 1e6
    with pytest.raises(streampack.ConversionError, match=r"'s0\.w31'"):
        streampack.build(save(tmp_path / "m.safetensors", tensors), out, dtype="f16")


def test_a_changed_file_reaches_few_shards_and_the_library_works(tmp_path, out, monkeypatch, need_tool):
    need_tool("make", "cc")
    shards = shards_of(20, 300)
    source = save_shards(tmp_path / "m", shards)
    streampack.build(source, out, dtype="f16", incremental=True)
    assert len(list(out.glob("tensor_*.c"))) == 12

    shards[6] = shards_of(20, 300, seed=1)[6]
    save(source / "model-00007-of-00020.safetensors", shards[6])
    rendered, real = [], Renderer.__call__
    monkeypatch.setattr(Renderer, "__call__", lambda *a, **k: rendered.append(a[1]) or real(*a, **k))
    report = streampack.build(source, out, dtype="f16", incremental=True)
    written = [name for name in report.files_written if name.startswith("tensor_")]
    assert len(written) == rendered.count("tensor.c") <= 4
    assert (report.converted, len(report.difference.changed), report.difference.unchanged) == (300, 300, 5700)
    expected = cast({name: array for shard in shards for name, array in shard.items()}, np.float16)
    assert stored(out) == expected
    assert streampack.verify(out, source).ok

    (tmp_path / "dump.c").write_text(
        '#include <stdio.h>\n#include "model.h"\n'
        "int main(int count, char **words) { model_pack pack; model_tensor tensor;\n"
        "  if (model_open(&pack, words[1])) return 1;\n"
        "  for (int i = 2; i < count; i++) { if (model_find(&pack, words[i], &tensor)) return 2;\n"
        "    fwrite(tensor.data, 1, tensor.nbytes, stdout); } }\n"
    )
    subprocess.run(
        ["cc", "-I", out, tmp_path / "dump.c", *out.glob("*.c"), "-o", tmp_path / "dump"], check=True
    )
    dumped = subprocess.check_output([tmp_path / "dump", data_file(out), *expected])
    assert dumped == b"".join(content for _, _, content in expected.values())


@pytest.mark.parametrize("options", [{"dtype": "int8", "rule": "*=int8"}, {"target": "safetensors"}], ids=str)
def test_a_manifest_that_is_encoded_in_pieces_has_the_same_bytes(tmp_path, out, monkeypatch, options):
    source = save_shards(tmp_path / "m", shards_of(2, 10))
    streampack.build(source, tmp_path / "whole", **options)
    monkeypatch.setattr("streampack.pack.manifest._ROWS_AT_ONCE", 3)
    streampack.build(source, out, **options)
    assert files(out) == files(tmp_path / "whole")


def test_dead_extents_are_bounded_however_small(tmp_path, out, monkeypatch):
    monkeypatch.setattr(reuse, "DEAD_EXTENTS_ALLOWED", 25)
    sizes = []
    for seed in range(7):
        source = save(tmp_path / "m.safetensors", shards_of(1, 10, seed)[0])
        streampack.build(source, out, incremental=True)
        sizes.append(data_file(out).stat().st_size // 1280)
    assert sizes == [1, 2, 3, 1, 2, 3, 1]


def test_more_files_than_descriptors(tmp_path, out):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))

    source = save_shards(tmp_path / "m", shards_of(200, 3))
    assert cli("build", source, "-o", out, "--dtype", "int8", "--jobs", 2, preexec_fn=limit).returncode == 0
    assert streampack.verify(out, source).ok


@pytest.mark.parametrize("options", [{"dtype": "f16"}, {"dtype": "int8", "target": "safetensors"}], ids=str)
def test_the_calls_grow_no_faster_than_the_tensors(tmp_path, options):
    def calls(count):
        source, found = save_shards(tmp_path / f"m{count}", shards_of(count, 100)), []
        for seed in (1, 2):
            save(min(source.glob("*.safetensors")), shards_of(1, 100, seed)[0])
            with cProfile.Profile() as profile:
                streampack.build(source, tmp_path / f"out{count}", incremental=True, **options)
            found.append(pstats.Stats(profile).total_calls)
        return np.array(found)

    calls(1)  # which imports, and compiles the templates
    assert (calls(30) < 6.3 * calls(5)).all()
