"""A quantized checkpoint while it is decoded: what each scheme takes from it, and what it gives."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from streampack.core.errors import ConversionError, SourceError
from streampack.core.tensors import Tensor

FLOATS = "float32", "float16", "bfloat16"
FLOAT8 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"
Pair = tuple[int, int]


class Decoded(NamedTuple):
    name: str
    tensor: Tensor


@dataclass
class Checkpoint:
    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]  # the quantization_config
    config: Mapping[str, Any]
    path: str
    # By the name of the codes, whose place it takes.
    decoded: dict[str, Decoded] = field(default_factory=dict)
    _taken: set[str] = field(default_factory=set)

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.tensors if name.endswith(suffix)]

    def take(self, name: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None) -> Tensor:
        """None in the shape stands for any size."""
        if (tensor := self.tensors.get(name)) is None:
            raise SourceError(f"{self.path} lacks {name!r}, without which its layer cannot be decoded")
        fits = shape is None or (
            len(shape) == len(tensor.shape)
            and all(size in (None, found) for size, found in zip(shape, tensor.shape, strict=True))
        )
        if tensor.dtype.name not in dtypes or not fits or not tensor.count:
            raise self.misfit(name)
        self._taken.add(name)
        return tensor

    def take_if_present(
        self, name: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None
    ) -> Tensor | None:
        return self.take(name, dtypes, shape) if name in self.tensors else None

    def drop(self, name: str) -> None:
        self._taken.add(name)

    def give(self, codes: str, name: str, tensor: Tensor) -> None:
        if name != codes and name in self.tensors:
            raise SourceError(f"{self.path} has both {codes!r} and {name!r}, which stand for the same weight")
        self.decoded[codes] = Decoded(name, tensor)

    def rest(self) -> list[str]:
        return [name for name in self.tensors if name not in self._taken]

    def misfit(self, name: str) -> SourceError:
        tensor = self.tensors[name]
        return SourceError(
            f"{self.path}: {name!r} is {tensor.dtype.name} {list(tensor.shape)}, which does not fit its "
            "layer and the quantization_config"
        )

    def unsupported(self, scheme: str, supported: str = "") -> ConversionError:
        aside = f" ({supported})" if supported else ""
        return ConversionError(
            f"{self.path} is quantized with {scheme}, which cannot be decoded{aside}; "
            "convert the model that it was made from, or copy it with --dtype keep"
        )


def blocks_of(
    shape: tuple[int, ...], scales: tuple[int, ...], declared: Iterable[Pair]
) -> tuple[Pair, Pair] | None:
    """The shape of a matrix and of its blocks, if scales of this shape fit exactly one layout.

    The size of a block is never found by dividing the shapes, since the last block may be cropped.
    """
    if prod(scales) == 1:
        return (matrix := (prod(shape[:-1]), prod(shape[-1:]))), matrix
    if len(shape) < 2:
        return None
    *stack, height, width = shape
    if scales[: len(stack)] != tuple(stack):
        return None
    if (grid := scales[len(stack) :]) in ((height,), (height, 1)):
        return (height, width), (1, width)
    if prod(grid) == 1:
        return (height, width), (height, width)
    fitting = {block for block in declared if grid == (-(-height // block[0]), -(-width // block[1]))}
    return ((height, width), fitting.pop()) if len(fitting) == 1 else None


def as_block(sizes: object) -> list[Pair]:
    """The block that a config's value stands for, if it is a valid one."""
    match sizes:
        case [int(height), int(width)] if height > 0 and width > 0:
            return [(height, width)]
    return []
