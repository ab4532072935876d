"""A GGUF file, or all the files of a split one, as a model."""

import re

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.gguf import SPLIT_NAME
from streampack.formats.gguf.header import Header, read_header
from streampack.formats.gguf.metadata import SPLIT_COUNT, SPLIT_KEYS, SPLIT_NUMBER, SPLIT_TENSORS
from streampack.storage.remote.urls import path_of
from streampack.storage.sources import SourceFiles


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    header = read_header(file)
    count = header.metadata.get(SPLIT_COUNT)
    if isinstance(count, int) and count > 1:
        header = _joined(file, header, count, files)
    for key in SPLIT_KEYS:
        header.metadata.values.pop(key, None)
    return Model(dict(header.tensors), header.metadata)


def _joined(given: Blob, known: Header, count: int, files: SourceFiles) -> Header:
    """Any of the files stands for all."""
    path = path_of(given.path)
    if not (match := re.fullmatch(SPLIT_NAME, path.name)) or int(match[2]) != count:
        raise SourceError(
            f"{path} is one of {count} files, which must be named like NAME-00001-of-{count:05}.gguf"
        )
    parts = []
    for number in range(count):
        file = files.open(
            path.with_name(f"{match[1]}-{number + 1:05}-of-{count:05}{match[3]}"), f"a part of {path.name}"
        )
        part = known if file == given else read_header(file)
        expected = number, count, known.metadata.get(SPLIT_TENSORS)
        if tuple(map(part.metadata.get, (SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS))) != expected:
            raise SourceError(
                f"{file.path} is not part {number + 1} of the model that {path.name} belongs to"
            )
        parts.append(part)
    tensors = {name: view for part in parts for name, view in part.tensors.items()}
    if not len(tensors) == sum(len(part.tensors) for part in parts) == known.metadata.get(SPLIT_TENSORS):
        raise SourceError(f"{path}: its parts repeat or lack tensors, so they come from different splits")
    return Header(parts[0].metadata, tensors)
