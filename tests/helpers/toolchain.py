"""Compiling generated C, and reading it back."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow", "-Wconversion"]
C99 = ("cc", "-std=c99")


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    # The assembler's and the linker's warnings are no errors, even with -Werror.
    assert "warning" not in result.stderr.lower(), result.stderr
    return result.stdout


def compile_dump(folder, *flags, compiler=C99, name="dump"):
    program = folder.parent / name
    call(*compiler, *WARNINGS, *flags, "-I", folder, PROGRAMS / "dump.c", *folder.glob("*.c"), "-o", program)
    return program


def tensors_in(dump):
    return {
        bytes.fromhex(name).decode(): (dtype, tuple(shape), bytes.fromhex(content))
        for name, dtype, shape, content, _ in dump["tensors"]
    }


def read_from_c(folder, *flags, **options):
    return json.loads(call(compile_dump(folder, *flags, **options), folder))


def runtime_headers(runtime):
    return next(runtime.glob("include/**/onnxruntime_c_api.h")).parent


def runtime_flags(runtime):
    library = runtime / "lib"
    return ["-isystem", runtime_headers(runtime), library / "libonnxruntime.so.1", f"-Wl,-rpath,{library}"]


def compile_program(source, folder, *flags, compiler=C99):
    program = folder.parent / Path(source).stem
    call(*compiler, *WARNINGS, "-I", folder, PROGRAMS / source, *folder.glob("*.c"), *flags, "-o", program)
    return program


@contextmanager
def running(*command, **options):
    """Gives a function that sends the program a line, and returns the words of its answer."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options) as process:

        def ask(line=""):
            print(line, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the program has ended"
            return answer.split()

        yield ask
    assert process.returncode == 0
