"""The source's assets in the output folder, where a file of the user's comes first."""

from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_digest

from streampack.core.errors import name_some
from streampack.core.model import Model
from streampack.formats.writing import ContainerWriter, Writer
from streampack.pack.ownership import Ownership


class Placed(NamedTuple):
    to_write: dict[str, bytes]
    users_own: list[Path]
    notes: list[str]


def place(model: Model, writer: Writer, owned: Ownership) -> Placed:
    assets = writer.assets(model) if isinstance(writer, ContainerWriter) else {}
    earlier = [name for name, file in owned.recorded.items() if file.is_asset]
    for name in owned.names.intersection([*assets, *earlier]):
        if name not in assets or owned.checksum(name) != xxh3_128_digest(assets[name]):
            owned.disown_if_edited(name)
    theirs = [name for name in dict.fromkeys([*assets, *earlier]) if owned.is_foreign(name)]
    equal = [
        name for name in theirs if name in assets and owned.checksum(name) == xxh3_128_digest(assets[name])
    ]
    different = [name for name in theirs if name in assets and name not in equal]
    if isinstance(writer, ContainerWriter):
        for name in different:
            writer.check_users_own(owned.folder / name, assets[name])
    notes = []
    if harmless := [name for name in theirs if name not in different]:
        notes.append(f"left {name_some(harmless)} in {owned.folder}, which is your own")
    if different:
        notes.append(
            f"warning: left {name_some(different)} in {owned.folder}, which is your own and differs from "
            "this build's; delete it to get that"
        )
    to_write = {name: content for name, content in assets.items() if name not in theirs}
    return Placed(to_write, [owned.folder / name for name in theirs], notes)
