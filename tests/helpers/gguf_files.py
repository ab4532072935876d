"""Reading and writing GGUF files with gguf-py."""

import gguf
import numpy as np


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type).reshape(tensor.shape[::-1])


def types_of(path):
    return {name: tensor.tensor_type.name.lower() for name, tensor in tensors_of(path).items()}


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def write_gguf(path, tensors, prepare=lambda writer: None, architecture="made-up"):
    writer = gguf.GGUFWriter(path, architecture)
    prepare(writer)
    for name, values in tensors.items():
        array, kind = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_imatrix(path, importances):
    def prepare(writer):
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["random"])
        writer.add_uint32("imatrix.chunk_count", 1)
        writer.add_uint32("imatrix.chunk_size", 512)

    tensors = {}
    for name, importance in importances.items():
        rows = np.atleast_2d(importance).astype(np.float32)
        tensors |= {f"{name}.in_sum2": rows, f"{name}.counts": np.ones((len(rows), 1), np.float32)}
    return write_gguf(path, tensors, prepare)
