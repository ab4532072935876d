"""The lists whose elements ONNX's Loop collects itself.

Any other list is copied in each turn that writes to it.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from streampack.formats.tensorflow.nodes import FlatNode
from streampack.formats.tensorflow.translation.lists import Item, Items, TensorList, placed
from streampack.graph.building.builder import Builder
from streampack.graph.building.wires import Value, Wire


class Write(NamedTuple):
    """What each turn of a loop puts into a list."""

    first: TensorList  # the list before the loop
    element: Wire
    # None if the list starts unset, and each turn sets its next element.
    place: Wire | None = None

    def parts(self, build: Builder) -> list[Wire]:
        """The body's outputs for this list."""
        wires = [self.element, self.place] if self.place else [self.element]
        # ONNX Runtime only checks that the elements have one size in bytes, so we compare their shapes.
        if Value(self.element).sizes.count(None) > 1:
            wires.append(build.shape(Value(self.element)))
        return wires

    def finished(self, build: Builder, last: TensorList, stacks: list[Wire]) -> TensorList:
        """The list after the loop, from its other fields and what the Loop has made of the parts."""
        elements, *others = stacks
        places = others.pop(0) if self.place else None
        if others:
            elements = _if_all_equal(build, others[0], elements)
        if places is None:
            return replace(last, rows=elements)
        return placed(
            build, replace(last, rows=self.first.rows, is_full=self.first.is_full), places, elements
        )


def collected_lists(loop: FlatNode, given: Items, before: Items, after: Items) -> dict[int, Write]:
    """Those that the loop never reads, and in which each turn sets another element.

    The three others hold the loop's variables before it starts, and before and after a turn.
    """
    condition, body = loop.regions
    # Asking for a list's length reads none of its rows.
    reading = (node for node in body.nodes if node.op != "TensorListLength")
    readers = Counter([*(port for node in reading for port in node.inputs), *body.results.values()])
    makers = {(node.name, 0): node for node in body.nodes}
    positions = {(name, 0): at for at, name in body.arguments.items()}

    def write_of(node: FlatNode, first: TensorList, element: Wire) -> Write | None:
        is_empty = first.rows is None and _number(first.length) == 0
        if node.op != "TensorListSetItem":
            return Write(first, element) if node.op == "TensorListPushBack" and is_empty else None
        own_list, index = node.inputs[:2]
        if (size := makers.get(index)) and (size.op, size.inputs) == ("TensorListLength", [own_list]):
            return Write(first, element) if is_empty else None
        counter = positions.get(index, -1)
        start, old, new = (items.get(counter) for items in (given, before, after))
        if not (isinstance(start, Value) and isinstance(old, Value) and isinstance(new, Value)):
            return None
        stride = _stride(old.wire, new.wire)
        if first.rows is None and (_number(start.wire), stride) == (0, 1):
            return Write(first, element)
        is_whole = first.is_full and not node.attributes.get("resize_if_index_out_of_bounds")
        return Write(first, element, old.wire) if stride and (first.rows is None or is_whole) else None

    found = {}
    for at, port in body.results.items():
        first, new, node = given[at], after[at], makers.get(port)
        if not (isinstance(first, TensorList) and isinstance(new, TensorList) and node and new.last_written):
            continue
        is_unread = readers[node.inputs[0]] == readers[port] == 1 and at not in condition.arguments
        if (
            is_unread
            and positions.get(node.inputs[0]) == at
            and (write := write_of(node, first, new.last_written))
        ):
            found[at] = write
    return found


def stacked(part: Wire, label: str) -> Wire:
    """The output of a Loop that has this part of each turn."""
    return Wire(part.dtype, (None, *Value(part).sizes), label)


def without_rows(item: Item) -> TensorList:
    assert isinstance(item, TensorList)
    return replace(item, rows=None, is_full=False)


def _stride(old: Wire, new: Wire) -> int | None:
    """How much each turn adds to a counter, if that is constant."""
    step = new.maker
    if step is None or step.op not in ("Add", "Sub") or old.shape != ():
        return None
    left, right = step.inputs
    if left is old and (number := _number(right)) is not None:
        return number if step.op == "Add" else -number
    return _number(left) if right is old and step.op == "Add" else None


def _number(wire: Wire | None) -> int | None:
    return int(wire.array) if wire and wire.shape == () and wire.array is not None else None


def _if_all_equal(build: Builder, shapes: Wire, rows: Wire) -> Wire:
    """The rows, through a Gather that fails if the shapes differ."""
    differences = build("Abs", build("Sub", shapes, build("Slice", shapes, [0], [1], [0])))
    own = build("Unsqueeze", build("Shape", rows), [0])
    result = build.reshape(rows, build("Gather", own, build("ReduceSum", differences, keepdims=0)))
    result.shape = rows.shape
    return result
