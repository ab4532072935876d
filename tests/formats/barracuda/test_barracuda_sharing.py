"""A weight that several layers read is in the .nn file once."""

import struct
from itertools import pairwise
from math import prod

import numpy as np
import pytest
import tensorflow as tf
from barracuda_evaluator import load
from lowering_cases import check_frozen, check_onnx, with_inputs
from onnx import TensorProto, helper
from support import random, save_model

import streampack
from streampack import ConversionError
from streampack.formats.barracuda import writer

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("no_waiting")]
node = helper.make_node
NAMES = ["x", "a", "b", "c", "y"]


def datasets_of(path):
    """For each layer, the count, offset and length of its datasets, as the file spells them."""
    content, start, layers = path.read_bytes(), 0, []
    for layer in load(path)[0].layers:
        layers.append([])
        for dataset in layer.datasets:
            head = (
                struct.pack("<i", len(dataset.name))
                + dataset.name.encode()
                + struct.pack("<9i", 8, *dataset.shape)
            )
            start = content.index(head, start) + len(head)
            offset, _, length = struct.unpack_from("<qii", content, start)
            layers[-1].append((prod(dataset.shape), offset, length))
    return layers


def stored_count(path):
    """The numbers in the file. Checks what Barracuda's loader and its GPU workers count on."""
    layers, end = [layer for layer in datasets_of(path) if layer], 0
    for offset, length in sorted(
        (offset, length) for layer in layers for _, offset, length in layer if length
    ):
        assert offset == end
        end += length
    for layer in layers:
        assert max(offset + count for count, offset, _ in layer) == max(
            offset + length for _, offset, length in layer
        )
    return end


def chain(op, shape, x_shape, **attributes):
    """Four layers with one weight, each with its own bias."""
    weights = {"w": random(0, *shape) / np.float32(prod(shape[1:]) ** 0.5)}
    nodes = []
    for index, (old, new) in enumerate(pairwise(NAMES)):
        weights[f"bias{index}"] = random(index + 1, x_shape[1])
        nodes += [
            node(op, [old, "w", f"bias{index}"], [f"{new}0"], **attributes),
            node("Tanh", [f"{new}0"], [new]),
        ]
    feeds = {"x": random(9, *x_shape)}
    return with_inputs(nodes, weights, feeds), feeds


CHAINS = {
    "dense": (("Gemm", (40, 40), (3, 40)), {}, 1600),
    "small dense": (("Gemm", (16, 16), (3, 16)), {"transB": 1}, 256),
    "plain": (("Conv", (16, 16, 3, 3), (2, 16, 5, 6)), {"pads": [1] * 4}, 2304),
    "1-D": (("Conv", (24, 24, 3), (2, 24, 12)), {}, 1728),
    "depthwise": (("Conv", (16, 1, 3, 3), (2, 16, 5, 6)), {"pads": [1] * 4, "group": 16}, 144),
    "grouped": (("Conv", (16, 8, 3, 3), (2, 16, 5, 6)), {"pads": [1] * 4, "group": 2}, 1152),
    "dilated": (("Conv", (16, 16, 3, 3), (2, 16, 5, 6)), {"pads": [2] * 4, "dilations": [2, 2]}, 6400),
    "transposed": (("ConvTranspose", (16, 16, 3, 3), (2, 16, 2, 3)), {}, 2304),
}


@pytest.mark.parametrize("options", [{}, {"dtype": "f16", "obfuscate": "key"}], ids=["f32", "f16"])
@pytest.mark.parametrize("kind", CHAINS)
def test_a_chain_of_layers(tmp_path, out, kind, options):
    given, attributes, count = CHAINS[kind]
    tolerance = 5e-3 if options else 1e-5
    check_onnx(tmp_path, *chain(*given, **attributes), tolerance=tolerance, target="barracuda", **options)
    path = out / "model.nn"
    assert stored_count(path) == count + 4 * given[2][1]
    content = path.read_bytes()

    assert streampack.verify(out, tmp_path / "m.onnx").ok
    assert options or streampack.diff(tmp_path / "m.onnx", out).equal
    streampack.compact(out)
    assert path.read_bytes() == content
    streampack.build(path, tmp_path / "again", target="barracuda")
    assert (tmp_path / "again" / "model.nn").read_bytes() == content
    assert streampack.diff(path, tmp_path / "again").equal


