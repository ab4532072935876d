"""Giving the chosen ops f16 values, with a Cast wherever f16 and f32 meet.

A name keeps its type: the f16 form of a value gets a new one. So inputs, outputs and the signatures
of subgraphs need no change. Only a weight that nothing else reads changes its type in place.
"""

from collections.abc import Collection, Mapping

from onnx import ModelProto, NodeProto, TensorProto

from streampack.core import dtypes
from streampack.core.dtypes import DType
from streampack.core.errors import ConversionError
from streampack.core.tensors import Tensor
from streampack.graph import walk
from streampack.graph.channels import uses
from streampack.graph.constants import Need, need_of_tensor
from streampack.graph.dataflow import Op, Scope, Value
from streampack.graph.half.choice import TYPE_AGNOSTIC, Change
from streampack.recipes.cast import Cast

_SUFFIX = "__f16"
_WIDER = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BFLOAT16)


def rewrite(
    model: ModelProto,
    main: Scope,
    half: Mapping[Op, Change],
    widening: Collection[Op],
    tensors: Mapping[str, Tensor],
    requested: Mapping[str, DType],
    on_overflow: str,
) -> tuple[dict[str, Tensor], set[str]]:
    """Change the model in place. Returns the weights now stored in f16, and all that reach f16 ops.

    The ops in `widening` stay f32, but their weights may be stored in f16.
    """
    rewriter = _Rewriter(walk.value_names(model), half)
    casts: dict[str, Tensor] = {}
    narrowed = set()
    for name, values in _weights(main).items():
        view = tensors[name].source
        readers = [reader for value in values for reader in value.readers]
        is_half = [op in half and index in half[op][0] for op, index in readers]
        is_free = name not in requested and not any(value.is_exposed for value in values)
        others = [op for (op, _), reads_f16 in zip(readers, is_half, strict=True) if not reads_f16]
        if is_free and others and all(op in widening for op in others) and values[0].scope is main:
            casts[name] = Cast(view, dtypes.F16, on_overflow)  # the target adds the Cast that restores it
            continue
        if not any(is_half) and not any(
            op in half for value in values for op, _ in uses(value, len(view.shape))
        ):
            continue
        narrowed.add(name)
        if requested.get(name) == dtypes.INT8:
            continue
        if is_free and not others:
            casts[name] = Cast(view, dtypes.F16, on_overflow)
            for value in values:
                rewriter.store_in_f16(value)
        elif on_overflow != "inf" and need_of_tensor(view) == Need.RANGE:
            # This weight is cast when the model runs, where an overflow would go unnoticed.
            raise ConversionError(
                f"tensor {name!r} overflows in f16 arithmetic; keep it with --rule NAME=keep"
            )
    rewriter.rewrite(main)
    return casts, narrowed


def _weights(main: Scope) -> dict[str, list[Value]]:
    """The values that stand for each float weight. There are several if inlining repeated it."""
    found: dict[str, list[Value]] = {}
    for value in main.all_values():
        if value.type in _WIDER and (name := walk.placeholder_name(value.constant)) is not None:
            found.setdefault(name, []).append(value)
    return found


class _Rewriter:
    def __init__(self, taken: set[str], half: Mapping[Op, Change]) -> None:
        self._taken, self._half = taken, half
        self._f16_names: dict[Value, str] = {}
        # Values that so far exist only in f16.
        self._unrestored: set[Value] = set()
        self._nodes: dict[Scope, list[NodeProto]] = {}

    def store_in_f16(self, value: Value) -> None:
        assert value.constant
        value.constant.data_type = TensorProto.FLOAT16
        self._f16_names[value] = value.name
        if value.scope.outer and value.maker is None:
            # ONNX Runtime would confuse its own Cast of this with that of an outer value of the same name.
            value.constant.name = self._name_f16(value)
        self._unrestored.add(value)

    def rewrite(self, scope: Scope) -> None:
        nodes = self._nodes[scope] = []
        for op in scope.ops:
            inputs, outputs = self._half.get(op, ((), ()))
            for index, value in enumerate(op.inputs):
                if value and (index in inputs or (op.kind in TYPE_AGNOSTIC and value in self._unrestored)):
                    op.node.input[index] = self._in_f16(value)
                elif value:
                    self._restore(value)
            for subgraph in op.subgraphs:
                self.rewrite(subgraph)
            for index, made in enumerate(op.outputs):
                if made and index in outputs:
                    op.node.output[index] = self._name_f16(made)
                    self._unrestored.add(made)
            nodes.append(op.node)
        for value in scope.outputs:
            self._restore(value)
        body = scope.body
        infos = [info for info in body.value_info if scope.values.get(info.name) not in self._unrestored]
        walk.keep_only(body.node, self._nodes.pop(scope))
        walk.keep_only(body.value_info, infos)

    def _name_f16(self, value: Value) -> str:
        self._f16_names[value] = walk.fresh_name(value.name + _SUFFIX, self._taken)
        return self._f16_names[value]

    def _in_f16(self, value: Value) -> str:
        if value not in self._f16_names:
            self._cast(value, value.name, self._name_f16(value), TensorProto.FLOAT16)
        return self._f16_names[value]

    def _restore(self, value: Value) -> None:
        if value in self._unrestored:
            self._unrestored.remove(value)
            self._cast(value, self._f16_names[value], value.name, TensorProto.FLOAT)

    def _cast(self, value: Value, source: str, result: str, to: int) -> None:
        """Add the Cast to the graph that defines the value, and so outside any loop that reads it."""
        self._nodes[value.scope].append(walk.add_node(value.scope.body, "Cast", [source], result, to=to))
