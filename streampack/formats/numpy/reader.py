"""numpy's npy files, and npz archives of them."""

import ast
import re
import warnings
from collections.abc import Callable
from functools import partial
from math import prod

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import SourceError, size_text
from streampack.core.layouts import Member, c_strides, fortran_strides
from streampack.core.limits import check_count
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import shape_fault
from streampack.formats.numpy import NPY_MAGIC
from streampack.storage import archive
from streampack.storage.listing import RAW, Entry, Listing, to_model
from streampack.storage.members import stretch
from streampack.storage.sources import SourceFiles

MAX_HEADER = 64 << 10
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


class UnreadableError(Exception):
    """The array is valid, but streampack cannot store its kind of values."""


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    list_arrays = _list_file if file.head(len(NPY_MAGIC)) == NPY_MAGIC else _list_archive
    return to_model(file, files.remembered(file, "header", list_arrays), options)


def dtype_of(descr: object) -> tuple[str, int]:
    """The name and the size of a type that is spelled like "<f4"."""
    if isinstance(descr, str) and descr.lstrip("<>|=").startswith("O"):
        raise UnreadableError("is an object array, which is a pickle and is never run; save plain arrays")
    if match := isinstance(descr, str) and re.fullmatch(r"[<>|=]?([bfiucV])(\d{1,2})", descr):
        kind, size = match[1], int(match[2])
        # Of ml_dtypes' types, only float8_e5m2 calls itself a float.
        special = {"b1": "bool", "f1": "float8_e5m2", "V1": f"{RAW}1", "V2": f"{RAW}2"}
        name = special.get(f"{kind}{size}", f"{_KINDS.get(kind)}{8 * size}")
        if name in dtypes.BY_NAME or name.startswith(RAW):
            return name, size
    raise UnreadableError(f"has the dtype {descr!r:.60}, which is not a number that streampack stores")


def _list_file(file: Blob) -> Listing:
    listing = Listing(entries=[], skipped={}, refused=[])
    _add(listing, file.path, None, file.head, file.size, None)
    return listing


def _list_archive(file: Blob) -> Listing:
    listing = Listing(entries=[], skipped={}, refused=[])
    members = archive.members(file)
    check_count(file.path, len(members))
    with file.open() as descriptor:

        def head(member: Member, size: int) -> bytes:
            return b"".join(stretch(file, descriptor, member, 0, min(size, member.size)))

        for path, member in members.items():
            if path.lower().endswith(".npy"):
                where = f"{file.path}: {path!r} in this archive"
                _add(listing, where, path[:-4], partial(head, member), member.size, member)
            else:
                listing["skipped"][path] = "not an array"
    return listing


def _add(
    listing: Listing,
    where: str,
    name: str | None,
    head: Callable[[int], bytes],
    size: int,
    member: Member | None,
) -> None:
    descr, is_fortran, shape, offset = _header(where, head)
    try:
        dtype, width = dtype_of(descr)
    except UnreadableError as cause:
        listing["refused"].append((name, str(cause)))
        return
    if (needed := offset + prod(shape) * width) > size:
        raise SourceError(f"{where} is truncated: it has {size} bytes, and its array needs {needed}")
    if needed < size:
        raise SourceError(
            f"{where} has {size - needed} bytes after its array: it is damaged, or holds several arrays; "
            "np.savez saves several"
        )
    strides = fortran_strides(shape) if is_fortran else c_strides(shape)
    listing["entries"].append(Entry(name, dtype, shape, offset, (strides, descr.startswith(">")), member))


def _header(where: str, head: Callable[[int], bytes]) -> tuple[str, bool, list[int], int]:
    """Returns the dtype's text, whether the order is Fortran's, the shape and the data's offset.

    We parse the header ourselves because numpy's reader refuses the dtypes of ml_dtypes, although numpy
    writes them.
    """
    start = head(12)
    if len(start) < 12 or not start.startswith(NPY_MAGIC):
        raise SourceError(f"{where} is truncated, or is no npy array")
    if start[6] not in (1, 2, 3):
        raise SourceError(f"{where} has the unknown npy version {start[6]}")
    begin = 10 if start[6] == 1 else 12
    if (length := int.from_bytes(start[8:begin], "little")) > MAX_HEADER:
        raise SourceError(f"{where} has a header above the limit of {size_text(MAX_HEADER)}")
    # Python 2 wrote long numbers as 3L.
    text = re.sub(r"(?<=\d)L\b", "", head(begin + length)[begin:].decode("latin-1"))
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        header = None
    match header:
        case {"descr": descr, "fortran_order": bool(is_fortran), "shape": tuple(shape)}:
            if fault := shape_fault(shape):
                raise SourceError(f"{where} {fault}")
            return descr, is_fortran, list(shape), begin + length
    raise SourceError(f"{where} has a truncated or damaged header")
