"""The small sources that a release is recorded with. Only the recorder imports this."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import safetensors.numpy
import sloika_models
import tensorflow as tf
import torch
import zarr
from onnx import helper
from support import make_model, random, save_model, save_shards, value

import streampack

RANGES = "input@@-4,4\nrelu@@0,6.5\nrelu2@@0,9\npool@@0,5\nlogits@@-7.5,8\n"

# Each line prints a variable that docs/templates.md promises, without relying on its Python type.
_COMMON = {name: f"{{{{ {name} }}}}" for name in ("tag", "TAG", "embed", "align", "banner")}
_MODEL = {
    "data_file": "{{ data_file }}",
    "data_size": "{{ data_size }}",
    "mark": "{{ mark | c_string }}",
    "marks": "{% for shard, mark in marks.items() %}{{ shard }} {{ mark | c_string }}; {% endfor %}",
    "source_checksum": "{{ source_checksum }}",
    "tensors": "{% for name, shard, row in tensors %}{{ name | c_string }} {{ shard }} {{ row }}; "
    "{% endfor %}",
    "scales": "{% for index, axis in scales %}{{ index }} {{ axis }}; {% endfor %}",
    "by_name": "{{ by_name | join(' ') }}",
    "tensor_shards": "{% for shard, size in tensor_shards.items() %}{{ shard }} {{ size }}; {% endfor %}",
    "op_shards": "{{ op_shards | join(' ') }}",
    "wiring": "{{ wiring | map('length') | join(' ') }} {{ wiring[0][:16] | c_string }}",
    "steps": "{{ steps | join(' ') }}",
    "graph_size": "{{ graph_size }}",
    "sources": "{{ sources | join(' ') }}",
    "dtypes": "{% for dtype in dtypes %}{{ dtype.name }} {{ dtype.bits }} {{ dtype.onnx }}; {% endfor %}",
}
_FILTERS = {
    "c_string": "{{ 'a \"b\" é??/' | c_string }}",
    "c_lines": "{{ mark | c_lines | replace('\\n', ' ') }}",
    "c_numbers": "{{ steps | c_numbers | replace('\\n', ' ') }}",
    "zip": "{% for index, step in by_name | zip(steps) %}{{ index }} {{ step }}; {% endfor %}",
}
_TENSOR = {
    "shard": "{{ shard }}",
    "size": "{{ size }}",
    "extents": "{% for e in extents %}{{ e.dtype }} {{ e.shape | join('x') }} {{ e.key }} {{ e.length }} "
    "{{ e.offset }} {{ e.position }}; {% endfor %}",
}
_OP = {
    "shard": "{{ shard }}",
    "blocks": "{{ blocks | map('length') | join(' ') }} {{ blocks[0][:16] | c_string }}",
}


def _printing(template, variables):
    # Jinja2 would drop a line break that follows a block, so a bar ends each line.
    return "".join(f"@ {template} {name} = {text}|\n" for name, text in variables.items())


def _write_templates(folder):
    indexes = ("model.h", "model_ort.h", "CMakeLists.txt", "model.mk")
    texts = {
        name: f'{{% include "default/{name}.j2" %}}\n' + _printing(name, _COMMON | _MODEL) for name in indexes
    }
    texts["model.c"] = _printing("model.c", _COMMON | _MODEL) + '{% include "_filters.j2" %}\n'
    texts["_filters"] = _printing("filter", _FILTERS)
    texts["op.c"] = _printing("op.c", _COMMON | _OP)
    texts["tensor.c"] = (
        _printing("tensor.c", _COMMON | _TENSOR)
        + '{% if embed == "array" %}\n'
        + _printing("tensor.c", {"row_size": "{{ row_size }}"})
        + "{{ rows }}{% else %}\n"
        + _printing("tensor.c", {"data_file": "{{ data_file }}", "mark_offset": "{{ mark_offset }}"})
        + "{% endif %}\n"
    )
    folder.mkdir()
    for name, text in texts.items():
        (folder / f"{name}.j2").write_text(text, encoding="utf-8")


def _onnx_model(seed=2, bias="bias"):
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["product"], name="dense"),
        helper.make_node("Add", ["product", bias], ["sum"], name="add"),
        helper.make_node("Relu", ["sum"], ["hidden"], name="relu"),
        helper.make_node("Gemm", ["hidden", "second"], ["y"], name="head", transB=1),
    ]
    weights = {"first": random(0, 32, 36) / 8, bias: random(1, 36), "second": random(seed, 30, 36) / 8}
    return make_model(nodes, weights, [value("x", [1, 32])], [value("y", [1, 30])])


def _write_onnx(folder):
    save_model(folder / "inline.onnx", _onnx_model())
    save_model(folder / "retrained.onnx", _onnx_model(seed=3, bias="offset"))
    onnx.save(
        _onnx_model(), folder / "external.onnx", save_as_external_data=True, location="external.weights"
    )


def _write_graphdef(path):
    """The first filter has over 1,024 elements, so it is transposed and scaled by a recipe."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (1, 8, 8, 8), name="input")
        x = tf.nn.conv2d(x, tf.constant(random(10, 3, 3, 8, 16) / 8, name="filter"), 1, "SAME", name="conv")
        scale, offset, mean, variance = np.abs(random(11, 4, 16)) / 4 + np.float32([[1], [0], [0], [1]])
        x, *_ = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)
        x = tf.nn.relu(x, name="relu")
        x = tf.nn.conv2d(x, tf.constant(random(12, 1, 1, 16, 8) / 4, name="mix"), 1, "VALID", name="conv2")
        x = tf.nn.relu(tf.nn.bias_add(x, random(13, 8)), name="relu2")
        x = tf.nn.avg_pool2d(x, 8, 8, "VALID", name="pool")
        tf.nn.conv2d(x, tf.constant(random(14, 1, 1, 8, 4), name="head"), 1, "VALID", name="logits")
    path.write_bytes(graph.as_graph_def().SerializeToString())


