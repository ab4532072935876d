"""Writing the body of a delta. What the two manifests show the old build to have takes no bytes."""

from collections.abc import Iterator, Sequence
from functools import partial

from xxhash import xxh3_128, xxh3_128_digest

from streampack.core import dtypes
from streampack.core.fingerprints import heading
from streampack.pack.datafile import DamagedDataError
from streampack.pack.manifest_pb2 import Extent
from streampack.updates import pairing, tensor_coding, text_coding
from streampack.updates.builds import Build, chunks_of
from streampack.updates.deltafile import NO_BASE, NUMBER, SIZE, Role, Writer
from streampack.updates.steps import Runner, Step, then
from streampack.updates.texts import NO_TEXT, HeldText, Text, read_range


def encode(old: Build, new: Build, roles: Sequence[Role], writer: Writer, runner: Runner) -> list[int]:
    """`roles` are those of the new files, if there is a data file. Gives the extents that it has stored."""
    lacking = old.lacks(new.manifest)
    texts = [
        number
        for number in new.texts
        if new.manifest.files[number].checksum not in old.text_by_checksum
        and not (roles and Role.RENDERED in roles[number])
    ]
    runner.due += len(new.serialized) + sum(new.texts[number].size for number in texts)
    runner.due += sum(new.manifest.extents[number].length for number in lacking)

    writer.write(NUMBER.pack(len(roles)) + bytes(roles))
    runner.run(_text(HeldText(new.serialized), HeldText(old.serialized), writer), text_coding.MEMORY)
    runner.run(_texts(old, new, texts, writer), text_coding.MEMORY)
    bases = pairing.tensor_bases(old.manifest, new.manifest, lacking)
    runner.run(step for n in lacking for step in _tensor(old, bases.get(n), new, n, writer))
    return lacking


def _texts(old: Build, new: Build, numbers: Sequence[int], writer: Writer) -> Iterator[Step]:
    bases = pairing.text_bases(old, new)
    for number in numbers:
        base = bases.get(number, NO_BASE)
        yield then(partial(writer.write, NUMBER.pack(base)))
        yield from _text(new.texts[number], old.texts.get(base, NO_TEXT), writer)


def _text(new: Text, old: Text, writer: Writer) -> Iterator[Step]:
    yield then(partial(writer.write, SIZE.pack(new.size)))
    for start, size in text_coding.pieces_of(new):
        yield Step(size, partial(text_coding.encode, new, old, start, size), writer.write)


class _Checked:
    """An extent that is read once, in order. A delta from damaged bytes would only fail on the device."""

    def __init__(self, build: Build, extent: Extent) -> None:
        self._path, self.extent = build.path_of(extent), extent
        self.checksum = xxh3_128(heading(extent.dtype, tuple(extent.shape)))

    def read(self, start: int, size: int) -> bytes:
        return read_range(
            self._path, self.extent.offset + start, max(0, min(size, self.extent.length - start))
        )

    def digest(self, start: int, size: int) -> bytes:
        return xxh3_128_digest(self.read(start, size))

    def check(self) -> None:
        if self.checksum.digest() != self.extent.checksum:
            raise DamagedDataError(
                f"{self._path}: the bytes at {self.extent.offset} are damaged; build again to mend them"
            )


def _tensor(old: Build, base: int | None, new: Build, number: int, writer: Writer) -> Iterator[Step]:
    after = _Checked(new, new.manifest.extents[number])
    before = None if base is None else _Checked(old, old.manifest.extents[base])
    width = tensor_coding.width_of(dtypes.BY_NAME[after.extent.dtype])
    is_in_step = before is not None and before.extent.length == after.extent.length

    def code(start: int, size: int) -> tuple[bytes, bytes, bytes]:
        chunk = after.read(start, size)
        reference = before.read(start, size).ljust(size, b"\0") if before else None
        coded = tensor_coding.encode(chunk, reference, width)
        return coded, xxh3_128_digest(chunk), xxh3_128_digest(reference) if reference and is_in_step else b""

    def take(result: tuple[bytes, bytes, bytes]) -> None:
        writer.write(result[0])
        after.checksum.update(result[1])
        if before:
            before.checksum.update(result[2])

    yield then(partial(writer.write, NUMBER.pack(NO_BASE if base is None else base)))
    for start, size in chunks_of(after.extent):
        yield Step(size, partial(code, start, size), take)
    yield then(after.check)
    if before:
        for start, size in () if is_in_step else chunks_of(before.extent):
            yield Step(0, partial(before.digest, start, size), before.checksum.update)
        yield then(before.check)
