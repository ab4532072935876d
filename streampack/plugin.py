"""The public names that a format written elsewhere needs. docs/architecture.md shows how to use them."""

from streampack.core.blobs import Blob
from streampack.core.dtypes import BY_NAME as DTYPES
from streampack.core.dtypes import DType
from streampack.core.errors import ConversionError, SourceError, UsageError
from streampack.core.format import Format, lazy
from streampack.core.model import Model
from streampack.core.option import Option, boolean, byte_size, one_of, path_text, texts
from streampack.core.options import Options
from streampack.core.tensors import Tensor, View, shape_fault
from streampack.formats.writing import ContainerWriter
from streampack.pack.containers import Container, Contents, Piece
from streampack.storage.sources import SourceFiles

__all__ = [
    "DTYPES",
    "Blob",
    "Container",
    "ContainerWriter",
    "Contents",
    "ConversionError",
    "DType",
    "Format",
    "Model",
    "Option",
    "Options",
    "Piece",
    "SourceError",
    "SourceFiles",
    "Tensor",
    "UsageError",
    "View",
    "boolean",
    "byte_size",
    "lazy",
    "one_of",
    "path_text",
    "shape_fault",
    "texts",
]
