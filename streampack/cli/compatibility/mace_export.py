"""What `mace-convert` does: build in a temporary folder, and move the files to where scripts expect them."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from streampack.commands.build import build
from streampack.commands.inspect import inspect
from streampack.core.errors import OutputError, SourceError, os_errors_as
from streampack.formats.c.text import check_tag
from streampack.formats.mace import schema
from streampack.formats.mace.single_template import SingleTemplate
from streampack.pack import manifest as manifests
from streampack.pack.folder import as_path
from streampack.pack.ownership import BANNER

_SHARD = re.compile(r"(op|tensor)_[0-9a-f]{16}\.cc")
_SHARD_ENDING = 200  # bytes, in which it closes its namespaces


def export(
    source: str,
    output: str,
    options: dict[str, Any],
    *,
    is_source: bool,
    template: Path | None,
    embeds: bool,
    progress: Callable[[int, int], None],
) -> list[str]:
    """Returns notes."""
    given, main, tag = as_path(source, "--input"), as_path(output, "--output"), options.get("tag") or "model"
    check_tag(tag)
    if main.is_dir():
        raise OutputError(f"--output {main} is a folder; name a file")
    inputs = {given, *(Path(tensor.file) for tensor in inspect(given).tensors), *filter(None, [template])}
    single = template and SingleTemplate(template, tag, options["runtime"], embeds=embeds)
    with os_errors_as(SourceError, f"cannot read {given}"), given.open("rb") as file:
        checksum = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    options = options | {"net_arg": [*options["net_arg"], f"model_checksum={checksum}"]}
    if is_source and not single:
        options |= {"target": "mace-cpp", "embed": "array" if embeds else "none"}
    else:
        options |= {"target": "mace", "text_dump": not is_source}
    with os_errors_as(OutputError, f"cannot write to {main.parent}"):
        main.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".streampack-", dir=main.parent) as name:
            folder = Path(name)
            report = build(given, folder, progress=progress, **options)
            data = folder / report.data_file
            if single:
                files = single.render(
                    manifests.load(manifests.find(folder)), data, checksum, folder / "rendered"
                )
            elif is_source:
                files = [
                    (path.name, path) for path in sorted(folder.iterdir()) if _SHARD.fullmatch(path.name)
                ]
                files += [(f"{tag}.data", data)] * (not embeds)
                files += [(f"{tag}.h", folder / f"{tag}.h"), ("", folder / f"{tag}.cc")]
            else:
                files = [
                    (schema.data_path(main).name, data),
                    (f"{main.name}_txt", folder / f"{tag}.pb_txt"),
                    ("", folder / f"{tag}.pb"),
                ]
            # The file without a name is --output.
            _move(
                [(main.with_name(name or main.name), path) for name, path in files],
                inputs,
            )
        if is_source and not single:
            _remove_stale_shards(main.parent, tag, {name for name, _ in files})
    return report.notes


def _move(moves: list[tuple[Path, Path]], inputs: set[Path]) -> None:
    places = [place for place, _ in moves]
    if places[-1] in places[:-1]:
        raise OutputError(f"--output {places[-1]} has the name of another file of the model")
    for place in (place for place in places if place.exists()):
        if place.is_dir() or any(map(place.samefile, inputs)):
            raise OutputError(
                f"{place} is a folder or an input, and would be overwritten; choose another --output"
            )
    # Beside new weights, the old graph would give wrong numbers.
    places[-1].unlink(missing_ok=True)
    for place, path in moves:
        os.replace(path, place)


def _remove_stale_shards(folder: Path, tag: str, current: set[str]) -> None:
    for path in folder.iterdir():
        if _SHARD.fullmatch(path.name) and path.name not in current and path.is_file():
            with path.open("rb") as file:
                is_ours = BANNER.encode() in file.read(_SHARD_ENDING)
                file.seek(max(0, path.stat().st_size - _SHARD_ENDING))
                is_ours &= f"// namespace {tag}\n}}".encode() in file.read()
            if is_ours:
                path.unlink()
