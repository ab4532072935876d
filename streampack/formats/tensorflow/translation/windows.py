"""What convolutions, pooling and patches share: channels first, and the padding and places of a window."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streampack.formats.tensorflow.translation.call import Call, filled, padded
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import Order, Sizes, UnsupportedError, Value, Wire

_PAST_THE_END = 2**62


def to_channels_first(call: Call, value: Value, rank: int) -> tuple[Wire, Order, Sizes]:
    """The value with channels first, the order that gives that, and its sizes."""
    order = call.channels_first(rank)
    if value.of_rank(rank).rank != rank:
        raise UnsupportedError(f"its input has rank {value.rank}, not {rank}")
    wire = call.build.wire(value, order)
    return wire, order, Value(wire).sizes


def spatial(numbers: Sequence[int], order: Order) -> list[int]:
    if numbers and (len(numbers) != len(order) or min(numbers) < 1):
        raise UnsupportedError(f"its window needs {len(order)} positive numbers, and has {list(numbers)}")
    numbers = [numbers[axis] for axis in order] if numbers else [1] * len(order)
    if numbers[:2] != [1, 1]:
        raise UnsupportedError("it strides or pools over the batch or the channels")
    return numbers[2:]


class Window(NamedTuple):
    """Each list has one number for each spatial axis."""

    lengths: list[int]
    strides: list[int]
    dilations: list[int]
    # What comes before each axis, and then what comes after it. None stands for SAME.
    pads: list[int] | None

    @classmethod
    def of(
        cls,
        call: Call,
        order: Order,
        lengths: list[int],
        strides: Sequence[int],
        dilations: Sequence[int] = (),
    ) -> "Window":
        """The strides and dilations are as TensorFlow has them, with the batch and the channels."""
        padding = call.attribute("padding")
        pads: list[int] | None = [0] * 2 * len(lengths)
        if padding == "EXPLICIT":
            pads = (
                np.reshape(call.attribute("explicit_paddings"), (-1, 2))[list(order[2:])].T.ravel().tolist()
            )
        elif padding == "SAME":
            pads = None
        elif padding != "VALID":
            raise UnsupportedError(f"its padding {padding!r} is not SAME, VALID or EXPLICIT")
        return cls(lengths, spatial(strides, order), spatial(dilations, order), pads)

    @property
    def spans(self) -> list[int]:
        return [(length - 1) * step + 1 for length, step in zip(self.lengths, self.dilations, strict=True)]

    @property
    def axes(self) -> list[int]:
        return list(range(2, 2 + len(self.lengths)))

    def fixed_pads(self, x: Wire) -> list[int] | None:
        """The padding as numbers, or None if it depends on a size that is unknown."""
        if self.pads is not None:
            return self.pads
        totals = []
        for size, span, stride in zip(Value(x).sizes[2:], self.spans, self.strides, strict=True):
            if size is None and stride > 1 and span > 1:
                return None
            totals.append(max(0, span - ((size or 0) % stride or stride)))
        return [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]

    def padding(self, call: Call, x: Wire) -> dict[str, Any] | None:
        """ONNX's attributes for the padding, or None if the input has to be padded beforehand."""
        if call.attribute("padding") == "VALID":
            return {}
        if (pads := self.fixed_pads(x)) is not None:
            return {"pads": pads}
        # With a dilation, or a stride above the window, ONNX Runtime refuses auto_pad or shifts the window.
        is_plain = max(self.dilations) == 1 and not any(map(int.__lt__, self.lengths, self.strides))
        return {"auto_pad": "SAME_UPPER"} if is_plain else None

    def padded(self, build: Builder, x: Wire, number: Wire | None = None) -> Wire:
        if (pads := self.fixed_pads(x)) is not None:
            return padded(build, x, pads, 2, len(self.axes), number) if self.pads is None or any(pads) else x
        sizes = build("Gather", build.shape(Value(x)), self.axes)
        last = build("Add", build("Mod", build("Sub", sizes, 1), self.strides), 1)
        totals = build("Max", build("Sub", self.spans, last), 0)
        before = build("Div", totals, 2)
        return padded(build, x, build.join(before, build("Sub", totals, before)), 2, len(self.axes), number)

    def slices(self, build: Builder, x: Wire) -> list[Wire]:
        """For each element of the window, what it covers of a padded input as the window moves."""
        parts = []
        for place in np.ndindex(*self.lengths):
            starts = np.multiply(place, self.dilations).tolist()
            stops = [
                start + 1 - span or _PAST_THE_END for start, span in zip(starts, self.spans, strict=True)
            ]
            parts.append(build("Slice", x, starts, stops, self.axes, self.strides))
        return parts

    @property
    def extras(self) -> list[int]:
        """For each axis, the `extra` with which the window takes (size + extra) // stride places."""
        if self.pads is None:
            return [stride - 1 for stride in self.strides]
        return list((np.reshape(self.pads, (2, -1)).sum(axis=0) + self.strides - self.spans).tolist())

    def counts(self, sizes: Sequence[int | None]) -> list[int | None]:
        """How many places the window takes along each axis."""
        counts: list[int | None] = []
        for size, extra, stride in zip(sizes, self.extras, self.strides, strict=True):
            if size is not None and size + extra <= -stride:
                raise UnsupportedError(
                    f"its window of {self.spans} is larger than its input of {list(sizes)}"
                )
            counts.append(None if size is None else max(0, size + extra) // stride)
        return counts

    def empty_result(self, build: Builder, x: Wire, channels: int | None = None) -> Wire | None:
        """The result, if it is known to have no elements. ONNX Runtime would fail, or make up a row."""
        if 0 not in (channels, *self.counts(Value(x).sizes[2:])):
            return None
        shape = build.shape(Value(x))
        counts = build("Div", build("Add", build("Gather", shape, self.axes), self.extras), self.strides)
        depth = build("Gather", shape, [1]) if channels is None else channels
        return filled(
            build, build.constant(0, x.dtype), build.join(build("Gather", shape, [0]), depth, counts)
        )
