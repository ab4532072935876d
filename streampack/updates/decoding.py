"""Reading the body of a delta, and writing the new build's bytes. Each is checked against the manifest."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_digest

from streampack.core import dtypes
from streampack.core.fingerprints import heading
from streampack.pack.containers import extents_by_file
from streampack.pack.folder import check_space, temporary_path
from streampack.pack.manifest import has_data_file
from streampack.pack.manifest_pb2 import Extent, File, Manifest
from streampack.updates import naming, screening, tensor_coding, text_coding
from streampack.updates.builds import Build, chunks_of, content_of
from streampack.updates.deltafile import NO_BASE, SIZE, MalformedError, Reader, Role
from streampack.updates.steps import Runner, Step, then
from streampack.updates.texts import NO_TEXT, FileText, HeldText, Text, read_range, write_range

# Gives the bytes of a piece or a chunk, on any thread.
_Maker = Callable[[], bytes]


def read_roles(reader: Reader) -> list[Role]:
    return list(map(Role, reader.take(reader.number())))


def read_manifest(reader: Reader, old: Build, runner: Runner) -> Manifest:
    if (size := reader.number(SIZE)) > screening.largest_manifest(len(old.serialized), reader.size):
        raise MalformedError(f"its manifest would take {size:,} bytes")
    text, base = HeldText(bytearray(size)), HeldText(old.serialized)
    runner.run(
        Step(length, text_coding.decoder(reader, base, length), partial(text.write, start))
        for start, length in text_coding.pieces_of(text)
    )
    if naming.identity(content := bytes(text.content)) != reader.new:
        raise MalformedError("it does not give the manifest that it names")
    return screening.parse(content, old.folder, old.tag, reader.path)


class Decoder:
    """`write_texts` comes first, and then `write_tensors`."""

    def __init__(self, reader: Reader, old: Build, new: Manifest, runner: Runner) -> None:
        self._reader, self._old, self._new, self._runner = reader, old, new, runner

    def write_texts(self, numbers: Sequence[int]) -> None:
        """Create these files under their temporary names, with all but their tensors."""
        files = self._new.files
        extents = {} if has_data_file(self._new) else dict(enumerate(extents_by_file(self._new)))
        self._runner.run(
            step for number in numbers for step in self._text(files[number], extents.get(number))
        )

    def _text(self, file: File, extents: Sequence[Extent] | None) -> Iterator[Step]:
        """A container has `extents`, and its size is in the manifest."""
        reader, folder = self._reader, self._old.folder
        base: Text | None = self._old.text_by_checksum.get(file.checksum)
        is_copy = base is not None
        if base is None:
            number = reader.number()
            if number != NO_BASE and number not in self._old.texts:
                raise MalformedError("it refers to a file that the old build lacks")
            base = self._old.texts.get(number, NO_TEXT)
        size = base.size if is_copy else reader.number(SIZE)
        file_size = size if extents is None else file.size
        text = FileText(temporary_path(folder, file.name), file_size, extents or ())
        if text.size != size:
            raise MalformedError(f"it gives {file.name!r} another size than its manifest does")
        check_space(folder, "the target's files need", file_size)
        descriptor = os.open(text.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            os.ftruncate(descriptor, file_size)
        finally:
            os.close(descriptor)
        self._runner.due += size

        def write(start: int, make: _Maker) -> bytes:
            text.write(start, piece := make())
            return piece

        checksum = xxh3_128()
        for start, length in text_coding.pieces_of(text):
            make = partial(base.read, start, length) if is_copy else text_coding.decoder(reader, base, length)
            yield Step(length, partial(write, start, make), checksum.update)
        yield then(partial(_check, checksum, file.checksum, repr(file.name)))

    def write_tensors(self, paths: Mapping[int, Path]) -> int:
        """Fill these extents, each in its file. Gives the number of their bytes."""
        old, extents = self._old, self._new.extents
        self._runner.due += (total := sum(extents[number].length for number in paths))
        stored = old.lacks(self._new)
        self._runner.run(
            step for n in stored for step in _fill(extents[n], paths[n], self._decoders(extents[n]))
        )
        self._reader.check_ended()
        written = {content_of(extents[number]): number for number in stored}

        def copies(extent: Extent) -> Iterator[_Maker]:
            if (first := written.get(content := content_of(extent))) is not None:
                path, origin = paths[first], extents[first]
            else:
                path = old.path_of(origin := old.extent_by_content[content])
            return (
                partial(read_range, path, origin.offset + start, size) for start, size in chunks_of(extent)
            )

        others = sorted(paths.keys() - set(stored))
        self._runner.run(step for n in others for step in _fill(extents[n], paths[n], copies(extents[n])))
        return total

    def _decoders(self, extent: Extent) -> Iterator[_Maker]:
        number, bases = self._reader.number(), self._old.manifest.extents
        if number != NO_BASE and number >= len(bases):
            raise MalformedError("it refers to a tensor that the old build lacks")
        width = tensor_coding.width_of(dtypes.BY_NAME[extent.dtype])
        for start, size in chunks_of(extent):
            old = None if number == NO_BASE else partial(self._old_chunk, bases[number], start, size)
            yield tensor_coding.decoder(self._reader, old, size, width)

    def _old_chunk(self, base: Extent, start: int, size: int) -> bytes:
        there = max(0, min(size, base.length - start))
        return read_range(self._old.path_of(base), base.offset + start, there).ljust(size, b"\0")


def _fill(extent: Extent, path: Path, makers: Iterable[_Maker]) -> Iterator[Step]:
    def write(offset: int, make: _Maker) -> bytes:
        write_range(path, offset, chunk := make())
        return xxh3_128_digest(chunk)

    checksum = xxh3_128(heading(extent.dtype, tuple(extent.shape)))
    # The makers come first, so that an empty tensor's head is read too.
    for make, (start, size) in zip(makers, chunks_of(extent), strict=True):
        yield Step(size, partial(write, extent.offset + start, make), checksum.update)
    yield then(partial(_check, checksum, extent.checksum, "a tensor"))


def _check(found: xxh3_128, expected: bytes, what: str) -> None:
    if found.digest() != expected:
        raise MalformedError(f"it gives {what} that does not match its checksum")
