"""MACE's own files as a source."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from mace_evaluator import DTYPES, arguments, error, evaluate, load, weights
from support import contents, random, stored

import streampack
from streampack import SourceError, UsageError
from streampack.formats.mace.mace_pb2 import MultiNet, Net


def without_places(path):
    nets = MultiNet.FromString(path.read_bytes())
    for net in nets.net_def:
        net.data_offset = net.data_size = 0
        for tensor in net.tensors:
            tensor.offset = 0
    return nets


def test_samples_are_repacked_with_their_graphs_unchanged(samples, tmp_path):
    for number, path in enumerate(sorted((samples / "mace").glob("*/mace_*.pb"))):
        streampack.build(path, out := tmp_path / str(number), target="mace")
        assert without_places(out / "model.pb") == without_places(path)
        assert contents(load(out / "model.pb")[1]) == contents(load(path)[1]) == stored(out)
        assert streampack.verify(out, path).ok
        assert streampack.diff(path, out / "model.pb").equal
        assert streampack.inspect(path).ops == streampack.inspect(out).ops


def inline(arrays):
    net = Net(
        op=[{"type": "Identity", "input": ["x"], "output": ["y"]}],
        input_info=[{"name": "x"}],
        output_info=[{"name": "y"}],
    )
    for kind, array in arrays.items():
        tensor = net.tensors.add(name=f"t{kind}", dims=array.shape, data_type=kind)
        (tensor.float_data if array.dtype.kind == "f" else tensor.int32_data).extend(array.flat)
    return net


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("size", [3, 3000])
def test_inline_tensors_of_every_type(tmp_path, out, is_bare, size):
    floats = random(0, 2, size)
    arrays = {
        kind: floats if kind in (1, 3, 5, 6) else (floats * 30).astype(int).astype(dtype)
        for kind, dtype in DTYPES.items()
    }
    net = inline(arrays)
    (tmp_path / "m.pb").write_bytes((net if is_bare else MultiNet(net_def=[net])).SerializeToString())
    streampack.build(tmp_path / "m.pb", out, target="mace")
    written, found = load(out / "model.pb")
    assert contents(found) == contents(
        {f"t{kind}": array.astype(DTYPES[kind]) for kind, array in arrays.items()}
    )
    assert [tensor.data_type for tensor in written.tensors] == list(DTYPES)
    assert (written.op, arguments(written)) == (net.op, {"runtime_type": 0})


def test_bfloat16_is_rounded_unless_told_to_truncate(tmp_path, out):
    floats = random(0, 999)
    (tmp_path / "m.pb").write_bytes(inline({6: floats}).SerializeToString())
    for truncates in (True, False):
        streampack.build(tmp_path / "m.pb", out, target="mace", truncate_bf16=truncates, incremental=True)
        expected = (
            floats.view(np.uint16)[1::2] if truncates else floats.astype(ml_dtypes.bfloat16).view(np.uint16)
        )
        assert np.array_equal(load(out / "model.pb")[1]["t6"].view(np.uint16), expected)


@pytest.mark.parametrize(("dtype", "number", "of_input"), [("f16", 3, 1), ("bf16", 6, 6)])
def test_narrowing_also_retypes_the_ops(samples, out, dtype, number, of_input):
    folder = samples / "mace" / "tf_cnn"
    streampack.build(
        folder / "mace_cpu.pb", out, target="mace", dtype=dtype, rule=["*=f16"] * (dtype == "f16")
    )
    net, _ = load(out / "model.pb")
    assert {
        net.data_type,
        *(tensor.data_type for tensor in net.tensors),
        *(arguments(op)["T"] for op in net.op),
    } == {number}
    assert net.input_info[0].data_type == of_input
    found = evaluate(out / "model.pb", {"input": np.load(folder / "input.npy")})
    assert error(*found, np.load(folder / "expected.npy")) < 3e-2


def test_two_nets_with_their_own_sections(samples, tmp_path, out):
    parts = [samples / "mace" / name / "mace_cpu.pb" for name in ("tf_cnn", "tf_quant")]
    nets, data = (
        MultiNet(net_def=[load(path)[0] for path in parts]),
        [path.with_suffix(".data").read_bytes() for path in parts],
    )
    nets.net_def[1].data_offset = len(data[0])
    (tmp_path / "m.pb").write_bytes(nets.SerializeToString())
    (tmp_path / "m.data").write_bytes(b"".join(data))
    streampack.build(tmp_path / "m.pb", out, target="mace")
    for net, path in zip(MultiNet.FromString((out / "model.pb").read_bytes()).net_def, parts, strict=True):
        assert contents(weights(net, (out / "model.data").read_bytes())) == contents(load(path)[1])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("mace_cpu.pb", {"winograd": 2}, "keeps its graph"),
        ("mace_cpu.pb", {"runtime": "gpu"}, "keeps its graph"),
        ("mace_cpu.pb", {"dtype": "uint8"}, "keeps its graph"),
        ("mace_cpu.pb", {"output_node": "Add"}, "cannot cut"),
        ("mace_cpu.pb", {"target": "onnx"}, "only goes to --target mace"),
        ("mace_dsp.pb", {"dtype": "f16"}, "is quantized"),
    ],
)
def test_what_would_change_the_graph_is_refused(samples, out, name, options, cause):
    with pytest.raises(UsageError, match=cause):
        streampack.build(samples / "mace" / "tf_quant" / name, out, **{"target": "mace"} | options)


def test_the_schema_of_2018_is_refused_by_name(samples):
    for path in (samples / "mace" / "tf_2018").glob("mace2018*.pb"):
        with pytest.raises(SourceError, match="MACE model of 2018"):
            streampack.inspect(path)


def test_damage_gives_only_our_errors(samples, tmp_path, out):
    source, whole = tmp_path / "m.pb", samples / "mace" / "tf_cnn" / "mace_cpu.pb"
    source.write_bytes(content := whole.read_bytes())
    with pytest.raises(SourceError, match=r"m\.data"):
        streampack.inspect(source)
    source.with_suffix(".data").write_bytes(whole.with_suffix(".data").read_bytes()[:-1])
    with pytest.raises(SourceError, match="truncated or belongs to another model"):
        streampack.inspect(source)
    shutil.copyfile(whole.with_suffix(".data"), source.with_suffix(".data"))
    source.write_bytes(content[:1000])
    with pytest.raises(SourceError, match="not a valid MACE model"):
        streampack.inspect(source)
    generator, refused = np.random.default_rng(0), 0
    for _ in range(150):
        damaged = bytearray(content)
        damaged[generator.integers(len(content))] = generator.integers(256)
        source.write_bytes(damaged)
        try:
            streampack.build(source, out, target="mace", dtype="f16", obfuscate="key", text_dump=True)
        except streampack.StreampackError:
            refused += 1
    assert refused > 30
