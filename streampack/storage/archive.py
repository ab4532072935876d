"""Where the members of a zip archive lie."""

import io
import struct
import zipfile
from itertools import pairwise

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, size_text
from streampack.core.layouts import Member
from streampack.storage.streams import BlobStream

MAX_DIRECTORY = 100 << 20
_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_ENCRYPTED, _HAS_DESCRIPTOR, _UTF_8 = 1, 1 << 3, 1 << 11
_LONGEST_DESCRIPTOR = 24
_HEADERS_AT_ONCE = 256
_IN_ZIP64_FIELD = 0xFFFFFFFF
_DEFLATE_RATIO = 1032  # the most that the format can reach


class _Bounded(io.BufferedReader):
    """Limits the size of a read, since zipfile reads as much directory as the archive claims to have."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > MAX_DIRECTORY:
            raise zipfile.BadZipFile(f"its directory is above the limit of {size_text(MAX_DIRECTORY)}")
        return super().read(size)


def members(file: Blob) -> dict[str, Member]:
    with file.open() as descriptor:
        try:
            archive = zipfile.ZipFile(_Bounded(BlobStream(file, descriptor, 0, file.size)))
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error) as error:
            cause = "its directory is missing" if "not a zip" in str(error) else error
            raise SourceError(f"{file.path} is a truncated or damaged zip archive: {cause}") from None
        entries, listed = archive.infolist(), []
        for start in range(0, len(entries), _HEADERS_AT_ONCE):
            batch = entries[start : start + _HEADERS_AT_ONCE]
            with file.prefetched(_header_of(entry, file.size) for entry in batch):
                listed += [(entry, _member(file, descriptor, entry)) for entry in batch]
    _check_coverage(file, listed, archive.start_dir)
    found: dict[str, Member] = {}
    for _, member in listed:
        # Skip folders, and the __MACOSX entries that macOS adds when it compresses a folder.
        if not member.name.endswith("/") and not member.name.startswith("__MACOSX/"):
            if member.name in found:
                raise SourceError(f"{file.path}: the archive has {member.name!r} twice")
            found[member.name] = member
    return found


def _header_of(entry: zipfile.ZipInfo, size: int) -> range:
    end = entry.header_offset + _LOCAL_HEADER.size + len(entry.orig_filename.encode())
    return range(max(0, entry.header_offset), min(end, size))


def _check_coverage(file: Blob, listed: list[tuple[zipfile.ZipInfo, Member]], directory: int) -> None:
    """Check that the entries cover the file: zipfile silently drops all after a damaged directory record."""
    spans = sorted((entry.header_offset, member.offset + member.stored) for entry, member in listed)
    # Of several concatenated archives, zipfile would read only the last one.
    if spans and spans[0][0] > 0:
        raise SourceError(f"{file.path} is damaged, or holds several zip archives, one after the other")
    for (_, end), (start, _) in pairwise([(0, 0), *spans, (directory, directory)]):
        if not 0 <= start - end <= _LONGEST_DESCRIPTOR:
            raise SourceError(
                f"{file.path} is a truncated or damaged zip archive: its directory does not match its "
                f"entries at byte {end}"
            )


def _member(file: Blob, descriptor: int, entry: zipfile.ZipInfo) -> Member:
    def fault(what: str) -> SourceError:
        return SourceError(f"{file.path}: {entry.filename!r} in this archive {what}")

    if entry.flag_bits & _ENCRYPTED:
        raise fault("is encrypted")
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    if not deflated and entry.compress_type != zipfile.ZIP_STORED:
        raise fault(f"is compressed with method {entry.compress_type}; only deflate is read")
    if not 0 <= entry.header_offset <= file.size - _LOCAL_HEADER.size:
        raise fault("is damaged: it starts outside the file")
    # The local header must be read, since its extra field may differ in length from the directory's.
    header = file.read_at(descriptor, entry.header_offset, _LOCAL_HEADER.size)
    magic, flags, method, crc, stored, size, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    offset = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    if magic != b"PK\x03\x04" or offset + entry.compress_size > file.size:
        raise fault("is truncated or damaged")
    name = file.read_at(descriptor, entry.header_offset + _LOCAL_HEADER.size, name_length)
    # With a descriptor, the sizes and the checksum follow the data, and are zero here.
    has_sizes = not flags & _HAS_DESCRIPTOR and _IN_ZIP64_FIELD not in (stored, size)
    if (
        name != entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF_8 else "cp437")
        or method != entry.compress_type
        or (has_sizes and (stored, size) != (entry.compress_size, entry.file_size))
        or (not flags & _HAS_DESCRIPTOR and crc != entry.CRC)
        or (not deflated and entry.file_size < entry.compress_size)
    ):
        raise SourceError(
            f"{file.path} is a truncated or damaged zip archive: its directory and its entry "
            f"{entry.filename!r} disagree"
        )
    if entry.file_size > entry.compress_size * (_DEFLATE_RATIO if deflated else 1):
        raise fault(f"is damaged: {entry.compress_size} bytes cannot expand to {entry.file_size}")
    return Member(entry.filename, offset, entry.compress_size, entry.file_size, entry.CRC, deflated)


def base_names(file: Blob) -> list[str] | None:
    """The members' names without their folders, or None if the file is no zip archive."""
    if file.head(4) not in (b"PK\x03\x04", b"PK\x05\x06"):
        return None
    return [name.rpartition("/")[2] for name in members(file)]
