import contextlib
import struct

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import cast, contents, files, layers, make_model, mlp, random, run, save_model, stored

import streampack
from streampack.core.fingerprints import CHUNK
from streampack.graph.element_types import FROM_ONNX
from streampack.storage.wire import length_field, varint

SIZED_TYPES = [code for code in TensorProto.DataType.values() if code not in (0, TensorProto.STRING)]


def holding(tensors):
    return make_model([helper.make_node("Identity", ["x"], ["y"])], tensors)


def random_values(code, count):
    dtype, generator = FROM_ONNX[code], np.random.default_rng(code)
    if dtype.bits < 8 or dtype.name == "bool":
        top = 2 if dtype.name == "bool" else 1 << dtype.bits
        return generator.integers(0, top, count, np.uint8).view(dtype.numpy())
    if dtype.is_float or "complex" in dtype.name:
        return np.abs(generator.standard_normal(count)).astype(dtype.numpy())
    return np.frombuffer(generator.bytes(dtype.nbytes(count)), dtype.numpy())


@pytest.mark.parametrize("code", SIZED_TYPES, ids=TensorProto.DataType.Name)
def test_every_dtype_passes_through_keep_raw_and_typed(tmp_path, out, code):
    tensors, expected = [], {}
    for count in (0, 1, 7, 5001, CHUNK + 13):
        values = random_values(code, count)
        raw = numpy_helper.from_array(values, f"raw{count}")
        tensors += [raw, helper.make_tensor(f"typed{count}", code, [count], values)]
        expected[f"raw{count}"] = expected[f"typed{count}"] = raw.raw_data
    source = save_model(tmp_path / "m.onnx", holding(tensors))
    report = streampack.build(source, out, target="onnx", max_memory="1M")
    assert {name: data for name, (_, _, data) in stored(out).items()} == expected
    assert {
        tensor.name: tensor.raw_data for tensor in onnx.load(out / "model.onnx").graph.initializer
    } == expected
    assert {info.dtype for info in streampack.inspect(out).tensors} == {
        helper.tensor_dtype_to_np_dtype(code).name
    }
    assert report.converted == 5  # the encoding is no part of a tensor's identity


def test_number_fields_unpacked_in_pieces_and_out_of_order(tmp_path, out):
    floats, integers = random(0, 40_000), np.random.default_rng(0).integers(-(1 << 40), 1 << 40, 40_000)

    def pieces(number, wire_type, encoded):
        unpacked = b"".join(varint(number << 3 | wire_type) + entry for entry in encoded[100:30_000])
        return length_field(number, b"".join(encoded[:100])) + unpacked, length_field(
            number, b"".join(encoded[30_000:])
        )

    def tensor(name, code, first, second):
        return length_field(
            5, first + TensorProto(name=name, data_type=code, dims=[200, 200]).SerializeToString() + second
        )

    graph = tensor("f", TensorProto.FLOAT, *pieces(4, 5, [struct.pack("<f", v) for v in floats]))
    graph += tensor("i", TensorProto.INT64, *pieces(7, 0, [varint(int(v) % (1 << 64)) for v in integers]))
    source = tmp_path / "m.onnx"
    source.write_bytes(length_field(7, graph) + holding([]).SerializeToString())
    reference = {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(source).graph.initializer}
    np.testing.assert_array_equal(reference["i"].ravel(), integers)
    streampack.build(source, out, dtype="f16")
    assert stored(out) == cast({"f": reference["f"]}, np.float16) | contents({"i": reference["i"]})


def test_strings_metadata_and_unknown_fields_survive(tmp_path, out):
    words = helper.make_tensor("words", TensorProto.STRING, [500], [b"word%d" % n for n in range(500)])
    model = holding([words])
    helper.set_model_props(model, {"license": "none"})
    model.graph.node[0].MergeFromString(length_field(99, b"from a later ONNX"))
    source = save_model(tmp_path / "m.onnx", model)
    streampack.build(source, out, target="onnx")
    assert (out / "model.onnx").read_bytes() == source.read_bytes()
    assert "'words'" in streampack.build(source, out, weights_only=True).notes[0]


def test_weights_in_constant_nodes_are_tensors_and_shapes_are_not(tmp_path, out):
    constants = {
        "w": random(0, 40, 40),
        "bias": random(1, 4),
        "shape": np.array([-1]),
        "half": np.float32(0.5),
    }
    nodes = [
        helper.make_node("Constant", [], [n], value=numpy_helper.from_array(np.asarray(v)))
        for n, v in constants.items()
    ]
    source = save_model(tmp_path / "m.onnx", make_model([*nodes, helper.make_node("Identity", ["w"], ["y"])]))
    streampack.build(source, out, weights_only=True)
    assert stored(out) == contents({name: constants[name] for name in ("w", "bias")})


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(mlp(layers(3)), path, save_as_external_data=True, location="m.bin")
    return path


def set_entry(path, key, text):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == key).value = text
    save_model(path, model)


def test_external_data_in_one_file_or_many(external, out):
    streampack.build(external, out)
    assert stored(out) == contents(layers(3))
    onnx.save(mlp(layers(4)), external, save_as_external_data=True, all_tensors_to_one_file=False)
    streampack.build(external.parent, out, incremental=True)
    assert stored(out) == contents(layers(4))


