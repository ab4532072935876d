"""The format `flat`: a magic, the length of a JSON table, that table, and then the tensors' bytes."""

import json

from streampack import plugin

MAGIC = b"FLAT0001"
TABLE_START = len(MAGIC) + 8
PAD = plugin.Option("flat_pad", 0, plugin.byte_size, "zeros after each tensor (default: 0)", "BYTES")


def detect(file: plugin.Blob) -> bool:
    return file.head(len(MAGIC)) == MAGIC


def read(file: plugin.Blob, files: plugin.SourceFiles, options: plugin.Options) -> plugin.Model:
    """A reader only says where each tensor lies. The engine reads the weights."""
    length = int.from_bytes(file.head(TABLE_START)[len(MAGIC) :], "little")
    if (start := TABLE_START + length) > file.size:
        raise plugin.SourceError(f"{file.path} is truncated")
    try:
        views = {
            name: plugin.View(plugin.DTYPES[dtype], tuple(shape), file, start + offset)
            for name, dtype, shape, offset in json.loads(file.read(TABLE_START, length))
        }
    except (ValueError, KeyError, TypeError) as error:
        raise plugin.SourceError(f"{file.path} has a damaged table: {error!r}") from None
    for name, view in views.items():
        if plugin.shape_fault(view.shape) or not start <= view.offset <= file.size - view.nbytes:
            raise plugin.SourceError(f"{file.path}: tensor {name!r} does not fit the file")
    return plugin.Model(dict(views))


class FlatWriter(plugin.ContainerWriter):
    def file_names(self) -> list[str]:
        return [f"{self.tag}.flat"]

    def plan(self, contents: plugin.Contents) -> list[plugin.Container]:
        """A file is a list of pieces: bytes, a number of zeros, or the name of a tensor."""
        pad, rows, offset = self.options[PAD], [], 0
        pieces: list[plugin.Piece] = []
        for name, tensor in contents.tensors.items():
            rows.append([name, tensor.dtype.name, tensor.shape, offset])
            pieces += [name, pad]
            offset += tensor.nbytes + pad
        table = json.dumps(rows).encode()
        header = MAGIC + len(table).to_bytes(8, "little") + table
        return [plugin.Container(f"{self.tag}.flat", [header, *pieces])]


FORMAT = plugin.Format("flat", "flat", detect=detect, read=read, writer=FlatWriter, writing_options=[PAD])
