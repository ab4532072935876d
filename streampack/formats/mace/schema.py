"""The numbers that MACE's messages use, and their arguments.

While a net belongs to a model, a tensor's offset is its index among the model's tensors.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streampack.formats.mace import mace_pb2 as proto

DTYPE_NAMES: dict[Any, str] = {
    proto.DT_FLOAT: "float32",
    proto.DT_UINT8: "uint8",
    proto.DT_HALF: "float16",
    proto.DT_INT32: "int32",
    proto.DT_FLOAT16: "float16",
    proto.DT_BFLOAT16: "bfloat16",
    proto.DT_INT16: "int16",
    proto.DT_INT8: "int8",
    proto.DT_UINT16: "uint16",
    proto.DT_UINT32: "uint32",
    proto.DT_BOOL: "bool",
}
# Only ARM builds know DT_FLOAT16.
DATA_TYPES = {name: number for number, name in DTYPE_NAMES.items()} | {"float16": proto.DT_HALF}
RUNTIME_TYPES = {"cpu": 0, "gpu": 2, "dsp": 3}
# The runtime wants this argument for all but the cpu.
IMAGE_MEMORY = {"opencl_mem_type": 2}
NET_NAME = "default_graph"
# The offset of a tensor that has dims but no data.
NO_DATA = -1


def data_path(graph: Path) -> Path:
    return (
        graph.with_suffix(".data") if graph.suffix.lower() == ".pb" else graph.with_name(f"{graph.name}.data")
    )


def argument(owner: proto.Net | proto.Op, name: str) -> proto.Argument | None:
    return next((found for found in owner.arg if found.name == name), None)


def set_arguments(owner: proto.Net | proto.Op, values: Mapping[str, Any]) -> None:
    """Add or replace arguments.

    A value's Python type decides its field; MACE aborts if it expects another.
    """
    present = {found.name: found for found in reversed(owner.arg[:])}
    for name, value in values.items():
        if isinstance(value, list | tuple):
            field = "floats" if any(isinstance(item, float) for item in value) else "ints"
        else:
            field = "s" if isinstance(value, str) else "f" if isinstance(value, float) else "i"
        content: Any = (
            value.encode(errors="surrogateescape") if field == "s" else int(value) if field == "i" else value
        )
        if name in present:
            present[name].CopyFrom(proto.Argument(name=name, **{field: content}))
        else:
            owner.arg.add(name=name, **{field: content})
