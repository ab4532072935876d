"""Commands for llama.cpp's programs and its converter, which the environment names."""

import os
import sys
from pathlib import Path


def _folder(variable: str, content: str) -> Path:
    return Path(os.environ.get(variable) or sys.exit(f"set {variable} to a folder with {content}"))


def program(name: str, *arguments: object) -> list[str]:
    root = _folder("LLAMA_CPP_ROOT", "llama.cpp's programs in bin/")
    return [str(root / "bin" / f"llama-{name}"), *map(str, arguments)]


def converter(model: object, output: object, dtype: str) -> list[str]:
    path = _folder("LLAMA_CPP_SOURCE", "llama.cpp's source") / "convert_hf_to_gguf.py"
    return [sys.executable, str(path), str(model), "--outfile", str(output), "--outtype", dtype]
