"""--name-map: what each obfuscated name stands for."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from streampack.errors import OutputError, os_errors_as
from streampack.pack.folder import temporary_path, write_file

_START = b'{\n "streampack_name_map": '


def check_place(path: Path, output: Path) -> None:
    with os_errors_as(OutputError, f"cannot use {path} as the name map"):
        if path.resolve().is_relative_to(output.resolve()):
            raise OutputError(
                f"the name map {path} would ship with the output folder; put it outside {output}"
            )
        if not path.parent.is_dir():
            raise OutputError(f"cannot write the name map: {path.parent} is not a folder")
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write the name map: {path} is not a regular file")
        if path.exists():
            with path.open("rb") as file:
                if file.read(len(_START)) != _START:
                    raise OutputError(f"{path} exists and is not a name map; move it, or choose another name")


def write(path: Path, originals: Mapping[str, str]) -> None:
    content = json.dumps(
        {"streampack_name_map": 1, "names": dict(sorted(originals.items()))}, indent=1
    ).encode()
    path = path.resolve()
    temporary = temporary_path(path.parent, path.name)
    with os_errors_as(OutputError, f"cannot write the name map {path}"):
        if not path.exists() or path.read_bytes() != content:
            temporary.unlink(missing_ok=True)
            write_file(temporary, content)
            os.replace(temporary, path)
