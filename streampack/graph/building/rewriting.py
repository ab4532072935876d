"""Changing a weight in memory, for the changes that the engine cannot make as it streams."""

from collections.abc import Callable

from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import Array, UnsupportedError, Wire, read_array

LARGEST_REWRITTEN = 1 << 20  # elements


def numbers_of(wire: Wire, purpose: str) -> Array:
    """All of a constant. `purpose` completes "it would have to be", in the refusal of a large one."""
    if wire.array is not None:
        return wire.array
    assert wire.tensor
    if wire.tensor.count > LARGEST_REWRITTEN:
        raise UnsupportedError(
            f"{wire.label!r} would have to be {purpose} in memory, and has {wire.tensor.count:,} elements; "
            f"the limit is {LARGEST_REWRITTEN:,}"
        )
    return read_array(wire.label, wire.tensor)


def rewritten(build: Builder, wire: Wire, purpose: str, rewrite: Callable[[Array], Array]) -> Wire:
    result = build.constant(rewrite(numbers_of(wire, purpose)), wire.dtype)
    result.label = wire.label
    return result
