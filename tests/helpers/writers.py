"""Each source format, written by its own library."""

import json
import shutil
import warnings
import zipfile

import ml_dtypes
import numpy as np
import onnx
import safetensors.torch
import torch
import zarr
from onnx import helper
from support import initializers, make_model, value

NUMPY_DTYPES = [
    *("float16", "float32", "float64", "complex64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]
NARROW_DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_array(generator, dtype, shape):
    """Any bits at all, NaNs of every kind included."""
    dtype = numpy_dtype(dtype)
    bits = generator.integers(
        0, 2 if dtype == np.bool_ else 256, int(np.prod(shape)) * dtype.itemsize, np.uint8
    )
    return bits.view(dtype).reshape(shape)


def to_torch(array):
    flat = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    dtype = getattr(torch, array.dtype.name)
    return flat.view(dtype).reshape(array.shape) if array.size else torch.empty(array.shape, dtype=dtype)


def from_torch(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    return (plain.view(torch.uint8).numpy().view(dtype) if len(plain) else np.empty(0, dtype)).reshape(
        tensor.shape
    )


def state_dict(arrays):
    return {name: to_torch(array) for name, array in arrays.items()}


def reversed_in_memory(tensor):
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


def rezip(path, change=lambda name, content: content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)


def write_onnx(path, arrays):
    outputs = [value(f"{index}") for index in range(len(arrays))]
    nodes = [helper.make_node("Identity", [name], [f"{index}"]) for index, name in enumerate(arrays)]
    onnx.save(make_model(nodes, initializers(arrays), [], outputs), path, format="protobuf")


def graphdef_writer(typed=False):
    def write(path, arrays):
        import tensorflow as tf

        graph = tf.compat.v1.GraphDef()
        for name, array in arrays.items():
            tensor = tf.make_tensor_proto(array)
            # It puts scalars and complex numbers in typed fields, by way of floats that quieten a NaN.
            if array.dtype.kind in "fc":
                tensor.tensor_content = array.tobytes()
            if typed and array.dtype.name in ("float32", "int64", "uint8", "float16"):
                tensor = tf.make_tensor_proto(np.zeros(0, array.dtype), shape=[0])
                tensor.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
                fields = {"int64": "int64_val", "uint8": "int_val", "float16": "half_val"}
                if array.dtype.name in fields:
                    numbers = array.view(np.uint16) if array.dtype == np.float16 else array
                    getattr(tensor, fields[array.dtype.name]).extend(numbers.ravel().tolist())
                else:
                    # The same bytes, with the tag of float_val.
                    packed = type(tensor)(tensor_content=array.tobytes()).SerializeToString()
                    tensor.MergeFromString(b"\x2a" + packed[1:] if packed else b"")
            graph.node.add(name=name, op="Const").attr["value"].tensor.CopyFrom(tensor)
        path.write_bytes(graph.SerializeToString())

    return write


def write_deflated_torch(path, arrays):
    torch.save(state_dict(arrays), path)
    rezip(path)


def write_torch_shards(path, arrays):
    path.mkdir(exist_ok=True)
    homes = {name: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, name in enumerate(arrays)}
    for shard in set(homes.values()):
        torch.save(state_dict({name: arrays[name] for name in arrays if homes[name] == shard}), path / shard)
    (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))


def npz_writer(save, change=lambda array: array):
    def write(path, arrays):
        with path.open("wb") as file:
            save(file, **{name: change(array) for name, array in arrays.items()})

    return write


def fortran_big_endian(array):
    return array.byteswap().view(array.dtype.newbyteorder()).copy(order="F")


def zarr_writer(version, sharded=False, transposed=False, **settings):
    def write(path, arrays):
        shutil.rmtree(path, ignore_errors=True)
        group = zarr.open_group(path, mode="w", zarr_format=version)
        for name, array in arrays.items():
            chunks = tuple(size // 3 + 1 for size in array.shape)
            more = {"shards": tuple(2 * size for size in chunks)} if sharded and array.ndim else {}
            if transposed:
                more["filters"] = [zarr.codecs.TransposeCodec(order=np.roll(range(array.ndim), 1).tolist())]
            with warnings.catch_warnings(action="ignore"):
                # Otherwise -0.0 could be left out as equal to the fill value.
                config = {"write_empty_chunks": True}
                group.create_array(name, data=array, chunks=chunks, config=config, **settings, **more)

    return write


BIG_ENDIAN = zarr.codecs.BytesCodec(endian="big")
WRITERS = {
    "onnx": write_onnx,
    "graphdef": graphdef_writer(),
    "graphdef typed": graphdef_writer(typed=True),
    "safetensors": lambda path, arrays: safetensors.torch.save_file(state_dict(arrays), path),
    "torch": lambda path, arrays: torch.save(state_dict(arrays), path),
    "torch transposed": lambda path, arrays: torch.save(
        {name: reversed_in_memory(tensor) for name, tensor in state_dict(arrays).items()}, path
    ),
    "torch legacy": lambda path, arrays: torch.save(
        state_dict(arrays), path, _use_new_zipfile_serialization=False
    ),
    "torch deflated": write_deflated_torch,
    "torch sharded": write_torch_shards,
    "npz": npz_writer(np.savez),
    "npz compressed": npz_writer(np.savez_compressed),
    "npz Fortran big-endian": npz_writer(np.savez, fortran_big_endian),
    "npz compressed Fortran big-endian": npz_writer(np.savez_compressed, fortran_big_endian),
    "zarr 2": zarr_writer(2),
    "zarr 2 raw Fortran": zarr_writer(2, compressors=None, order="F"),
    "zarr 3": zarr_writer(3),
    "zarr 3 sharded": zarr_writer(3, sharded=True, transposed=True, compressors=zarr.codecs.BloscCodec()),
    "zarr 3 raw big-endian": zarr_writer(
        3, sharded=True, transposed=True, compressors=None, serializer=BIG_ENDIAN
    ),
}


def dtypes_of(source):
    return NUMPY_DTYPES if source.startswith(("npz", "zarr")) else NUMPY_DTYPES + NARROW_DTYPES
