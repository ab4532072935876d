"""What the targets share that copy the weights out of the pack."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from xxhash import xxh3_128

from streampack.core.dtypes import DType
from streampack.core.errors import ConversionError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import SCALE_SUFFIX
from streampack.engine.checking import read_extent
from streampack.pack.copies import Copy
from streampack.pack.manifest_pb2 import Extent
from streampack.weights.select import drop_graph

# In a file's content, a number stands for that many zeros.
Part = bytes | int | Extent

_ZEROS = bytes(1 << 20)


def lower(model: Model, options: Options, can_hold: Callable[[DType, tuple[int, ...]], bool]) -> bytes:
    if unfit := [name for name, tensor in model.tensors.items() if not can_hold(tensor.dtype, tensor.shape)]:
        tensor = model.tensors[unfit[0]]
        raise ConversionError(
            f"{options.target} cannot hold {tensor.dtype.name} {list(tensor.shape)}; leave out "
            f"{name_some(unfit)} with --exclude, or use --target pack"
        )
    if model.any_graph:
        model.notes[:] = [*drop_graph(model).notes, f"{options.target} holds no graph, so it was dropped"]
    if any(tensor.scale_axis is not None for tensor in model.tensors.values()):
        model.notes.append(
            f"warning: only a reader that multiplies each int8 tensor by its NAME{SCALE_SUFFIX} can use this "
            "output; transformers would take the integers for weights"
        )
    if options.obfuscate and (hidden := [key for key in model.metadata if key != "format"]):
        model.notes.append(f"the metadata {name_some(hidden)} was dropped, since it could give names away")
        model.metadata = {key: text for key, text in model.metadata.items() if key == "format"}
    return b""


def copy_of(parts: Sequence[Part]) -> Copy:
    key = xxh3_128()
    for part in parts:
        key.update(part.checksum if isinstance(part, Extent) else repr(part).encode())

    def pieces(data_file: Path) -> Iterator[bytes | memoryview]:
        for part in parts:
            yield from _content(part, data_file)

    sizes = (
        part.length if isinstance(part, Extent) else part if isinstance(part, int) else len(part)
        for part in parts
    )
    return Copy(pieces, sum(sizes), key.digest())


def _content(part: Part, data_file: Path) -> Iterable[bytes | memoryview]:
    if isinstance(part, Extent):
        return read_extent(data_file, part)
    if isinstance(part, int):
        return (_ZEROS[: part - start] for start in range(0, part, len(_ZEROS)))
    return [part]
