"""Barracuda's .nn files of versions 16 to 20, brought up to version 20 as its own loader does."""

import codecs
import io
import struct
from collections.abc import Callable
from math import prod
from typing import Any, TypeVar

from streampack.core.blobs import Blob
from streampack.core.dtypes import F16, F32
from streampack.core.errors import SourceError
from streampack.core.limits import MAX_TENSORS
from streampack.core.model import Model
from streampack.core.names import Names
from streampack.core.options import Options
from streampack.core.tensors import View
from streampack.formats.barracuda import schema
from streampack.formats.barracuda.barracuda_pb2 import Dataset, Input, Layer, Memory, Network, Pair
from streampack.formats.barracuda.graph import BarracudaGraph
from streampack.formats.barracuda.schema import TYPES
from streampack.storage.sources import SourceFiles
from streampack.storage.streams import BlobStream

T = TypeVar("T")

_LONGEST_TEXT = 16 << 20
_DEFAULT_ORIGIN = "Script", "NA", "Script"
# Before version 17, the axis of these layers counted through N, H, W, C, and not through all eight slots.
_WITH_OLD_AXES = (TYPES["Concat"], TYPES["Gather"], *range(121, 130))


class _DamageError(Exception):
    pass


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    with file.open() as descriptor:
        reader = _Reader(file, io.BufferedReader(BlobStream(file, descriptor, 0, file.size)))
        try:
            return reader.model()
        except (_DamageError, UnicodeDecodeError) as error:
            raise SourceError(
                f"{file.path} is truncated, damaged or not a valid Barracuda model: {error}"
            ) from None


class _Reader:
    def __init__(self, file: Blob, stream: io.BufferedReader) -> None:
        self._file, self._stream, self._version = file, stream, 0
        # For each dataset: its name, its shape, and its offset and length in elements.
        self._places: list[tuple[str, list[int], int, int]] = []
        self._indexes: dict[tuple[int, int], int] = {}

    def _bytes(self, size: int) -> bytes:
        if len(content := self._stream.read(size)) < size:
            raise _DamageError("it ends too early")
        return content

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._bytes(struct.calcsize(f"<{layout}")))

    def _count(self, limit: int = MAX_TENSORS) -> int:
        count: int = self._numbers("i")[0]
        if not 0 <= count <= limit:
            raise _DamageError(f"a count of {count:,} is outside the limit of {limit:,}")
        return count

    def _list(self, item: Callable[[], T]) -> list[T]:
        return [item() for _ in range(self._count())]

    def _integers(self) -> list[int]:
        return list(self._numbers(f"{self._count()}i"))

    def _shape(self) -> list[int]:
        if len(sizes := self._integers()) > 8:
            raise _DamageError("a shape has more than eight sizes")
        return schema.slotted(sizes)

    def _text(self) -> str:
        """Read a string. It is stored as UTF-8, but the length before it counts UTF-16 code units."""
        missing, decoder, parts = self._count(_LONGEST_TEXT), codecs.getincrementaldecoder("utf-8")(), []
        while missing > 0:
            parts.append(decoder.decode(self._bytes(missing)))
            missing -= len(parts[-1].encode("utf-16-le")) // 2
        return "".join(parts)

    def _pairs(self) -> list[Pair]:
        return self._list(lambda: Pair(key=self._text(), value=self._text()))

    def _dataset(self) -> Dataset:
        name, shape, (offset, item_size, length) = self._text(), self._shape(), self._numbers("qii")
        # A dataset with a length of 0 shares the numbers of an earlier one.
        index = None if length or min(shape) < 1 else self._indexes.get((offset, prod(shape)))
        if index is None:
            index = self._indexes[offset, length] = len(self._places)
            self._places.append((name, shape, offset, length))
        return Dataset(name=name, shape=shape, item_size=item_size, tensor=index)

    def _layers(self) -> list[Layer]:
        name, (kind, activation) = self._text(), self._numbers("ii")
        _, _, pad, stride, pool = (self._integers() for _ in range(5))
        (axis, alpha, beta), _ = self._numbers("iff"), self._integers()
        if self._version == 16 and kind in _WITH_OLD_AXES and 0 <= axis < 4:
            axis = schema.SLOTS[4][axis]
        inputs, datasets = self._list(self._text), self._list(self._dataset)
        layer = Layer(
            name=name, type=kind, activation=activation, pad=pad, stride=stride, pool=pool, inputs=inputs
        )
        layer.axis, layer.alpha, layer.beta = axis, alpha, beta
        if kind != TYPES["Load"] or len(datasets) < 2:
            layer.datasets.extend(datasets)
            return [layer]
        layer.name, layer.type = f"{name}_nop", TYPES["Nop"]
        return [
            layer,
            *(schema.new_layer(one.name, "Load", inputs=inputs, datasets=[one]) for one in datasets),
        ]

    def model(self) -> Model:
        (self._version,) = self._numbers("q")
        network = Network(
            inputs=self._list(lambda: Input(name=self._text(), shape=self._integers())),
            outputs=self._list(self._text),
            memories=self._list(lambda: Memory(shape=self._shape(), input=self._text(), output=self._text())),
            layers=[layer for found in self._list(self._layers) for layer in found],
        )
        if self._version >= 20:
            network.is_half = bool(self._count(1))
        if self._version >= 19:
            self._bytes(schema.ALIGN - self._stream.tell() % schema.ALIGN)
        model = self._with_tensors(network)
        has_more = self._stream.tell() < self._file.size
        network.origin.extend([self._text() for _ in _DEFAULT_ORIGIN] if has_more else _DEFAULT_ORIGIN)
        network.warnings.extend(self._pairs() if self._stream.tell() < self._file.size else ())
        if self._version >= 18 and self._stream.tell() < self._file.size:
            network.metadata.extend(self._pairs())
        model.metadata = {pair.key: pair.value for pair in network.metadata}
        if len(model.metadata) < len(network.metadata):
            raise _DamageError("its metadata has a key twice")
        return model

    def _with_tensors(self, network: Network) -> Model:
        model, names = Model({}, BarracudaGraph(network)), Names()
        dtype, start = F16 if network.is_half else F32, self._stream.tell()
        total = sum(length for *_, length in self._places)
        if start + dtype.nbytes(total) > self._file.size:
            raise _DamageError("it ends inside its weights")
        for name, shape, offset, length in self._places:
            if min(offset, *shape) < 0 or offset + length > total or prod(shape) != length:
                raise _DamageError(f"the dataset {name!r} does not fit its shape or the weights")
            view = View(dtype, schema.shortened(shape), self._file, start + dtype.nbytes(offset))
            model.tensors[names.fresh(name or "unnamed")] = view
        self._stream.seek(start + dtype.nbytes(total))
        return model
