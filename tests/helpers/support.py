"""Making models, running the command, and looking at what it wrote."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

import streampack

ROOT = Path(__file__).resolve().parents[2]
FLOAT = onnx.TensorProto.FLOAT
GIT_FILES = ".gitattributes", ".gitignore"
COMMAND = [sys.executable, "-m", "streampack"]
onnxruntime.set_default_logger_severity(3)


def heed_ctrl_c():
    """For `preexec_fn`: a shell ignores SIGINT for what it runs in the background."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def cli(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layers(count, shape=(40, 40)):
    return {f"w{index}": random(index, *shape) for index in range(count)}


def save(path, tensors):
    save_file(tensors, path)
    return path


def save_shards(folder, shards, index=True):
    folder.mkdir(exist_ok=True)
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save(folder / name, tensors)
        weight_map.update(dict.fromkeys(tensors, name))
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def value(name, shape=None, dtype=FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def initializers(tensors):
    return [numpy_helper.from_array(np.asarray(array), name) for name, array in tensors.items()]


def make_model(nodes, weights=(), inputs=None, outputs=None, opset=17, ir_version=8, **fields):
    weights = initializers(weights) if isinstance(weights, dict) else weights
    inputs = [value("x")] if inputs is None else inputs
    graph = helper.make_graph(nodes, "test", inputs, [value("y")] if outputs is None else outputs, weights)
    fields.setdefault("opset_imports", [helper.make_opsetid("", opset)])
    return helper.make_model(graph, ir_version=ir_version, **fields)


def mlp(weights, **fields):
    names = ["x", *(f"h{index}" for index in range(len(weights) - 1)), "y"]
    nodes = [helper.make_node("MatMul", [names[i], name], [names[i + 1]]) for i, name in enumerate(weights)]
    return make_model(nodes, weights, **fields)


def save_model(path, model):
    path.write_bytes(model.SerializeToString())
    return path


def run(path, **feeds):
    return onnxruntime.InferenceSession(str(path)).run(None, feeds)


def rounded(array, dtype=np.float16):
    return array.astype(dtype).astype(array.dtype)


def contents(arrays):
    """Comparable bit for bit, NaNs included."""
    return {name: (array.dtype.name, array.shape, array.tobytes()) for name, array in arrays.items()}


def stored(folder):
    with streampack.open(folder) as pack:
        return contents(pack)


def cast(tensors, dtype):
    return contents({name: array.astype(dtype) for name, array in tensors.items()})


def files(folder):
    """Without those for git, which are no part of a build."""
    return {
        path.name: path.read_bytes()
        for path in folder.iterdir()
        if path.is_file() and path.name not in GIT_FILES
    }


def data_file(folder):
    (path,) = Path(folder).glob("*.data")
    return path


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))