@pytest.mark.parametrize("location", ["./sub/m.bin", "sub\\m.bin"])
def test_external_data_in_a_subfolder(external, out, location):
    (external.parent / "sub").mkdir()
    external.with_name("m.bin").rename(external.parent / "sub" / "m.bin")
    set_entry(external, "location", location)
    streampack.build(external, out)
    assert stored(out) == contents(layers(3))


@pytest.mark.parametrize("name", ["w:0.bin", "a\\b"])
def test_external_data_with_a_name_that_windows_would_split(external, out, name):
    external.with_name("m.bin").rename(external.parent / name)
    set_entry(external, "location", name)
    streampack.build(external, out)
    assert stored(out) == contents(layers(3))


def test_external_data_in_the_hugging_face_cache(tmp_path, external, out):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(external.parent.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")
    streampack.build(external, out)
    assert stored(out) == contents(layers(3))


def test_an_output_is_a_source_too(tmp_path, external, out):
    streampack.build(external, tmp_path / "first", target="onnx", dtype="f16")
    streampack.build(tmp_path / "first" / "model.onnx", out, target="onnx")
    x = random(9, 1, 40)
    np.testing.assert_array_equal(run(out / "model.onnx", x=x), run(tmp_path / "first" / "model.onnx", x=x))


def link_outside(path):
    path.with_name("m.bin").rename(path.parent.parent / "private")
    path.with_name("m.bin").symlink_to("../private")


BAD_EXTERNAL = {
    "missing": (r"m\.bin is missing \(the external data of 'w0'", lambda p: p.with_name("m.bin").unlink()),
    "short": ("'w2' ends at byte 19200, outside", lambda p: p.with_name("m.bin").write_bytes(bytes(19199))),
    "pointer": (
        "Git LFS",
        lambda p: p.with_name("m.bin").write_text("version https://git-lfs.github.com/spec/v1"),
    ),
    "offset": ("outside the file", lambda p: set_entry(p, "offset", str(1 << 40))),
    "negative offset": ("malformed", lambda p: set_entry(p, "offset", "-4")),
    "length": ("has the length 8", lambda p: set_entry(p, "length", "8")),
    "parent": ("escapes", lambda p: set_entry(p, "location", "../model/m.bin")),
    "windows parent": ("escapes", lambda p: set_entry(p, "location", "..\\model\\m.bin")),
    "absolute": ("escapes", lambda p: set_entry(p, "location", str(p.with_name("m.bin")))),
    "no location": ("names no file", lambda p: set_entry(p, "location", "")),
    "link": ("escapes the model's folder through a link", link_outside),
}


@pytest.mark.parametrize("case", BAD_EXTERNAL)
def test_bad_external_data_is_named_and_the_output_stays(external, out, case):
    streampack.build(external, out)
    before = files(out)
    cause, damage = BAD_EXTERNAL[case]
    damage(external)
    with pytest.raises(streampack.SourceError, match=cause):
        streampack.build(external, out, incremental=True)
    assert files(out) == before


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (
            holding([TensorProto(name="w", data_type=1, dims=[3], float_data=[1])]),
            "holds 1 values .* needs 3",
        ),
        (holding([TensorProto(name="w", data_type=1, dims=[3])]), "holds 0 values"),
        (holding([TensorProto(name="w", data_type=1, dims=[3], raw_data=bytes(8))]), "holds 8 bytes"),
        (holding([TensorProto(name="w", data_type=99)]), "data type 99"),
        (holding([TensorProto(name="w", data_type=1, dims=[-1])]), "impossible shape"),
        (
            holding([numpy_helper.from_array(random(n, 2), "w") for n in range(2)]),
            "two initializers named 'w'",
        ),
        (make_model([helper.make_node("Relu", ["lost"], ["y"])]), "nothing defines the value 'lost'"),
        (make_model([]), "nothing defines the value 'y'"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_malformed_model_is_refused(tmp_path, model, cause):
    with pytest.raises(streampack.SourceError, match=cause):
        streampack.inspect(save_model(tmp_path / "m.onnx", model))


def test_every_truncation_is_refused(tmp_path):
    whole = mlp(layers(2, (4, 4))).SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(streampack.SourceError, match=r"truncated|empty"):
            streampack.inspect(tmp_path / "m.onnx")


@pytest.mark.slow
def test_corruption_gives_only_our_errors(tmp_path, out):
    model = mlp(layers(2, (4, 4)), opset=11)
    model.graph.initializer.append(helper.make_tensor("typed", TensorProto.INT64, [3], [1, -2, 300]))
    model.graph.node.append(
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(random(0, 2)))
    )
    whole, generator = model.SerializeToString(), np.random.default_rng(0)
    built = 0
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[generator.integers(len(whole))] = generator.integers(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        with contextlib.suppress(streampack.StreampackError):
            streampack.inspect(tmp_path / "m.onnx")
            streampack.build(
                tmp_path / "m.onnx", out, rule=f"*={generator.choice(['f16', 'bf16'])}", dry_run=True
            )
            built += 1
    assert 0 < built < 600
