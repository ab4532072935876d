"""One TensorFlow node as its translating function sees it, and the table of those functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from streampack.model import graphdef
from streampack.model.dtypes import DType
from streampack.passes.building.builder import Builder
from streampack.passes.building.wires import Order, UnsupportedError, Value, Wire
from streampack.passes.tensorflow.flatten import Flat

_REQUIRED = object()
TF_INT32, TF_INT64 = 3, 9


@dataclass
class Call:
    build: Builder
    node: Flat
    inputs: list[Value]
    # The call that made one of the inputs, for the few patterns that span several nodes.
    maker: "Callable[[int], Call | None]"

    def __getitem__(self, index: int) -> Value:
        return self.inputs[index]

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.node.attributes.get(name)
        if value is None and default is _REQUIRED:
            raise UnsupportedError(f"it lacks the attribute {name!r}")
        return default if value is None else value

    def dtype(self, name: str, default: Any = _REQUIRED) -> DType:
        number = self.attribute(name, default)
        if (dtype := graphdef.dtype_of(number)) is None:
            raise UnsupportedError(f"it works on {graphdef.type_name(number)}")
        return dtype

    def numbers(self, index: int, what: str) -> Any:
        """A constant input, as Python numbers."""
        if (array := self.build.wire(self.inputs[index]).array) is None:
            raise UnsupportedError(
                f"its {what} must be constant; a fixed shape in --input-node may make it so"
            )
        return array.tolist()

    def like(self, number: Any) -> Wire:
        """A constant of the first input's type."""
        return self.build.constant(number, self.inputs[0].dtype)

    def channels_first(self, rank: int) -> Order:
        """The order that gives ONNX's layout from that of the attribute data_format."""
        is_first = self.attribute("data_format", "").startswith("NC")
        if self.attribute("data_format", "").endswith("VECT_C"):
            raise UnsupportedError("its channels are packed in vectors")
        return tuple(range(rank)) if is_first else (0, rank - 1, *range(1, rank - 1))


Result = Value | Wire | Sequence[Value | Wire]
Translator = Callable[[Call], Result]
TABLE: dict[str, Translator] = {}


def translates(names: str) -> Callable[[Translator], Translator]:
    def register(function: Translator) -> Translator:
        TABLE.update(dict.fromkeys(names.split(), function))
        return function

    return register