def _write_lowered(folder):
    """No other writer of these two formats can be installed."""
    with tempfile.TemporaryDirectory() as temporary:
        for target, names in {"mace": ("pb", "data"), "barracuda": ("nn",)}.items():
            out = Path(temporary, target)
            streampack.build(folder / "frozen.pb", out, target=target)
            for suffix in names:
                (folder / f"net.{suffix}").write_bytes((out / f"model.{suffix}").read_bytes())


def _write_checkpoints(folder):
    weight = random(20, 32, 33)
    mixed = {
        "encoder.weight": weight,
        "encoder.bias": random(21, 33),
        "decoder.weight": weight.copy(),
        "half": random(22, 3, 5).astype(np.float16),
        "brain": random(23, 7).astype(ml_dtypes.bfloat16),
        "double": random(24, 2, 3).astype(np.float64) / 3,
        "steps": np.array(7, np.int64),
        "mask": np.array([True, False, True]),
        "empty": np.zeros((0, 4), np.float32),
    }
    safetensors.numpy.save_file(mixed, folder / "mixed.safetensors", metadata={"format": "pt"})
    edges = np.float32([1e6, -1e6, 65504, 65519, 65520, 1e-8, 6e-8, -0.0, 1 + 2**-11, 3.4e38, np.inf, np.nan])
    safetensors.numpy.save_file({"edges": edges}, folder / "edges.safetensors")
    save_shards(folder / "shards", [{"a": weight, "b": random(25, 9)}, {"c": random(26, 16, 16)}])

    tensor = torch.from_numpy(weight)
    state = {"turned": tensor.t(), "rows": tensor[2:5], "brain": tensor[0].bfloat16()}
    torch.save({"state_dict": state, "epoch": 3, "note": "text"}, folder / "zip.pt")
    legacy = {"weight": tensor, "counts": torch.arange(5)}
    torch.save(legacy, folder / "legacy.pt", _use_new_zipfile_serialization=False)

    np.save(folder / "array.npy", weight)
    swapped = np.asfortranarray(random(27, 5, 6).astype(">f4"))
    np.savez_compressed(
        folder / "arrays.npz", weight=weight, swapped=swapped, counts=np.arange(9, dtype="<i2")
    )

    group = zarr.open_group(folder / "v2.zarr", mode="w", zarr_format=2)
    group.create_array("layer/weight", data=weight, chunks=(20, 20))
    group = zarr.open_group(folder / "v3.zarr", mode="w", zarr_format=3)
    group.create_array("layer/weight", data=weight, chunks=(8, 11), shards=(16, 33))
    # This is hashed in several pieces and written as a shard. It repeats, so it packs into nearly nothing.
    group.create_array("long", data=np.resize(random(28, 61), (1030, 1024)), chunks=(600, 1024))


def write(folder):
    folder.mkdir()
    _write_templates(folder / "templates")
    _write_onnx(folder)
    _write_graphdef(folder / "frozen.pb")
    (folder / "ranges.txt").write_text(RANGES)
    _write_lowered(folder)
    generator = np.random.default_rng(30)
    network = sloika_models.flipflop(lambda *shape: generator.standard_normal(shape, np.float32), 4)
    sloika_models.save(folder / "sloika.pkl", network)
    _write_checkpoints(folder)
