"""What the engine needs to know about a computed tensor. The actual ones are in the package `recipes`.

A Recipe is computed a chunk at a time, and a Conversion is a Recipe that only changes the dtype. A Reduction
needs all of its source at once. It can be an input of a Recipe, and can also be stored like any tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from streampack.core.tensors import Tensor, View

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Part(NamedTuple):
    """Elements `start` to `stop` of one of a recipe's inputs, counted in C order."""

    input: int
    start: int
    stop: int


# Given the index of the result's first element and the bytes of each part that `needs` named, it gives the
# result's bytes. Those only have to stay valid until its next call, and any beyond the range are dropped.
Kernel = Callable[[int, Sequence[memoryview]], memoryview]


class Recipe(Tensor):
    """A tensor that is computed from others, a chunk at a time."""

    __slots__ = ()

    # Whether `needs` starts with the same range of the first input, and names that input nowhere else.
    STREAMS_FIRST_INPUT: ClassVar[bool] = True
    # Whether each element depends only on that of one input, so that small tensors can share a call.
    IS_POINTWISE: ClassVar[bool] = False

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    @property
    def text(self) -> str:
        """All that decides the bytes besides the inputs, with a number to raise when the kernel changes."""
        raise NotImplementedError

    def needs(self, start: int, stop: int) -> list[Part]:
        """The parts of the inputs from which this range of the result is computed."""
        return [Part(index, start, stop) for index in range(len(self.inputs))]

    def kernel(self, name: str) -> Kernel:
        """One thread uses it, for one stretch of the tensor. `name` is for messages."""
        raise NotImplementedError

    @property
    def leaves(self) -> tuple[View, ...]:
        return tuple(leaf for tensor in self.inputs for leaf in tensor.leaves)

    @property
    def formula(self) -> str:
        return "".join(f"({tensor.formula}) " for tensor in self.inputs) + self.text

    @property
    def streamed(self) -> View | None:
        return self.inputs[0].streamed if self.STREAMS_FIRST_INPUT else None


class ConversionKernel(Protocol):
    def __call__(self, start: int, parts: Sequence[memoryview], /) -> memoryview: ...

    def restored(self) -> "NDArray[Any]":
        """The values that the last result stands for, from which the report gets the error."""


@dataclass(unsafe_hash=True, slots=True)
class Conversion(Recipe):
    """The values of `source` in another dtype. Any further input must follow from the source and the text."""

    source: Tensor = field()

    def kernel(self, name: str) -> ConversionKernel:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)

    @property
    def leaves(self) -> tuple[View, ...]:
        return self.source.leaves

    @property
    def formula(self) -> str:
        return self.source.formula + self.text

    @property
    def streamed(self) -> View | None:
        return self.source.streamed


class Space(Protocol):
    """Room for a reduction's result, which may be too large for memory. It starts as zeros."""

    def read(self, offset: int, size: int) -> bytes: ...

    def write(self, content: memoryview, offset: int) -> None: ...


class Accumulator(Protocol):
    def add(self, summary: Any) -> None:
        """Take in the next summary, in the order of the source."""

    def finish(self) -> str | None:
        """Complete the result. Returns what is wrong with the source, if no other recipe should use it."""


@dataclass(unsafe_hash=True, slots=True)
class Reduction(Tensor):
    """A tensor that needs all of `source`. The engine computes it once, in a pass of its own."""

    source: Tensor = field()

    @property
    def text(self) -> str:
        raise NotImplementedError

    def summarize(self, summary: Any, start: int, chunk: memoryview) -> Any:
        """Runs on a worker, and adds a chunk to a picklable summary. The first `summary` is None."""
        raise NotImplementedError

    def accumulator(self, name: str, result: Space, offset: int) -> Accumulator:
        """What joins the workers' summaries into the result, which is to start at `offset`."""
        raise NotImplementedError

    @property
    def leaves(self) -> tuple[View, ...]:
        return self.source.leaves

    @property
    def formula(self) -> str:
        return self.source.formula + self.text

    @property
    def streamed(self) -> None:
        return None
