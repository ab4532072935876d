"""Writes the benchmark's source models a tensor at a time, and edits them in place."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 2048
TENSORS = 128
TENSOR_BYTES = WIDTH * WIDTH * 4
SHARDS = 8
# Protobuf stops at 2 GiB, so the model with inline weights is a little smaller: 1.9 GB.
INLINE_TENSORS = 114
HUGE_TENSORS = 256
EMBEDDED_TENSORS = 180
CONVOLUTIONS, CHANNELS = 92, 672


def weight(index: int) -> np.ndarray:
    return np.random.default_rng(index).standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)


def write_safetensors(
    path: Path, shapes: dict[str, tuple[int, ...]], blocks: Iterable[np.ndarray], dtype: str = "F32"
) -> None:
    header, offset = {}, 0
    for name, shape in shapes.items():
        size = prod(shape) * {"F32": 4, "BF16": 2}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset := offset + size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(blocks)


def write_layers(path: Path, layers: range) -> None:
    write_safetensors(path, {f"w{index}": (WIDTH, WIDTH) for index in layers}, map(weight, layers))


def write_sharded(folder: Path) -> None:
    folder.mkdir()
    weight_map = {}
    for shard in range(SHARDS):
        name = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        layers = range(shard * TENSORS // SHARDS, (shard + 1) * TENSORS // SHARDS)
        write_layers(folder / name, layers)
        weight_map.update({f"w{index}": name for index in layers})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_onnx(path: Path, weights: list[TensorProto]) -> None:
    nodes = [
        helper.make_node("MatMul", [f"x{i}", w.name], [f"x{i + 1}"], f"m{i}") for i, w in enumerate(weights)
    ]
    first = helper.make_tensor_value_info("x0", TensorProto.FLOAT, [1, weights[0].dims[0]])
    last = helper.make_tensor_value_info(f"x{len(weights)}", TensorProto.FLOAT, [1, WIDTH])
    graph = helper.make_graph(nodes, "layers", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def external(name: str, rows: int, location: str, offset: int) -> TensorProto:
    tensor = TensorProto(name=name, dims=[rows, WIDTH], data_type=TensorProto.FLOAT, data_location="EXTERNAL")
    for key, value in {"location": location, "offset": offset, "length": rows * WIDTH * 4}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def write_headline(folder: Path) -> None:
    write_layers(folder / "model.safetensors", range(TENSORS))
    shutil.copy(folder / "model.safetensors", folder / "edited.safetensors")
    with (folder / "model.onnx.data").open("wb") as file:
        for index in range(TENSORS):
            file.write(weight(index))
    layers = [external(f"w{i}", WIDTH, "model.onnx.data", i * TENSOR_BYTES) for i in range(TENSORS)]
    write_onnx(folder / "model.onnx", layers)


def write_all(folder: Path) -> None:
    write_headline(folder)
    write_sharded(folder / "sharded")
    write_onnx(
        folder / "inline.onnx", [numpy_helper.from_array(weight(i), f"w{i}") for i in range(INLINE_TENSORS)]
    )
    huge = folder / "huge.safetensors"
    write_safetensors(huge, {"w": (HUGE_TENSORS * WIDTH, WIDTH)}, map(weight, range(HUGE_TENSORS)))
    header = huge.stat().st_size - HUGE_TENSORS * TENSOR_BYTES
    write_onnx(folder / "huge.onnx", [external("w", HUGE_TENSORS * WIDTH, huge.name, header)])


def write_transposed(folder: Path) -> None:
    import torch

    weights = [torch.from_numpy(weight(index)) for index in range(TENSORS)]
    torch.save({"w": torch.cat(weights).reshape(16384, -1).T}, folder / "transposed.pt")


def write_checkpoints(folder: Path) -> None:
    import torch
    import zarr

    write_layers(folder / "model.safetensors", range(TENSORS))
    weights = {f"w{index}": torch.from_numpy(weight(index)) for index in range(TENSORS)}
    torch.save(weights, folder / "model.pt")
    write_transposed(folder)
    group = zarr.open_group(folder / "model.zarr", mode="w")
    for name, tensor in weights.items():
        group.create_array(name, data=tensor.numpy())
    shutil.copytree(folder / "model.zarr", folder / "edited.zarr")


def write_graphdef(path: Path) -> None:
    """Convolutions with batch norms, so that every large weight is transposed and scaled."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [1, 8, 8, CHANNELS], "x")
        for index in range(CONVOLUTIONS):
            numbers = weight(index).ravel()
            kernel = numbers[: 9 * CHANNELS**2].reshape(3, 3, CHANNELS, CHANNELS)
            scale, offset, mean, variance = 1 + numbers[-4 * CHANNELS :].reshape(4, -1)
            x = tf.nn.conv2d(x, kernel, 1, "SAME")
            x = tf.nn.relu(tf.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0])
        tf.identity(x, "y")
    path.write_bytes(graph.as_graph_def().SerializeToString())


