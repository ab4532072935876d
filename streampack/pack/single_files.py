"""An output that is one file, with its records in a hidden folder beside it.

That folder is like any other build's, except that its manifest names the file, or its shards, one level up.
"""

import re
from pathlib import Path, PurePath

ABOVE = "../"
_RECORDS = re.compile(r"\.(.+\.\w+)\.streampack", re.DOTALL)


def records_folder(file: Path) -> Path:
    return file.with_name(f".{file.name}.streampack")


def output_of(folder: Path) -> Path:
    """What the user named."""
    return folder.with_name(match[1]) if (match := _RECORDS.fullmatch(folder.name)) else folder


def placed(folder: Path, tag: str, name: str) -> str:
    """The name in the manifest for a file of the writer's, which starts with the tag."""
    if (file := output_of(folder)) == folder or not name.endswith(file.suffix.lower()):
        return name
    return f"{ABOVE}{file.stem}{PurePath(name).stem.removeprefix(tag)}{file.suffix}"


def unplaced(folder: Path, tag: str, name: str) -> str:
    """The inverse of `placed`."""
    if not name.startswith(ABOVE):
        return name
    file = output_of(folder)
    return tag + name.removeprefix(ABOVE + file.stem).removesuffix(file.suffix) + file.suffix.lower()


def is_own_file(folder: Path, name: str) -> bool:
    """A build deletes the files that its manifest names, so no other name may lead out of the folder."""
    if not name.startswith(ABOVE) or (file := output_of(folder)) == folder:
        return False
    pattern = re.escape(ABOVE + file.stem) + r"(-\d{5}-of-\d{5})?" + re.escape(file.suffix)
    return re.fullmatch(pattern, name) is not None
