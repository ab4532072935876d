"""What a delta leaves to the target's writer: the files that spell out weights, and the order of renames."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from xxhash import xxh3_128

from streampack.core.errors import DeltaError
from streampack.core.option_table import parse_options
from streampack.engine.executors import Executor
from streampack.formats.writing import DataFileWriter, writer_for
from streampack.pack.commit import is_metadata
from streampack.pack.generated import GeneratedFile, Streamed
from streampack.pack.manifest import has_data_file, options_of
from streampack.pack.manifest_pb2 import Manifest
from streampack.updates.builds import Build
from streampack.updates.deltafile import Role


def roles_of(old: Build, new: Build, executor: Executor) -> list[Role]:
    """Of the new files. A file is only left out once this release has been seen to render it."""
    manifest = new.manifest
    if not (has_data_file(manifest) and manifest.files):
        return []
    emitted = _emitted(manifest)

    def role_of(name: str, checksum: bytes) -> Role:
        if (file := emitted.get(name)) is None:
            return Role.INDEX if is_metadata(name) else Role(0)
        role = Role(Role.INDEX * file.is_index | Role.MISLEADS * file.misleads)
        if isinstance(file.content, Streamed) and not manifest.templates and checksum not in known:
            found = xxh3_128()
            for piece in file.content.pieces(new.folder / manifest.data_file):
                found.update(piece)
            role |= Role.RENDERED if found.digest() == checksum else Role(0)
        return role

    known = old.text_by_checksum
    return list(executor.in_order((partial(role_of, file.name, file.checksum) for file in manifest.files), 0))


def regenerate(manifest: Manifest) -> dict[str, Streamed]:
    """For a manifest out of a delta. Its templates would be a stranger's code, so they are never run."""

    def pieces(content: bytes | Streamed, data_file: Path) -> Iterator[bytes | memoryview]:
        try:
            yield from [content] if isinstance(content, bytes) else content.pieces(data_file)
        except OSError:
            raise
        except Exception as error:
            raise _unfit(error) from None

    try:
        files = {} if manifest.templates else _emitted(manifest)
    except Exception as error:  # A writer trusts its manifest, and can fail in any way on a forged one.
        raise _unfit(error) from None
    return {
        name: Streamed(partial(pieces, content), len(content) if isinstance(content, bytes) else content.size)
        for name, content, *_ in files.values()
        if isinstance(content, bytes | Streamed)
    }


def _emitted(manifest: Manifest) -> dict[str, GeneratedFile]:
    writer = writer_for(parse_options(options_of(manifest)))
    return {file.name: file for file in writer.emit(manifest)} if isinstance(writer, DataFileWriter) else {}


def _unfit(error: Exception) -> DeltaError:
    return DeltaError(
        f"this release cannot render the new build's files ({error}); use the release that made the delta"
    )
