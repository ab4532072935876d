"""No path holds a whole tensor. scripts/bench has the figures; these bounds only catch a load."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import zarr
from onnx import TensorProto, helper
from support import COMMAND, make_model, raw_safetensors

from streampack.storage.wire import varint

SHAPE = [16384, 8192]
NBYTES = 512 << 20
# A child's peak starts from its parent's, so a small process has to stand between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << (0 if sys.platform == "darwin" else 10))
"""


def safetensors_head():
    return raw_safetensors({"w": {"dtype": "F32", "shape": SHAPE, "data_offsets": [0, NBYTES]}})


def onnx_head(values_field):
    def opening(number, head):
        return varint(number << 3 | 2) + varint(len(head) + NBYTES) + head

    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])])
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=SHAPE).SerializeToString()
    return model.SerializeToString() + opening(7, graph + opening(5, tensor + opening(values_field, b"")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "options"),
    [
        (safetensors_head(), []),
        (safetensors_head(), ["--no-mmap", "--jobs", "64"]),
        (onnx_head(TensorProto.RAW_DATA_FIELD_NUMBER), ["--target", "onnx"]),
        (onnx_head(TensorProto.FLOAT_DATA_FIELD_NUMBER), []),
        (onnx_head(TensorProto.RAW_DATA_FIELD_NUMBER), ["--dtype", "int8"]),
        (onnx_head(TensorProto.RAW_DATA_FIELD_NUMBER), ["--compute", "f16"]),
    ],
    ids=["safetensors", "many jobs", "raw_data", "float_data", "int8", "f16 arithmetic"],
)
def test_a_large_tensor_is_streamed(tmp_path, out, head, options):
    source = tmp_path / "m"
    with source.open("wb") as file:
        file.write(head)
        file.truncate(len(head) + NBYTES)
    assert_streamed(source, out, *options)


def assert_streamed(source, out, *options):
    command = [*COMMAND, "build", source, "-o", out, "--dtype", "f16", "--json", *options]
    report, peak = subprocess.check_output([sys.executable, "-c", MEASURE, *command]).splitlines()
    shutil.rmtree(out.parent)
    assert NBYTES // 4 < json.loads(report)["bytes_appended"] <= NBYTES // 2 + 32
    assert int(peak) < 160 << 20


def write_zarr(**settings):
    return lambda path, zeros: zarr.create_array(path, data=zeros, fill_value=1, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "options"),
    [
        (lambda path, zeros: torch.save(torch.from_numpy(zeros).T, path), ["--target", "safetensors"]),
        (lambda path, zeros: np.savez_compressed(path, zeros.T), ["--target", "zarr"]),
        (write_zarr(chunks=(16384, 64)), []),
        (write_zarr(chunks=tuple(SHAPE), compressors=None), []),
        (write_zarr(chunks=(512, 512), shards=tuple(SHAPE)), []),
    ],
    ids=["transposed", "deflated Fortran", "zarr columns", "one raw chunk", "one shard"],
)
def test_a_large_tensor_is_gathered_in_parts(tmp_path, out, write, options):
    write(tmp_path / "m.npz", np.zeros(SHAPE, np.float32))
    assert_streamed(tmp_path / "m.npz", out, *options)
