"""GGUF files that others wrote, as sources."""

import struct

import gguf
import numpy as np
import pytest
from gguf_files import keys_of, tensors_of, types_of, values_of, write_gguf
from support import contents, random, stored

import streampack

MATRIX, Q8_0 = random(0, 8, 256), gguf.GGMLQuantizationType.Q8_0
TENSORS = {
    "a.weight": MATRIX,
    "b.weight": (gguf.quantize(MATRIX, Q8_0), Q8_0),
    "norm.weight": random(1, 7),
    "ids": np.arange(6, dtype=np.int32).reshape(2, 3),
}


def odd_keys(writer):
    writer.add_custom_alignment(128)
    writer.add_array("texts", ["a", "", "é"])
    writer.add_float64("wide", 0.1)
    writer.add_int8("narrow", -3)
    writer.add_bool("flag", True)


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "in.gguf", TENSORS, odd_keys)


def test_inspect_and_diff(source, tmp_path):
    found = {tensor.name: (tensor.dtype, tensor.shape) for tensor in streampack.inspect(source).tensors}
    assert found["b.weight"] == ("q8_0", [8, 256]) and found["ids"] == ("int32", [2, 3])
    other = write_gguf(tmp_path / "other.gguf", TENSORS | {"a.weight": MATRIX + 1}, odd_keys)
    difference = streampack.diff(source, other)
    assert ([change.name for change in difference.changed], difference.graph_changed) == (["a.weight"], False)
    assert streampack.diff(source, write_gguf(other, TENSORS)).graph_changed


def test_a_copy_has_the_same_bytes_also_through_a_folder(source, tmp_path, out):
    streampack.build(source, out, target="gguf")
    streampack.build(out, tmp_path / "copy.gguf")
    assert (out / "model.gguf").read_bytes() == (tmp_path / "copy.gguf").read_bytes() == source.read_bytes()


def test_requantizing_keeps_the_keys_and_warns(source, tmp_path):
    report = streampack.build(source, path := tmp_path / "q.gguf", dtype="q5_0")
    assert types_of(path) == {"a.weight": "q5_0", "b.weight": "q5_0", "norm.weight": "f32", "ids": "i32"}
    assert keys_of(path) == keys_of(source) | {"general.file_type": 8, "general.quantization_version": 2}
    assert "'b.weight' were quantized already" in report.notes[0]
    assert streampack.verify(path, source).ok


@pytest.mark.parametrize("target", ["c", "pack", "safetensors", "zarr"])
def test_dequantizing_into_another_target(source, out, target):
    streampack.build(source, out, target=target, dtype="f16")
    expected = {
        name: values_of(tensor).astype(np.float16)
        for name, tensor in tensors_of(source).items()
        if name != "ids"
    }
    assert stored(out) == contents(expected | {"ids": TENSORS["ids"]})
    assert streampack.verify(out, source).ok


def test_a_type_without_a_decoder_is_copied_but_not_converted(tmp_path, out):
    source = write_gguf(
        tmp_path / "in.gguf", {"w.weight": (np.ones((2, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}
    )
    streampack.build(source, tmp_path / "copy.gguf")
    assert streampack.diff(source, tmp_path / "copy.gguf").equal
    with pytest.raises(streampack.ConversionError, match="is iq2_xxs, which can be copied but not converted"):
        streampack.build(source, out)


@pytest.mark.slow
def test_split_files_of_llama_cpp_and_our_own(small_llama, tmp_path, llama_cpp):
    streampack.build(small_llama, whole := tmp_path / "whole.gguf")
    (parts := tmp_path / "parts").mkdir()
    llama_cpp("gguf-split", "--split-max-tensors", 7, "--no-tensor-first-split", whole, parts / "m")
    for given in (parts, max(parts.iterdir())):
        streampack.build(given, tmp_path / "joined.gguf")
        assert (tmp_path / "joined.gguf").read_bytes() == whole.read_bytes()
    max(parts.iterdir()).unlink()
    with pytest.raises(streampack.SourceError, match=r"m-00004-of-00004.gguf is missing"):
        streampack.inspect(parts)

    first = streampack.build(small_llama, tmp_path / "ours.gguf", max_shard_size="1M").data_file
    assert first == "ours-00001-of-00002.gguf"
    llama_cpp("gguf-split", "--merge", tmp_path / first, tmp_path / "merged.gguf")
    assert streampack.diff(whole, tmp_path / "merged.gguf").equal


def test_a_truncated_file_is_refused(source):
    content = source.read_bytes()
    for size in (*range(4, 400, 7), len(content) - 130):
        source.write_bytes(content[:size])
        with pytest.raises(streampack.SourceError, match="truncated"):
            streampack.inspect(source)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (struct.pack("<IQQ", 4, 0, 0), "version 4"),
        (struct.pack("<IQQ", 3, 1 << 60, 0), "limit"),
        (struct.pack("<IQQ", 3, 0, 1 << 60), "limit"),
        (struct.pack("<IQQQ", 3, 0, 1, 1 << 63), "truncated or damaged"),
        (struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"k", 9, 8, 1 << 40), "limit"),
        (struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"k", 9, 9, 1), "nested"),
        (struct.pack("<IQQQsIQQIQ", 3, 1, 0, 1, b"w", 2, 1 << 60, 1 << 60, 0, 0), "impossible shape"),
        (struct.pack("<IQQQsIQIQ", 3, 1, 0, 1, b"w", 1, 33, 8, 0), "no whole blocks"),
        (struct.pack("<IQQQsIQIQ", 3, 1, 0, 1, b"w", 1, 32, 99, 0), "unknown type 99"),
    ],
)
def test_an_absurd_file_is_refused(tmp_path, header, message):
    (tmp_path / "m").write_bytes(b"GGUF" + header + bytes(1000))
    with pytest.raises(streampack.SourceError, match=message):
        streampack.inspect(tmp_path / "m")


def test_damage_gives_only_our_errors(source, tmp_path, no_waiting):
    content, generator, refused = source.read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = bytearray(content)
        damaged[generator.integers(4, 400)] = generator.choice([0, 1, 8, 9, 255, generator.integers(256)])
        source.write_bytes(damaged)
        try:
            streampack.build(source, tmp_path / "q.gguf", dtype="q4_k_m", dry_run=True)
        except streampack.StreampackError:
            refused += 1
    assert 50 < refused < 150
