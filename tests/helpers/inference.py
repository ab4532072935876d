"""Running a generated library with ONNX Runtime's C library."""

from pathlib import Path

import numpy as np
import onnxruntime
from onnx import helper
from toolchain import PROGRAMS, WARNINGS, call, runtime_headers


def compile_inference(out, runtime, compiler=("cc", "-std=c99")):
    """Two programs: one with the library in `runtime`, and one with that of the Python package."""
    headers, objects = runtime_headers(runtime), out.with_name("objects")
    objects.mkdir()
    sources = [PROGRAMS / "infer.c", *out.glob("*.c")]
    call(*compiler, *WARNINGS, "-isystem", headers, "-I", out, "-c", *sources, cwd=objects)
    (pythons,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (objects / "libonnxruntime.so.1").symlink_to(pythons)
    programs = {"installed": runtime / "lib", "pythons": objects}
    for name, folder in programs.items():
        library = [folder / "libonnxruntime.so.1", f"-Wl,-rpath,{folder}"]
        # Not the C++ driver: its libstdc++ may be older than the one that the library brings.
        call("cc", *objects.glob("*.o"), *library, "-o", objects / name)
    return [objects / name for name in programs]


def infer(program, out, output, feeds):
    arguments = []
    for index, (name, array) in enumerate(feeds.items()):
        head = np.array([helper.np_dtype_to_tensor_dtype(array.dtype), array.ndim, *array.shape], np.int64)
        (path := out.with_name(f"input{index}")).write_bytes(head.tobytes() + array.tobytes())
        arguments += [name, path]
    call(program, out, output, out.with_name("result"), *arguments)
    return np.fromfile(out.with_name("result"), np.float32)
