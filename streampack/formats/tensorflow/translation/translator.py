"""Translating the nodes of a graph in their order, each with the function for its op."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from streampack.core.errors import ConversionError, UsageError
from streampack.core.model import Model
from streampack.formats.tensorflow.nodes import (
    BRANCH_ARGUMENT,
    FIXED,
    LOOP_ARGUMENT,
    MERGES,
    SWITCHES,
    FlatNode,
    Port,
    Region,
)
from streampack.formats.tensorflow.translation import lists
from streampack.formats.tensorflow.translation.call import TABLE, Call
from streampack.formats.tensorflow.translation.control import Control
from streampack.formats.tensorflow.translation.ends import Ends
from streampack.formats.tensorflow.translation.lists import Item, Items, TensorList
from streampack.formats.tensorflow.translation.widening import INT32
from streampack.graph.building.builder import Builder, weight
from streampack.graph.building.folding import described
from streampack.graph.building.wires import Faults, UnsupportedError, Value, Wire

_WAY_OUT = "--output-node or --input-node cuts the graph short of them, and --weights-only drops it"
_NOT_CONSTANT = (
    "its condition is not constant; --input-node NAME=false gives a placeholder a value, and a SavedModel of "
    "TensorFlow 2 needs none"
)
_OWN_OPS = ("Const", FIXED, BRANCH_ARGUMENT, *SWITCHES, *MERGES, *lists.MAKERS, *lists.USERS)
_CAUSES = {
    LOOP_ARGUMENT: "an output cannot lie inside a loop",
    "TensorArrayV3": "only the tensor lists of TensorFlow 2 are translated",
}
# A loop's nodes are translated a few times. Only loops in the conditions of loops come near these limits.
_MOST_REPEATS, _MOST_LEVELS = 200, 120


class _IncompleteError(Exception):
    """A region lacks a result because of a fault that has been noted."""


class Translator:
    def __init__(self, model: Model, ends: Ends, build: Builder) -> None:
        self.model, self.ends, self.build = model, ends, build
        self.control = Control(build, self._run_region, self._attempt)
        # A node that depends on a failed one is not translated. Only its op is looked up.
        self.faults = Faults()
        self._allowance, self._level = _MOST_REPEATS * len(ends.all_nodes), 0

    def run(self) -> dict[str, Wire]:
        scope = _Scope(self, self.ends.nodes, self.ends.outputs.values())
        scope.run()
        del self.control  # It refers back to this object.
        if self.faults:
            raise ConversionError(f"cannot translate {'; '.join(self.faults.listed())}. {_WAY_OUT}")
        outputs = {}
        for name, port in self.ends.outputs.items():
            if not isinstance(value := scope.value(port), Value):
                raise UsageError(
                    f"the output {name!r} is a list of tensors; choose the node that stacks it"
                    if value
                    else f"the output {name!r} has no value: its op has no such result, or is never reached"
                )
            self.build.label = name
            outputs[name] = self.build.wire(value)
        return outputs

    def _run_region(self, region: Region, given: Mapping[int, Item]) -> Items:
        self._allowance -= len(region.nodes)
        if self._allowance < 0 or self._level == _MOST_LEVELS:
            raise ConversionError("the graph's loops and branches nest too deeply; --weights-only drops it")
        scope, label = _Scope(self, region.nodes, region.results.values()), self.build.label
        for position, name in region.arguments.items():
            scope.keep((name, 0), given[position])
        self._level += 1
        scope.run()
        self.build.label, self._level = label, self._level - 1
        results = {at: value for at, port in region.results.items() if (value := scope.value(port))}
        if len(results) < len(region.results):
            raise _IncompleteError if self.faults else UnsupportedError("one of its results has no value")
        return results

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        faults, self.faults = self.faults, Faults()
        try:
            with suppress(_IncompleteError):
                yield
        finally:
            self.faults = faults

    def check_op(self, node: FlatNode) -> None:
        if not (node.regions or node.op in TABLE or node.op in _OWN_OPS):
            raise UnsupportedError(self.ends.unusable.get(node.name) or _CAUSES.get(node.op, ""))

    def check_ops_within(self, owner: FlatNode) -> None:
        """For an If or a While that cannot be translated, so that one message lists all unknown ops."""
        pending, seen = [owner], {owner}
        while pending:
            for node in (node for region in pending.pop().regions for node in region.nodes):
                if node not in seen:
                    seen.add(node)
                    pending.append(node)
                    try:
                        self.check_op(node)
                    except UnsupportedError as cause:
                        self.faults.add(node.op, node.name, cause)


class _Scope:
    """One translation of the outermost nodes, or of those of a region."""

    def __init__(self, translator: Translator, nodes: list[FlatNode], results: Iterable[Port]) -> None:
        self._translator, self._build, self._nodes = translator, translator.build, nodes
        self._inputs = translator.ends.inputs
        self._values: dict[Port, Item] = {}
        self._calls: dict[str, Call] = {}
        self._readers = Counter([*(port for node in nodes for port in node.inputs), *results])
        # The outputs of a Switch that a constant condition never takes, and all that follows from them.
        self._dead: set[Port] = set()
        self._dead_nodes: set[str] = set()

    def run(self) -> None:
        for node in self._nodes:
            self._build.label = node.name
            try:
                self._translate(node)
            except UnsupportedError as cause:
                self._translator.faults.add(node.op, node.name, cause)
            except _IncompleteError:
                self._translator.check_ops_within(node)
        self._calls.clear()  # each refers back to this object

    def value(self, port: Port) -> Item | None:
        return Value(self._inputs[port].wire) if port in self._inputs else self._values.get(port)

    def keep(self, port: Port, item: Item) -> None:
        if isinstance(item, Value):
            item.wire.is_shared |= self._readers[port] > 1
        self._values[port] = item

    def _is_dead(self, port: Port) -> bool:
        return port in self._dead or port[0] in self._dead_nodes

    def _translate(self, node: FlatNode) -> None:
        ports = [port for port in node.inputs if not self._is_dead(port)]
        if node.inputs and (not ports if node.op in MERGES else len(ports) < len(node.inputs)):
            self._dead_nodes.add(node.name)
            return
        self._translator.check_op(node)
        if node.op in ("Const", FIXED):
            self._values[node.name, 0] = Value(self._constant(node))
            return
        items = [item for item in map(self.value, ports) if item]
        if len(items) < len(ports):
            if self._translator.faults:
                raise _IncompleteError
            name, index = next(port for port in ports if not self.value(port))
            raise UnsupportedError(f"it reads {name}:{index}, which is not translated")
        if node.regions:
            given = dict(zip(node.positions, items, strict=True))
            for position, item in self._translator.control.translate(node, given).items():
                self.keep((node.name, position), item)
        elif node.op == BRANCH_ARGUMENT and items:  # An output of the model lies inside this branch.
            self.keep((node.name, 0), items[0])
        else:
            self._call(node, ports, items)

    def _constant(self, node: FlatNode) -> Wire:
        model = self._translator.model
        if node.op == FIXED:
            return self._build.constant(**node.attributes)
        if node.tensor not in model.tensors:
            raise UnsupportedError(f"it holds {model.skipped.get(node.tensor, 'no numbers')}")
        return weight(model.tensors[node.tensor].source, node.tensor)

    def _maker(self, port: Port) -> Call | None:
        return None if port in self._inputs else self._calls.get(port[0])

    def _call(self, node: FlatNode, ports: list[Port], items: list[Item]) -> None:
        own_list = items.pop(0) if node.op in lists.USERS and items else None
        values = [item for item in items if isinstance(item, Value)]
        if len(values) < len(items):
            raise UnsupportedError("it reads a list of tensors")
        call = Call(self._build, node, values, lambda index: self._maker(ports[index]))
        first = len(self._build.steps)
        results = self._results(call, own_list)
        self._calls[node.name] = call
        # --ranges looks values up by name, so only a result may have the node's name.
        made = {wire for step in self._build.steps[first:] for wire in step.outputs if not wire.is_constant}
        for wire in made:
            wire.label = f"{node.name}/{wire.maker and wire.maker.op}"
        for index, item in enumerate(results):
            if isinstance(item, Value) and item.wire in made:
                made.remove(item.wire)
                item.wire.label = f"{node.name}:{index}" if index else node.name
            self.keep((node.name, index), item)

    def _results(self, call: Call, own_list: Item | None) -> list[Item]:
        """Run the node's translating function.

        It can fail anywhere on a node that TensorFlow would reject.
        """
        op = call.node.op
        made: Item | Wire | Sequence[Value | Wire]
        with (
            suppress(LookupError, TypeError, ValueError, AttributeError, ArithmeticError),
            np.errstate(all="ignore"),
        ):
            if op in (*SWITCHES, *MERGES):
                made = self._branch(call)
            elif isinstance(own_list, TensorList):
                made = lists.USERS[op](call, own_list)
            else:
                made = lists.MAKERS[op](call) if op in lists.MAKERS else TABLE[op](call)
            if isinstance(made, TensorList):
                # The list still holds the tensors that went into it, and may be read many times.
                for wire in filter(None, (made.rows, made.last_written)):
                    wire.is_shared = True
                return [made]
            results = [made] if isinstance(made, Value | Wire) else made
            values = [Value(result) if isinstance(result, Wire) else result for result in results]
            if all(
                not order or wire.shape is None or len(wire.shape) == len(order) for wire, order in values
            ):
                return [*values]
        raise UnsupportedError(
            f"its inputs do not fit each other or its attributes: {described(call.inputs)}"
        )

    def _branch(self, call: Call) -> list[Value]:
        """Resolve a Switch or a Merge whose condition is constant, as a frozen is_training flag leaves it."""
        if call.node.op in MERGES:
            if len(call.inputs) > 1:
                raise UnsupportedError(_NOT_CONSTANT)
            taken = [self._is_dead(port) for port in call.node.inputs].index(False)
            return [call[0], Value(self._build.constant(taken, INT32))]
        if call[1].wire.array is None:
            raise UnsupportedError(_NOT_CONSTANT)
        self._dead.add((call.node.name, int(not call[1].wire.array)))
        return [call[0], call[0]]
