"""Sloika's pickles, without running them. A weight is named by its place in the tree of layers."""

import io
from collections.abc import Iterator
from math import prod
from typing import Any

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.layouts import Literal, Member, Strided, Zipped, c_strides, fortran_strides, unless_plain
from streampack.core.limits import MAX_NESTING, check_count
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import View, shape_fault
from streampack.formats.numpy.reader import UnreadableError, dtype_of
from streampack.storage import inert_pickle, listing
from streampack.storage.inert_pickle import Global, LongString, PickleError, Record
from streampack.storage.sources import SourceFiles
from streampack.storage.streams import BlobStream

_LONGEST_NAME = 256  # bytes; anything longer stays in the file
_CHILD_LISTS, _ONLY_CHILD = ("sublayers", "layers"), "layer"
# The network needs these numbers besides its weights. They become metadata.
_SETTINGS = ("version", "stride")

Path = tuple[str, ...]


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    try:
        with file.open() as descriptor:
            stream = io.BufferedReader(BlobStream(file, descriptor, 0, file.size))
            root = inert_pickle.load(stream, file.size, _LONGEST_NAME).value
    except PickleError as error:
        raise SourceError(f"{file.path}: cannot read the pickle: {error}") from None
    tree = _Tree(file)
    if isinstance(root, Record):
        tree.visit(root, ())
    if not tree.has_variables:
        raise SourceError(f"{file.path} is a plain pickle, which neither torch.save nor Sloika wrote")
    return tree.model


def _callee_name(value: Any) -> str:
    return value.maker.name if isinstance(value, Record) and isinstance(value.maker, Global) else ""


class _Tree:
    def __init__(self, file: Blob) -> None:
        self._file, self.model, self.has_variables = file, Model({}), False
        self._count = 0
        # The ids of objects that are being visited or hold no array. Skipping them ends cycles, and avoids
        # searching a shared object twice.
        self._closed: set[int] = set()

    def visit(self, value: Any, path: Path) -> bool:
        """Add the arrays inside `value` to the model, and return whether there are any."""
        match value:
            case Record(state={"container": Record(state={"storage": [array]})}):
                self.has_variables = True
                # An array saved from a GPU is wrapped in a call that would copy it back there.
                is_wrapped = _callee_name(array).endswith("_unpickler") and isinstance(array.arguments, tuple)
                return self._add(path, array.arguments[0] if is_wrapped and array.arguments else array)
            case Record(Global(name="_reconstruct" | "_frombuffer")):
                return self._add(path, value)
        if id(value) in self._closed or not isinstance(value, Record | list | tuple | dict):
            return False
        if len(path) > MAX_NESTING:
            raise SourceError(f"{self._file.path} nests deeper than the limit of {MAX_NESTING} levels")
        self._closed.add(id(value))
        found = [self.visit(child, (*path, *names)) for names, child in self._children(value, path)]
        if any(found):
            self._closed.remove(id(value))
        return any(found)

    def _children(self, value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        match value:
            case Record(state=dict(state)) | dict(state):
                for key, item in state.items():
                    if key in _SETTINGS and (number := _whole_number(item)) is not None:
                        self.model.metadata[".".join((*path, key))] = str(number)
                    if key in _CHILD_LISTS and isinstance(item, list | tuple):
                        yield from (((str(index),), child) for index, child in enumerate(item))
                    else:
                        yield ("0" if key == _ONLY_CHILD else str(key),), item
            case list() | tuple():
                yield from (((str(index),), item) for index, item in enumerate(value))

    def _add(self, path: Path, array: Any) -> bool:
        name, self._count = ".".join(path), self._count + 1
        check_count(self._file.path, self._count)
        try:
            listing.add(self.model, name, _view(self._file, name, array))
        except UnreadableError as cause:
            listing.refuse(self.model, self._file.path, name, str(cause))
        return True


def _whole_number(value: Any) -> int | None:
    match value:
        case int(number) | (int(number), *_):  # a version's first part
            return number
        case Record(Global(name="scalar"), (Record(arguments=(str(kind), *_)), content)) if kind.startswith(
            ("i", "u")
        ):
            return (
                None
                if isinstance(raw := _raw(content), LongString)
                else int.from_bytes(raw, "little", signed=kind[0] == "i")
            )
    return None


def _raw(content: Any) -> bytes | LongString:
    """The bytes of an array.

    Python 2 pickles bytes as a string. Before protocol 3, Python 3 pickles them as a call of encode().
    """
    match content:
        case Record(Global(name="encode"), (str() | LongString() as text, _)):
            return _raw(text)
        case str() if max(content, default="") <= "\xff":
            return content.encode("latin-1")
        case bytes() | LongString():
            return content
    return b""


def _view(file: Blob, name: str, array: Any) -> View:
    match array:
        case Record(Global(name="_reconstruct"), state=(_, tuple(shape), kind, is_fortran, content)):
            pass
        case Record(Global(name="_frombuffer"), (content, kind, tuple(shape), "C" | "F" as order)):
            is_fortran = order == "F"
        case _:
            raise UnreadableError("is no array as numpy pickles them")
    match kind:
        case Record(arguments=(str(code), *_), state=(_, str(byte_order), *_)):
            dtype = dtypes.BY_NAME.get(dtype_of(code)[0])
        case _:
            dtype = None
    if fault := shape_fault(shape) or (not dtype and "has no valid dtype"):
        raise UnreadableError(fault)
    assert dtype
    raw, size = _raw(content), dtype.nbytes(prod(shape))
    stored = len(raw) if isinstance(raw, bytes) else raw.size
    if stored < size or (stored > size and not (isinstance(raw, LongString) and raw.encoding)):
        raise UnreadableError(f"has {stored} bytes, which do not fit {dtype.name} {list(shape)}")
    if isinstance(raw, bytes):
        import numpy as np

        numbers = np.frombuffer(raw, dtype.numpy().newbyteorder(">" if byte_order == ">" else "<"))
        numbers = numbers.astype(dtype.numpy()).reshape(shape, order="F" if is_fortran else "C")
        return View(dtype, shape, file, 0, Literal(numbers.tobytes() or bytes(dtype.nbytes(1))))
    strided = unless_plain(
        shape, Strided((fortran_strides if is_fortran else c_strides)(shape), byte_order == ">")
    )
    if not raw.encoding:
        return View(dtype, shape, file, raw.offset, strided)
    return View(
        dtype,
        shape,
        file,
        0,
        Zipped(Member(name, raw.offset, stored, size, None, True, raw.encoding), strided),
    )
