"""The name map and the report: files at a path of the user's, which no manifest lists."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from streampack.core.errors import OutputError, os_errors_as
from streampack.core.options import Options
from streampack.pack.folder import temporary_path, write_file


class SideFile(NamedTuple):
    what: str
    start: bytes  # by which we know one of ours

    def check_place(self, path: Path) -> None:
        with os_errors_as(OutputError, f"cannot use {path} as the {self.what}"):
            if not path.parent.is_dir():
                raise OutputError(f"cannot write the {self.what}: {path.parent} is not a folder")
            if path.exists() and not path.is_file():
                raise OutputError(f"cannot write the {self.what}: {path} is not a regular file")
            if path.exists():
                with path.open("rb") as file:
                    if file.read(len(self.start)) not in (self.start, b""):
                        raise OutputError(
                            f"{path} exists and is not a {self.what}; move it, or choose another name"
                        )

    def write(self, path: Path, content: bytes) -> None:
        self.check_place(path)  # the build may just have put one of its own files there
        path = path.resolve()
        temporary = temporary_path(path.parent, f"side/{path.name}")
        with os_errors_as(OutputError, f"cannot write the {self.what} {path}"):
            if not path.exists() or path.read_bytes() != content:
                temporary.unlink(missing_ok=True)
                write_file(temporary, [content])
                os.replace(temporary, path)


NAME_MAP = SideFile("name map", b'{\n "streampack_name_map": ')
REPORT = SideFile("report", b"<!DOCTYPE html>\n<!-- A report of streampack. -->")


def check_places(options: Options, output: Path) -> None:
    if options.name_map:
        if Path(os.path.realpath(options.name_map)).is_relative_to(os.path.realpath(output)):
            raise OutputError(
                f"the name map {options.name_map} would ship with the output folder; put it outside {output}"
            )
        NAME_MAP.check_place(Path(options.name_map))
    if options.report:
        REPORT.check_place(Path(options.report))


def write_name_map(path: Path, originals: Mapping[str, str]) -> None:
    content = {"streampack_name_map": 1, "names": dict(sorted(originals.items()))}
    NAME_MAP.write(path, json.dumps(content, indent=1).encode())