def write_sloika(path: Path) -> None:
    """Five GRUs of 20 MB each."""
    import pickle
    from types import SimpleNamespace as Layer

    size, generator = 916, np.random.default_rng(0)

    def layer(**shapes: tuple[int, ...]) -> Layer:
        arrays = {name: generator.standard_normal(shape, np.float32) / 30 for name, shape in shapes.items()}
        return Layer(**{name: Layer(container=Layer(storage=[array])) for name, array in arrays.items()})

    first, last = layer(W=(size, 1, 19), b=(size,)), layer(W=(40, size), b=(40,))
    first.stride = 2
    grus = [layer(iW=(3 * size, size), sW=(3 * size, size), b=(3 * size,)) for _ in range(5)]
    middle = [gru if index % 2 else Layer(sublayers=[gru]) for index, gru in enumerate(grus)]
    path.write_bytes(pickle.dumps(Layer(sublayers=[first, *middle, last], version=2), 4))


def write_embedded(folder: Path) -> None:
    """10 MB and 3 GB, each with what checksum.c has to print."""
    from safetensors.numpy import save_file

    def checksum(array: np.ndarray) -> int:
        return sum(map(int, array.view(np.uint32).ravel()[[0, array.size // 2, -1]]))

    small = {f"w{index}": weight(index)[:500, :500].copy() for index in range(10)}
    save_file(small, folder / "small.safetensors")
    (folder / "small.sum").write_text(f"{sum(map(checksum, small.values()))}\n")
    write_layers(folder / "large.safetensors", range(EMBEDDED_TENSORS))
    (folder / "large.sum").write_text(f"{sum(checksum(weight(i)) for i in range(EMBEDDED_TENSORS))}\n")


def edit(path: Path) -> None:
    """Change one value of one tensor, where no sample shows it: the slowest case for a rebuild."""
    with path.open("r+b") as file:
        file.seek(-TENSOR_BYTES * 9 // 4, os.SEEK_END)
        file.write(np.random.default_rng().random(1, np.float32))
        file.flush()
        os.fsync(file.fileno())
    print(time.monotonic())


def save(path: Path) -> None:
    """The same change, as a trainer saves it: the whole file, by the library, without a sync."""
    from safetensors.numpy import load_file, save_file

    tensors = load_file(path)
    tensors["w125"][WIDTH * 3 // 4, 0] = np.random.default_rng().random()
    save_file(tensors, path)
    print(time.monotonic(), flush=True)
    os._exit(0)  # a trainer would not free its weights now


def edit_zarr(path: Path) -> None:
    import zarr

    zarr.open_array(path / "w125", mode="r+")[WIDTH * 3 // 4, 0] = np.random.default_rng().random()


if __name__ == "__main__":
    commands = {
        "write": write_all,
        "write-headline": write_headline,
        "write-transposed": write_transposed,
        "write-checkpoints": write_checkpoints,
        "write-graphdef": write_graphdef,
        "write-sloika": write_sloika,
        "write-embedded": write_embedded,
        "edit": edit,
        "edit-zarr": edit_zarr,
        "save": save,
    }
    commands[sys.argv[1]](Path(sys.argv[2]))
