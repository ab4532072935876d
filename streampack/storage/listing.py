"""A file's list of tensors, as JSON values that can be cached between builds, and the Model made from it."""

from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.layouts import Member, Strided, Zipped, unless_plain
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import View

# Stands for a dtype that the file does not tell, followed by the element's size in bytes: "raw2".
RAW = "raw"


class Entry(NamedTuple):
    name: str | None  # None for a file's lone tensor
    dtype: str
    shape: list[int]
    offset: int  # in the member if there is one, or else in the file
    strided: tuple[Any, ...] | None = None  # the fields of a Strided
    member: Member | None = None


class Listing(TypedDict):
    entries: list[Entry]
    skipped: dict[str, str]
    refused: list[tuple[str | None, str]]


def name_from_path(path: str) -> str:
    return Path(path).absolute().stem


def to_model(file: Blob, listing: Listing, options: Options) -> Model:
    model = Model({}, skipped=dict(listing["skipped"]))
    for name, cause in listing["refused"]:
        refuse(model, file.path, name_from_path(file.path) if name is None else name, cause)
    for entry in (Entry(*fields) for fields in listing["entries"]):
        name = name_from_path(file.path) if entry.name is None else entry.name
        if dtype := resolve_dtype(model, file.path, name, entry.dtype, options):
            add(model, name, _view(file, entry, dtype))
    return model


def add(model: Model, name: str, view: View) -> None:
    """Add a tensor, or refuse it if its name is taken.

    The same view twice is no collision, since some dictionary classes pickle each value twice.
    """
    if name in model.refused or model.tensors.setdefault(name, view) != view:
        refuse(model, view.file.path, name, "has the name of another, since nested names are joined with '.'")


def refuse(model: Model, path: str, name: str, cause: str) -> None:
    model.tensors.pop(name, None)
    model.refused[name] = f"{path}: tensor {name!r} {cause}"


def resolve_dtype(model: Model, path: str, name: str, found: str, options: Options) -> dtypes.DType | None:
    """The dtype named `found`.

    For raw elements that no --raw-dtype fits, refuses the tensor and returns None.
    """
    if not found.startswith(RAW):
        return dtypes.BY_NAME[found]
    size = int(found.removeprefix(RAW))
    named = (dtypes.BY_NAME[choice] for choice in options.raw_dtype)
    if dtype := next((dtype for dtype in named if dtype.bits == 8 * size), None):
        return dtype
    example = "bfloat16" if size == 2 else "float8_e4m3fn"
    cause = f"is raw {size}-byte records, as numpy saves {example}; name the type with --raw-dtype {example}"
    refuse(model, path, name, cause)
    return None


def _view(file: Blob, entry: Entry, dtype: dtypes.DType) -> View:
    shape, strided = tuple(entry.shape), None
    if entry.strided:
        strides, *flags = entry.strided
        strided = unless_plain(shape, Strided(tuple(strides), *flags))
    if entry.member is None:
        return View(dtype, shape, file, entry.offset, strided)
    return View(dtype, shape, file, entry.offset, Zipped(Member(*entry.member), strided))
