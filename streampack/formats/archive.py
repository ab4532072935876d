"""Where the members of a zip archive lie."""

import io
import struct
import zipfile

from streampack.errors import SourceError, size_text
from streampack.model.files import InputFile, Stretch
from streampack.model.layouts import Member

MAX_DIRECTORY = 100 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_DEFLATE_RATIO = 1032  # the most that the format can reach


class _Bounded(io.BufferedReader):
    """zipfile reads the whole directory in one call, of the size that the archive states."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > MAX_DIRECTORY:
            raise zipfile.BadZipFile(f"its directory is above the limit of {size_text(MAX_DIRECTORY)}")
        return super().read(size)


def members(file: InputFile) -> dict[str, Member]:
    with file.open() as descriptor:
        try:
            entries = zipfile.ZipFile(_Bounded(Stretch(file, descriptor, 0, file.size))).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error) as error:
            cause = "its directory is missing" if "not a zip" in str(error) else error
            raise SourceError(f"{file.path} is a truncated or damaged zip archive: {cause}") from None
        # zipfile would read only the last one.
        if entries and min(entry.header_offset for entry in entries) > 0:
            raise SourceError(f"{file.path} is damaged, or holds several zip archives, one after the other")
        found: dict[str, Member] = {}
        for entry in entries:
            # macOS adds these when it compresses a folder.
            if not entry.filename.endswith("/") and not entry.filename.startswith("__MACOSX/"):
                if entry.filename in found:
                    raise SourceError(f"{file.path}: the archive has {entry.filename!r} twice")
                found[entry.filename] = _member(file, descriptor, entry)
    return found


def _member(file: InputFile, descriptor: int, entry: zipfile.ZipInfo) -> Member:
    def fault(what: str) -> SourceError:
        return SourceError(f"{file.path}: {entry.filename!r} in this archive {what}")

    if entry.flag_bits & _ENCRYPTED:
        raise fault("is encrypted")
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    if not deflated and entry.compress_type != zipfile.ZIP_STORED:
        raise fault(f"is compressed with method {entry.compress_type}; only deflate is read")
    if not 0 <= entry.header_offset <= file.size - _LOCAL_HEADER.size:
        raise fault("is damaged: it starts outside the file")
    # The local header's extra field is not as long as the directory's.
    magic, *lengths = _LOCAL_HEADER.unpack(file.read_at(descriptor, entry.header_offset, _LOCAL_HEADER.size))
    offset = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if magic != b"PK\x03\x04" or offset + entry.compress_size > file.size:
        raise fault("is truncated or damaged")
    if entry.file_size > entry.compress_size * (_DEFLATE_RATIO if deflated else 1):
        raise fault(f"is damaged: {entry.compress_size} bytes cannot expand to {entry.file_size}")
    return Member(entry.filename, offset, entry.compress_size, entry.file_size, entry.CRC, deflated)
