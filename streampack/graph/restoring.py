"""Moving the ops that restore a narrow weight to where they cost least.

ONNX Runtime runs a DequantizeLinear each time, unless a MatMul or a Gemm takes its result as it is: then it
multiplies with the integers. It runs a Cast once, and keeps the result. Either way a whole table would exist
in f32, only for a few rows to be looked up. So rows are gathered first, and a table that is tied to an
output layer is transposed first. Other transposed weights are left alone, since the runtime's integer product
rounds the activations too.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto

from streampack.core.tensors import Tensor
from streampack.graph import dataflow, walk
from streampack.graph.constants import scalar_value
from streampack.graph.dataflow import Op, Scope, Value
from streampack.recipes.cast import Cast
from streampack.recipes.int8 import Quantized


class _Restored(NamedTuple):
    """How a value is made from a stored weight."""

    stored: Value
    order: tuple[int, ...]  # of the stored axes
    scales: str | None = None
    scale_axis: int = 0  # among the stored axes
    casts: tuple[NodeProto, ...] = ()

    @property
    def is_transposed(self) -> bool:
        return self.order != tuple(sorted(self.order))


def restore_late(model: ModelProto, tensors: Mapping[str, Tensor]) -> None:
    """Change in place a graph that restores its converted tensors with a Cast or a DequantizeLinear."""
    narrow = {name for name, tensor in tensors.items() if isinstance(tensor, Cast | Quantized)}
    if not narrow or not any(node.op_type in ("Gather", "Slice") for node in walk.nodes(model)):
        return
    main = dataflow.resolve(model)
    mover = _Mover(walk.value_names(model), tensors)
    for value in main.all_values():
        if value.constant and walk.placeholder_name(value.constant) in narrow:
            mover.restored[value] = _Restored(value, tuple(range(len(value.constant.dims))))
    for op in main.all_ops():
        mover.follow(op)
    scopes = list(main.all_scopes())
    nodes = {scope: [node for op in scope.ops for node in mover.rewritten(op, scope)] for scope in scopes}
    if mover.bypassing:
        unread = {id(op.node) for op in mover.unread()}
        for scope in scopes:
            walk.keep_only(scope.body.node, [node for node in nodes[scope] if id(node) not in unread])
        mover.unshare_scales(model, main)
    main.release()


class _Mover:
    def __init__(self, taken: set[str], tensors: Mapping[str, Tensor]) -> None:
        self._taken, self._tensors = taken, tensors
        self._tables: set[Value] = set()
        self.restored: dict[Value, _Restored] = {}
        # The inputs that now start from the stored weight.
        self.bypassing: set[tuple[Op, int]] = set()
        self._transposed: dict[tuple[Scope, Value, tuple[int, ...]], str] = {}
        self._nodes: list[NodeProto] = []
        self._before_products: list[NodeProto] = []

    def follow(self, op: Op) -> None:
        if (weight := self._input(op, 0)) and op.outputs and op.outputs[0]:
            if following := _after(op, weight):
                self.restored[op.outputs[0]] = following
            elif op.kind == "Gather":
                self._tables.add(weight.stored)

    def _input(self, op: Op, index: int) -> _Restored | None:
        value = op.inputs[index] if index < len(op.inputs) else None
        return self.restored.get(value) if value else None

    def rewritten(self, op: Op, scope: Scope) -> list[NodeProto]:
        self._scope, self._nodes = scope, []
        first, second = self._input(op, 0), self._input(op, 1)
        move = {("Gather", 2): self._gather_first, ("Slice", 4): self._slice_first}.get(
            (op.kind, min(len(op.inputs), 4))
        )
        if first and move and op.outputs and move(op, first):
            self.bypassing.add((op, 0))
            return self._nodes
        is_tied = second and second.stored in self._tables and len(second.order) == 2
        # ONNX Runtime 1.24 fuses these in a subgraph too, and then misses the outer scales.
        if second and second.scales and is_tied and scope.outer is None:
            if op.kind == "MatMul" and second.is_transposed:
                self._transpose_first(op, second)
            elif op.kind == "Gemm" and op.attribute("transB"):
                next(item for item in op.node.attribute if item.name == "transB").i = 0
                self._transpose_first(op, second._replace(order=second.order[::-1]))
        return [*self._nodes, op.node]

    def unread(self) -> list[Op]:
        """The restoring ops that are no longer needed."""
        found, gone = [], set(self.bypassing)
        for value in reversed(self.restored):
            is_unread = value.readers and gone.issuperset(value.readers) and not value.is_exposed
            if is_unread and value.maker and value.constant is None:
                found.append(value.maker)
                gone.add((value.maker, 0))
        return found

    def unshare_scales(self, model: ModelProto, main: Scope) -> None:
        """Give each moved DequantizeLinear its own initializer of scales.

        The runtime does not fuse the op if another reads its scales too. The copies point at the same bytes.
        """
        nodes = walk.nodes(model) if self._before_products else ()
        readers = Counter(name for node in nodes for name in node.input[:])
        for node in self._before_products:
            if readers[scales := node.input[1]] > 1 and (original := main.values[scales].constant):
                readers[scales] -= 1
                copy = main.body.initializer.add()
                copy.CopyFrom(original)
                copy.name = node.input[1] = self._name(scales)

    def _gather_first(self, op: Op, table: _Restored) -> bool:
        axis, rank, (_, indexes) = op.attribute("axis", 0), len(table.order), op.node.input
        if not (table.scales or table.casts) or not isinstance(axis, int) or not -rank <= axis < rank:
            return False
        axis, result = axis % rank, op.node.output[0]
        op.node.input[0] = self._in_order(table)
        op.node.output[0] = rows = self._name(f"{result}__stored")
        self._nodes.append(op.node)
        scale_axis = table.order.index(table.scale_axis)
        if table.scales and scale_axis != axis:
            # The indexes' axes replace the gathered one. Their number may be unknown, so a later axis is
            # counted from the end.
            scale_axis -= rank * (scale_axis > axis)
            rows = self._add("DequantizeLinear", [rows, table.scales], result, axis=scale_axis)
        elif table.scales:
            scales = self._add("Gather", [table.scales, indexes], result)
            if inner_axes := range(axis + 1 - rank, 0):
                axes = self._add("Constant", [], result)
                self._nodes[-1].attribute.add(name="value_ints", type=AttributeProto.INTS, ints=inner_axes)
                scales = self._add("Unsqueeze", [scales, axes], result)
            rows = self._add("Mul", [self._add("Cast", [rows], result, to=TensorProto.FLOAT), scales], result)
        self._cast(rows, table)
        self._nodes[-1].output[0] = result
        return True

    def _slice_first(self, op: Op, table: _Restored) -> bool:
        """Slice before restoring, for a table of positions that is cut to the input's length."""
        axis, result = scalar_value(op.inputs[3], self._tensors), op.node.output[0]
        if not table.scales or axis is None or all(value and value.constant for value in op.inputs[1:3]):
            return False
        scales, scale_axis = table.scales, table.order.index(table.scale_axis)
        if int(axis) % len(table.order) == scale_axis:
            _, start, end, _, *steps = op.node.input
            scales = self._add("Slice", [scales, start, end, *(["", *steps] if steps else [])], result)
        op.node.input[0] = self._in_order(table)
        op.node.output[0] = rows = self._name(f"{result}__stored")
        self._nodes.append(op.node)
        self._cast(self._add("DequantizeLinear", [rows, scales], result, axis=scale_axis), table)
        self._nodes[-1].output[0] = result
        return True

    def _transpose_first(self, op: Op, weight: _Restored) -> None:
        assert weight.scales
        inputs, axis = [self._in_order(weight), weight.scales], weight.order.index(weight.scale_axis)
        dequantized = self._add("DequantizeLinear", inputs, op.node.input[1], axis=axis)
        self._before_products.append(self._nodes[-1])
        op.node.input[1] = self._cast(dequantized, weight)
        self.bypassing.add((op, 1))

    def _in_order(self, weight: _Restored) -> str:
        """The name of the stored weight with its axes in `order`. The runtime transposes it once, on load."""
        name, key = weight.stored.name, (self._scope, weight.stored, weight.order)
        if weight.is_transposed and key not in self._transposed:
            self._transposed[key] = self._add("Transpose", [name], name)
            self._nodes[-1].attribute.add(name="perm", type=AttributeProto.INTS, ints=weight.order)
        return self._transposed.get(key, name)

    def _cast(self, name: str, weight: _Restored) -> str:
        for cast in weight.casts:
            name = self._add("Cast", [name], name)
            self._nodes[-1].attribute.extend(cast.attribute)
        return name

    def _name(self, name: str) -> str:
        return walk.fresh_name(name, self._taken)

    def _add(self, op_type: str, inputs: list[str], label: str, **integers: int) -> str:
        name = self._name(f"{label}__{op_type.lower()}")
        self._nodes.append(walk.add_node(self._scope.body, op_type, inputs, name, **integers))
        return name


def _after(op: Op, weight: _Restored) -> _Restored | None:
    """Describe the op's result. None if the op does more than restore or transpose the weight."""
    if op.kind == "Identity":
        return weight
    if op.kind == "Cast":
        return weight._replace(casts=(*weight.casts, op.node))
    if op.kind == "DequantizeLinear" and op.inputs[0] is weight.stored:
        axis = op.attribute("axis")
        return weight._replace(scales=op.node.input[1], scale_axis=axis) if isinstance(axis, int) else None
    if op.kind == "Transpose":
        order = op.attribute("perm", sorted(weight.order, reverse=True))
        if isinstance(order, list) and sorted(order) == sorted(weight.order):
            return weight._replace(order=tuple(weight.order[axis] for axis in order))
    return None
