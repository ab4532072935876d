"""Writes the models that are large in tensors, in ops or in bytes, and changes them."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
from models import WIDTH, weight, write_safetensors
from onnx import TensorProto, helper

SIDE = 128  # a tensor of 64 KiB
FILES = 160


def _write_shard(path: Path, layers: range, seed: int | None) -> list[str]:
    shapes = {f"model.layers.{i // 1000}.experts.{i % 1000}.weight": (SIDE, SIDE) for i in layers}
    values = np.random.default_rng(seed).random((len(layers), SIDE, SIDE), np.float32)
    write_safetensors(path, shapes, [values])
    return list(shapes)


def write_many(path: str, tensors: str, files: str = str(FILES)) -> None:
    folder, count, weight_map = Path(path), int(files), {}
    folder.mkdir()
    for number in range(count):
        name = f"model-{number + 1:05}-of-{count:05}.safetensors"
        layers = range(number * int(tensors) // count, (number + 1) * int(tensors) // count)
        weight_map |= dict.fromkeys(_write_shard(folder / name, layers, number), name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_few(path: str, tensors: str) -> None:
    """The bytes of so many small tensors, in 128 large ones."""
    Path(path).mkdir()
    shape = int(tensors) * SIDE // 128, SIDE
    values = (np.random.default_rng(index).random(shape, np.float32) for index in range(128))
    write_safetensors(Path(path, "model.safetensors"), {f"w{index}": shape for index in range(128)}, values)


def change_shard(path: str) -> None:
    """New values for each of its tensors."""
    with open(path, "r+b") as file:
        start = file.seek(8 + int.from_bytes(file.read(8), "little"))
        file.write(np.random.default_rng().random((os.path.getsize(path) - start) // 4, np.float32))
        file.flush()
        os.fsync(file.fileno())


def write_graph(path: str, ops: str) -> None:
    """Residual blocks of four ops. Each has a weight of 64 KiB, in one of FILES data files."""
    folder, blocks = Path(path), int(ops) // 4
    folder.mkdir()
    nodes, weights = [], []
    for number in range(FILES):
        indexes = range(number * blocks // FILES, (number + 1) * blocks // FILES)
        values = np.random.default_rng(number).random((len(indexes), SIDE, SIDE), np.float32)
        values.tofile(folder / f"weights{number}")
        for row, i in enumerate(indexes):
            tensor = TensorProto(
                name=f"w{i}", dims=[SIDE, SIDE], data_type=TensorProto.FLOAT, data_location="EXTERNAL"
            )
            place = {
                "location": f"weights{number}",
                "offset": row * values[0].nbytes,
                "length": values[0].nbytes,
            }
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            weights.append(tensor)
            nodes += [
                helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"a{i}"], f"block{i}/product"),
                helper.make_node("Relu", [f"a{i}"], [f"b{i}"], f"block{i}/activation"),
                helper.make_node("Add", [f"b{i}", f"x{i}"], [f"c{i}"], f"block{i}/residual"),
                helper.make_node("Softmax", [f"c{i}"], [f"x{i + 1}"], f"block{i}/softmax", axis=-1),
            ]
    first, last = (helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [1, SIDE]) for i in (0, blocks))
    graph = helper.make_graph(nodes, "blocks", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    onnx.checker.check_model(folder / "model.onnx")


def change_weights(path: str) -> None:
    with open(path, "r+b") as file:
        file.write(np.random.default_rng().random(os.path.getsize(path) // 4, np.float32))
        file.flush()
        os.fsync(file.fileno())


def write_layers(path: str, count: str) -> None:
    """Like the 2 GiB model. Each tensor is one weight plus a number, which is quicker than drawing it."""
    base, layers = weight(0), range(int(count))
    write_safetensors(Path(path), {f"w{i}": (WIDTH, WIDTH) for i in layers}, (base + i for i in layers))


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
