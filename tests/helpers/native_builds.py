"""Other builds of the C kernels: for another CPU, or by another compiler."""

import ctypes
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
from toolchain import PROGRAMS, call

SOURCES = Path(__file__).resolve().parents[2] / "streampack" / "native"
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"]


def compile_extension(path, compiler, *flags):
    headers = ["-isystem", sysconfig.get_path("include"), "-DPy_LIMITED_API=0x030B0000"]
    call(compiler, *FLAGS, *flags, *headers, "-shared", "-fPIC", *SOURCES.glob("*.c"), "-o", path)
    return path


def load_extension(path):
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", path))


class EmulatedArm:
    """Has the extension's kernels, and runs each in programs/kernels.c under qemu."""

    TOOLS = "aarch64-linux-gnu-gcc", "qemu-aarch64"

    def __init__(self, folder):
        compiler, emulator = self.TOOLS
        sources = [path for path in SOURCES.glob("*.c") if path.name != "module.c"]
        program = folder / "kernels"
        call(
            compiler, *FLAGS, "-O2", "-static", "-I", SOURCES, *sources, PROGRAMS / "kernels.c", "-o", program
        )
        self.process = subprocess.Popen([emulator, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"neon\n"

    def cast(self, source, target, *buffers):
        return self._call("cast", source, target, (), buffers)

    def find_largest(self, source, shape, *buffers):
        self._call("find_largest", source, "-", shape, buffers)

    def quantize(self, source, shape, *buffers):
        self._call("quantize", source, "-", shape, buffers)

    def scale(self, source, shape, *buffers):
        return self._call("scale", source, "-", shape, buffers)

    def add_product(self, source, sizes, column, scale, *buffers):
        numbers = *sizes, column, int(np.float32(scale).view(np.uint32))
        return self._call("add_product", source, "-", numbers, buffers)

    def quantize_blocks(self, *buffers):
        return self._call("quantize_blocks", "-", "-", (), buffers)

    def transpose(self, values, output):
        for index in np.ndindex(values.shape[:-2]):
            numbers = values.strides[-2], output.strides[-1], *values.shape[-2:], values.itemsize
            self._call("transpose", "-", "-", numbers, (values[index], output[index]))

    def _call(self, name, source, target, numbers, buffers):
        words = [name, source, target, *(*numbers, 0, 0, 0, 0, 0)[:5], len(buffers)]
        self.process.stdin.write(f"{' '.join(map(str, words))}\n".encode())
        for buffer in buffers:
            start, stop = np.lib.array_utils.byte_bounds(buffer)
            self.process.stdin.write(
                b"%d %d\n" % (start % 16, stop - start) + ctypes.string_at(start, stop - start)
            )
        self.process.stdin.flush()
        answer = self.process.stdout.read(1 + stop - start)
        assert len(answer) == 1 + stop - start
        ctypes.memmove(start, answer[1:], stop - start)
        return bool(answer[0])