def test_the_layers_of_two_towers_upload_little_more_than_their_own_weights(tmp_path, out):
    def tower(x):
        for kernel in kernels:
            x = tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME"))
        return tf.reduce_mean(x, [1, 2]) @ matrix

    kernels, matrix = [random(seed, 3, 3, 16, 16) for seed in range(4)], random(5, 16, 100)
    images, shapes = [random(seed, 3, 4, 5, 16) for seed in (6, 7)], [[None, 4, 5, 16]] * 2
    report = check_frozen(
        tmp_path, lambda a, b: tower(a) - tower(b), *images, shapes=shapes, target="barracuda"
    )
    assert not report.notes
    assert stored_count(out / "model.nn") == 4 * (2304 + 2 * 16) + 1600 + 100
    for layer in filter(None, datasets_of(out / "model.nn")):
        assert max(offset + length for _, offset, length in layer) - layer[0][1] <= 2304 + 2 * 16


def test_a_table_that_is_also_a_matrix_and_an_operand(tmp_path, out):
    nodes = [
        node("Gather", ["w", "at"], ["rows"]),
        node("MatMul", ["rows", "w"], ["a"]),
        node("Add", ["a", "w"], ["y"]),
    ]
    feeds = {"at": np.arange(40)[::-1].copy()}
    check_onnx(
        tmp_path, with_inputs(nodes, {"w": (table := random(0, 40, 40))}, feeds), feeds, target="barracuda"
    )
    assert (out / "model.nn").read_bytes().count(table.tobytes()) == 1


def test_a_constant_that_is_added_at_two_ranks(tmp_path, out):
    feeds = {"x": random(1, 40, 40), "z": random(2, 2, 3, 40, 40)}
    nodes = [
        node("Add", ["x", "w"], ["y"]),
        node("Add", ["z", "w"], ["v"]),
    ]
    model = with_inputs(nodes, {"w": (table := random(0, 40, 40))}, feeds, ["y", "v"])
    check_onnx(tmp_path, model, feeds, target="barracuda")
    assert streampack.inspect(out / "model.nn").ops == {"Add": 2, "Load": 1, "Reshape": 1}
    assert (out / "model.nn").read_bytes().count(table.tobytes()) == 1


def test_two_lstms(tmp_path, out):
    weights = {"w": random(0, 1, 64, 16), "r": random(1, 1, 64, 16), "one": [1]}
    nodes, feeds = [], {"x": random(2, 5, 3, 16)}
    for old, new in (("x", "a"), ("a", "y")):
        nodes.append(node("LSTM", [old, "w", "r"], [f"{new}0"], hidden_size=16))
        nodes.append(node("Squeeze", [f"{new}0", "one"], [new]))
    check_onnx(tmp_path, with_inputs(nodes, weights, feeds), feeds, target="barracuda")
    assert 2 * 1024 < stored_count(out / "model.nn") < 3 * 1024


def test_a_nn_source_that_repeats_a_weight_is_repacked_as_it_is(tmp_path, out, monkeypatch):
    model, feeds = chain(*CHAINS["dense"][0])
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_is_repacked", lambda *_: True)
        check_onnx(tmp_path, model, feeds, target="barracuda")
    source = out / "model.nn"
    assert stored_count(source) == 4 * 1640
    streampack.build(source, tmp_path / "again", target="barracuda")
    assert (tmp_path / "again" / "model.nn").read_bytes() == source.read_bytes()
    streampack.build(source, tmp_path / "again", target="barracuda", dtype="f16")
    assert stored_count(tmp_path / "again" / "model.nn") == 4 * 1640


@pytest.mark.parametrize(("op", "shape"), [("MatMul", [1024, 1024]), ("Conv", [1024, 1024, 1, 1])])
def test_the_size_limit_counts_a_shared_weight_once(tmp_path, out, op, shape):
    def source(weights):
        names = ["x", *(f"h{index}" for index in range(519)), "y"]
        nodes = [
            node(op, [old, weights[index % len(weights)].name], [new])
            for index, (old, new) in enumerate(pairwise(names))
        ]
        return save_model(tmp_path / "m.onnx", with_inputs(nodes, weights, {"x": random(0, 1, *shape[1:])}))

    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(520 << 22)
    weights = [
        TensorProto(name=f"w{index}", data_type=1, dims=shape, data_location=1) for index in range(520)
    ]
    for index, weight in enumerate(weights):
        for key, text in {"location": "w.bin", "offset": index << 22, "length": 1 << 22}.items():
            weight.external_data.add(key=key, value=str(text))
    streampack.build(source(weights[:1]), out, target="barracuda")
    assert (out / "model.nn").stat().st_size < 7 << 20
    with pytest.raises(ConversionError, match="less than 2 GiB"):
        streampack.build(source(weights), out, target="barracuda")
