"""How much of the generated C an edit to the model rewrites."""

import re
from collections import Counter
from difflib import unified_diff
from random import Random

import numpy as np
import onnx
import pytest
from inference import compile_inference, infer
from onnx.helper import make_node as node
from real_models import ONNX_MODELS
from support import files, layers, make_model, mlp, random, run, save_model
from toolchain import read_from_c

import streampack
from streampack.formats.c.cutting import LARGEST_SHARD, cut

MINILM = ONNX_MODELS["MiniLM"]


def renumber(model):
    """Give every op and every inner value a name from its position, as exporters do."""
    kept, names = {output.name for output in model.graph.output}, {}
    for index, op in enumerate(model.graph.node):
        op.name = f"/block.{index // 7}/{op.op_type}_{index}"
        op.input[:] = [names.get(name, name) for name in op.input]
        names |= {
            name: f"{index}_{number}" for number, name in enumerate(op.output) if name and name not in kept
        }
        op.output[:] = [names.get(name, name) for name in op.output]
    return model


def check_op_shards(model, out, positions):
    """Returns the number of shards, the largest one's size, and how many each insertion wrote."""

    def written():
        report = streampack.build(save_model(out.with_name("m.onnx"), renumber(model)), out, incremental=True)
        return sum(name.startswith("op_") for name in report.files_written)

    count, rewritten = written(), []
    largest = max(path.stat().st_size for path in out.glob("op_*.c"))
    assert count >= 4 and largest <= 64_000
    for position in (int(share * (len(model.graph.node) - 1)) for share in positions):
        before = model.graph.node[position].output[0]
        for later in model.graph.node[position + 1 :]:
            later.input[:] = ["inserted" if name == before else name for name in later.input]
        model.graph.node.insert(position + 1, node("Identity", [before], ["inserted"]))
        rewritten.append(written())
    assert 1 <= min(rewritten) <= max(rewritten) <= 3
    return count, largest, rewritten


@pytest.mark.slow
def test_twenty_thousand_ops_of_one_block(out):
    block = [("Tanh", {}), ("LeakyRelu", {"alpha": 0.1}), ("Softmax", {"axis": -1}), ("Neg", {}), ("Abs", {})]
    names = ["x", *map(str, range(19_999)), "y"]
    nodes = [node(block[i % 5][0], [names[i]], [names[i + 1]], **block[i % 5][1]) for i in range(20_000)]
    print(check_op_shards(make_model(nodes), out, [0.4, 0, 0.9]))


def test_the_ops_of_minilm(download, out, remove_large_files):
    print(check_op_shards(onnx.load(download(*MINILM[:2])), out, [0.5, 0.1, 0.8]))


@pytest.mark.parametrize("pattern", [1, 3, 12, 70, 300, "random", "mostly one op"])
def test_an_insertion_makes_at_most_three_new_shards(pattern):
    generator = Random(0)
    kinds = [generator.randbytes(generator.randrange(6, 30)) for _ in range(200)]
    if isinstance(pattern, int):
        ops = (generator.choices(kinds, k=pattern) * 2000)[:2000]
    else:
        ops = generator.choices(kinds[:4], [1, 1, 1, 1 if pattern == "random" else 300], k=2000)

    def shards():
        sizes = [2 * len(op) + 30 for op in ops]
        parts = cut(ops, sizes)
        assert [op for part in parts for op in ops[part]] == ops
        assert len(parts) >= 4 and max(sum(sizes[part]) for part in parts) <= LARGEST_SHARD
        return Counter(b"".join(ops[part]) for part in parts)

    before = shards()
    for _ in range(30):
        ops.insert(generator.randrange(len(ops) + 1), generator.choice(generator.choice([kinds, ops])))
        after = shards()
        assert 1 <= (after - before).total() <= 3
        before = after


def test_an_op_that_is_larger_than_a_shard(tmp_path, out, need_tool):
    need_tool("cc")
    model = make_model([node("Forest", ["x"], ["y"], cuts=random(0, 30_000).tolist())])
    streampack.build(save_model(tmp_path / "m.onnx", model), out)
    assert max(path.stat().st_size for path in out.glob("op_*.c")) <= 64_000
    assert onnx.ModelProto.FromString(bytes.fromhex(read_from_c(out)["graph"])).graph.node == model.graph.node


def test_each_op_has_a_comment(tmp_path, out, need_tool):
    need_tool("cc")
    names = {
        "head": "Relu head",
        "/encoder/layer.3/act/Relu_12": "Relu /encoder/layer.#/act/Relu",
        "Relu_812": "Relu",
        "17": "Relu",
        "": "Relu",
        "*/\n#error /* é??/": "Relu _/_#error /_ ____/",
        "x" * 5000: "Relu " + "x" * 115,
    }
    model = make_model([node("Relu", ["x"], [f"y{i}" if i else "y"], name) for i, name in enumerate(names)])

    def comments(**options):
        streampack.build(save_model(tmp_path / "m.onnx", model), out, **options)
        (shard,) = out.glob("op_*.c")
        return re.findall(r"^    /\* (.*) \*/$", shard.read_text(), re.MULTILINE)

    assert comments(obfuscate="key") == ["Relu"] * len(names)
    assert comments() == list(names.values())
    assert onnx.ModelProto.FromString(bytes.fromhex(read_from_c(out)["graph"])).graph.node == model.graph.node


def change_a_weight(model, name, out, **options):
    """Returns the number of lines that were removed or added in the files that stay."""

    def texts():
        streampack.build(save_model(out.with_name("m.onnx"), model), out, incremental=True, **options)
        paths = (path for path in out.iterdir() if path.suffix in (".c", ".h", ".mk", ".txt"))
        return {path.name: path.read_text().splitlines() for path in paths}

    before = texts()
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.raw_data = (onnx.numpy_helper.to_array(tensor) + random(1, *tensor.dims) / 50).tobytes()
    after = texts()
    shards = {name for name in after if after[name] != before.get(name)}
    shards.remove("model_index.c")
    assert 1 <= len(shards) <= 2 and all("tensor" in name for name in shards)
    assert len(before.keys() - after.keys()) <= 2 and len(after["model_index.c"]) < 100
    differences = (unified_diff(before[name], after[name], n=0) for name in before.keys() & after.keys())
    return sum(line[0] in "+-" for lines in differences for line in list(lines)[2:])


@pytest.mark.parametrize("stable_names", [False, True])
def test_a_changed_weight_is_a_small_diff(out, stable_names):
    model = mlp(layers(100))
    for name in ("w0", "w50", "w99", "w50", "w51"):
        assert change_a_weight(model, name, out, stable_names=stable_names) < 40
    assert len(files(out)) < 30


@pytest.mark.parametrize("stable_names", [False, True])
def test_a_changed_weight_in_minilm(download, out, runtime, remove_large_files, stable_names):
    model, feeds = onnx.load(source := download(*MINILM[:2])), MINILM[2]
    name = next(tensor.name for tensor in model.graph.initializer if "MatMul" in tensor.name)
    print(lines := change_a_weight(model, name, out, stable_names=stable_names))
    assert lines < 40
    found = infer(compile_inference(out, runtime)[1], out, "last_hidden_state", feeds)
    np.testing.assert_array_equal(found, run(out.with_name("m.onnx"), **feeds)[0].ravel())
    assert not np.allclose(found, run(source, **feeds)[0].ravel(), atol=1e-3)
