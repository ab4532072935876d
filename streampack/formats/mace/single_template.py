"""`mace-convert --template`: one template, rendered for each file with the variables that it got in 2018."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from google.protobuf.message import Message
from jinja2 import Environment, FileSystemLoader

from streampack.core import dtypes
from streampack.core.errors import UsageError
from streampack.core.names import Names
from streampack.engine.checking import read_extent
from streampack.formats.c.rendering import naming_the_line
from streampack.formats.c.text import string_literal
from streampack.formats.mace import mace_pb2 as proto
from streampack.formats.mace import schema
from streampack.pack.manifest_pb2 import Extent, Manifest

_OPS_PER_FILE, _ALIGN = 10, 4
# The fields that MACE's schema had in 2018 and has lost since, with the values that templates get for them.
_LOST_FIELDS: dict[str, dict[str, Any]] = {
    "Net": {"version": "", "mem_arena": SimpleNamespace(mem_block=[])},
    "Argument": {"strings": []},
    "Op": {"mem_id": -1},
}


class _Values:
    """A list of numbers that stays on disk. A part is an extent, or a count of zeros."""

    def __init__(self, file: Path, parts: Sequence[Extent | int], dtype: dtypes.DType | None = None) -> None:
        self._file, self._parts, self._dtype = file, parts, dtype.numpy() if dtype else np.dtype(np.uint8)

    def chunks(self) -> Iterator[bytes | memoryview]:
        for part in self._parts:
            yield from [bytes(part)] if isinstance(part, int) else read_extent(self._file, part)

    def __len__(self) -> int:
        return (
            sum(part if isinstance(part, int) else part.length for part in self._parts)
            // self._dtype.itemsize
        )

    def __iter__(self) -> Iterator[Any]:
        for chunk in self.chunks():
            yield from np.frombuffer(chunk, self._dtype).tolist()

    def __getitem__(self, index: int | slice) -> Any:
        wanted = range(len(self))[index]
        if isinstance(wanted, int):
            return next(islice(self, wanted, None))
        return (
            list(self)[index]
            if wanted.step < 0
            else list(islice(self, wanted.start, wanted.stop, wanted.step))
        )


def _plain(value: Any) -> Any:
    """A message as plain Python values, which print as they did under Python 2."""
    if isinstance(value, Message):
        fields = {field.name: _plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
        present = {field.name for field, _ in value.ListFields()}
        return SimpleNamespace(
            **fields | _LOST_FIELDS.get(value.DESCRIPTOR.name, {}), HasField=present.__contains__
        )
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return list(map(_plain, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value


def _rename_tensors(net: proto.Net) -> None:
    """Make the tensors' names C identifiers, because templates build function names from them."""
    names = Names([name for op in net.op for name in op.output], separator="_")
    renamed = {
        tensor.name: names.fresh("_" + re.sub(r"\W", "_", tensor.name, flags=re.ASCII))
        for tensor in net.tensors
    }
    for tensor in net.tensors:
        tensor.name = renamed[tensor.name]
    for op in net.op:
        op.input[:] = [renamed.get(name, name) for name in op.input]


class SingleTemplate:
    def __init__(self, path: Path, tag: str, runtime: str, *, embeds: bool) -> None:
        if not path.is_file():
            raise UsageError(f"--template: there is no file {path}")
        environment = Environment(loader=FileSystemLoader(path.parent, "utf-8-sig"), trim_blocks=True)
        environment.filters["stringfy"] = lambda items: ", ".join(string_literal(str(item)) for item in items)
        self._name, self._tag, self._runtime, self._embeds = path.name, tag, runtime, embeds
        with naming_the_line(path.name):
            self._template = environment.get_template(path.name)

    def render(
        self, manifest: Manifest, data_file: Path, checksum: str, folder: Path
    ) -> list[tuple[str, Path]]:
        """Render the files into `folder`, and return each one's name and path.

        The model's own file comes last, and its name is empty.
        """
        net = proto.MultiNet.FromString(manifest.graph).net_def[0]
        files: list[tuple[str, Path]] = []
        folder.mkdir()

        def write(name: str, mode: int, **variables: Any) -> None:
            files.append((name, path := folder / str(len(files))))
            with path.open("w", encoding="utf-8", newline="") as file:
                file.writelines(self._texts(variables | {"mode": mode, "tag": self._tag}))

        _rename_tensors(net)
        parts: list[Extent | int] = []
        contents, net.data_size = [], 0
        for tensor in net.tensors:
            contents.append(
                []
                if tensor.offset == schema.NO_DATA
                else [manifest.extents[manifest.tensors[tensor.offset].extent]]
            )
            padding = 0 if tensor.data_type == proto.DT_UINT8 else -net.data_size % _ALIGN
            parts += [padding, *contents[-1]]
            tensor.offset = net.data_size + padding
            net.data_size = tensor.offset + sum(extent.length for extent in contents[-1])
        shown, infos, runtime = _plain(net), [], self._runtime
        for number, (tensor, content) in enumerate(zip(shown.tensors, contents, strict=True)):
            dtype = dtypes.BY_NAME[schema.DTYPE_NAMES[tensor.data_type]]
            setattr(
                tensor, "float_data" if dtype.is_float else "int32_data", _Values(data_file, content, dtype)
            )
            kind = tensor.data_type if dtype.is_float else proto.DataType.Name(tensor.data_type)
            infos.append(SimpleNamespace(name=tensor.name, data_type=kind, data=_Values(data_file, content)))
            write(
                f"tensor{number}.cc",
                0,
                tensor=tensor,
                tensor_info=infos[-1],
                runtime=runtime,
                offset=tensor.offset,
            )
        data = _Values(data_file, parts)
        write("tensor_data.cc", 1, embed_model_data=self._embeds, model_data_size=len(data), model_data=data)
        if not self._embeds:
            files.append((f"{self._tag}.data", path := folder / "data"))
            with path.open("wb") as file:
                file.writelines(data.chunks())
        for number, start in enumerate(range(0, len(net.op), _OPS_PER_FILE)):
            write(
                f"op{number}.cc",
                2,
                start=start,
                end=min(start + _OPS_PER_FILE, len(net.op)),
                net=shown,
                runtime=runtime,
            )
        write("", 3, tensors=infos, net=shown, runtime=runtime, model_pb_checksum=checksum)
        return files

    def _texts(self, variables: dict[str, Any]) -> Iterator[str]:
        with naming_the_line(self._name):
            yield from self._template.generate(variables)
