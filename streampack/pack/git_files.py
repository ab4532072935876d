"""The .gitignore and .gitattributes with which an output folder can be checked in.

No manifest lists them, since users add lines of their own. A build only rewrites the lines between its two
markers, and its patterns match only its own files.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from streampack.core import registry
from streampack.pack.folder import (
    CACHE_FOLDER,
    MANIFEST_SUFFIX,
    TEMPORARY_PREFIX,
    sync,
    temporary_path,
    write_file,
)
from streampack.pack.manifest import has_data_file, options_of
from streampack.pack.manifest_pb2 import Manifest
from streampack.pack.single_files import ABOVE, output_of

IGNORE, ATTRIBUTES = ".gitignore", ".gitattributes"
BEGIN, END = "# begin streampack", "# end streampack"
_BLOCK = re.compile(rf"{BEGIN}[ \t]*(\r?\n)(.*?)^{END}".encode(), re.DOTALL | re.MULTILINE)
# The parts of a name that change from build to build: a hash, or the number of a shard.
_VARYING = re.compile(r"(?<=[._])[0-9a-f]{16}(?=\.)|(?<=-)\d{5}(?=[-.])")
_SPECIAL = re.compile(r'[\0-\x20\x7f*?\[\]\\"]')
_LFS = "filter=lfs diff=lfs merge=lfs -text"
# Model hubs refuse a larger file outside LFS.
_LARGEST_PLAIN_FILE = 10_000_000


def update(folder: Path, manifest: Manifest, *, is_first_build: bool = False) -> list[str]:
    """Returns notes. The build is committed by now, so a failure is no more than a note."""
    try:
        (folder / CACHE_FOLDER).mkdir(exist_ok=True)
        # This one also works beside a .gitignore of the user's.
        _put(folder, f"{CACHE_FOLDER}/{IGNORE}", ["*"])
        _put(folder, IGNORE, _ignored(manifest))
        has_attributes = _put(folder, ATTRIBUTES, _attributes(folder, manifest))
    except OSError as error:
        return [f"cannot write {IGNORE} and {ATTRIBUTES} in {folder} ({error.strerror})"]
    if has_attributes or not is_first_build:
        return []
    return [
        f"left {folder / ATTRIBUTES}, which is your own; to keep git from changing the line ends of "
        f"generated files, add the lines {BEGIN!r} and {END!r} to it, and run streampack compact"
    ]


def _ignored(manifest: Manifest) -> list[str]:
    lines = [f"/{CACHE_FOLDER}/", f"/{TEMPORARY_PREFIX}*"]
    # A generated makefile compiles beside the sources, unless it is told otherwise.
    objects = {_pattern(file.name)[:-1] + "o" for file in manifest.files if file.name.endswith(".c")}
    return [*lines, *sorted(objects), _pattern(f"lib{options_of(manifest)['tag']}.a")] if objects else lines


def _attributes(folder: Path, manifest: Manifest) -> list[str]:
    """Every file has a checksum, so git must not convert its line ends."""
    target = registry.named(options_of(manifest)["target"])
    uses_lfs = target and target.uses_lfs and output_of(folder) == folder
    own_name = options_of(manifest)["tag"] + MANIFEST_SUFFIX
    holders = () if has_data_file(manifest) else {extent.file for extent in manifest.extents}
    rules = {}
    for number, file in enumerate(manifest.files):
        if file.name.startswith(ABOVE):
            continue
        if "/" in file.name and not file.is_asset:  # A store of chunks is ours as a whole.
            rules[_pattern(file.name.partition("/")[0]) + "/**"] = "-text"
        elif uses_lfs and (number in holders or file.size > _LARGEST_PLAIN_FILE):
            rules[_pattern(file.name)] = _LFS
        else:
            rules.setdefault(_pattern(file.name), "-text")
    for name in (own_name, manifest.data_file) if has_data_file(manifest) else (own_name,):
        rules[_pattern(name)] = _LFS if uses_lfs else "binary"
    return [f"{pattern} {attributes}" for pattern, attributes in sorted(rules.items())]


def _pattern(name: str) -> str:
    return "/" + _VARYING.sub(lambda part: "?" * len(part[0]), _SPECIAL.sub("?", name))


def _put(folder: Path, name: str, lines: Iterable[str]) -> bool:
    """Returns False if the file is the user's alone."""
    path = folder / name
    if path.is_symlink() or (path.exists() and not path.is_file()):
        return False
    found = path.read_bytes() if path.exists() else None
    content = f"{BEGIN}\n{END}\n".encode() if found is None else found
    if not (block := _BLOCK.search(content)):
        return False
    # A checkout may have given the file other line ends, and changing them back would show as an edit.
    rules = b"".join(line.encode() + block[1] for line in lines)
    if (content := content[: block.start(2)] + rules + content[block.end(2) :]) != found:
        temporary = temporary_path(folder, name)
        try:
            write_file(temporary, [content])
            # After a power cut, an empty file would pass for the user's.
            sync(temporary)
            os.replace(temporary, path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
    return True
