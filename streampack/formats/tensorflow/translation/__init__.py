"""Translating a TensorFlow graph to standard ONNX ops."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np

from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.model import Model, Translation
from streampack.core.options import Options
from streampack.formats.tensorflow.graphdef_pb2 import Graph
from streampack.formats.tensorflow.translation import (
    arrays,
    convolutions,
    einsum,
    elementwise,
    fused,
    generating,
    images,
    layouts,
    normalization,
    pooling,
    quantization,
    reductions,
    slicing,
)
from streampack.formats.tensorflow.translation.call import TABLE, Call
from streampack.formats.tensorflow.translation.ends import FIXED, Ends, find_ends
from streampack.formats.tensorflow.translation.flatten import SWITCHES, FlatNode, Port
from streampack.formats.tensorflow.translation.widening import INT32, WideningBuilder
from streampack.formats.unread import FREEZING
from streampack.graph.building.builder import weight
from streampack.graph.building.finishing import finish
from streampack.graph.building.folding import described
from streampack.graph.building.wires import Faults, UnsupportedError, Value, Wire
from streampack.graph.onnx_graph import onnx_graph

# Importing these modules registers their functions in TABLE.
_FAMILIES = (
    *(arrays, convolutions, einsum, elementwise, fused, generating, images, layouts),
    *(normalization, pooling, quantization, reductions, slicing),
)
_WAY_OUT = "--output-node or --input-node cuts the graph short of them, and --weights-only drops it"
_NOT_CONSTANT = "its condition is not constant; --input-node NAME=false gives a placeholder a value"
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_LOOPS = ("Enter", "RefEnter", "While", "StatelessWhile")
_MERGES = ("Merge", "RefMerge")


def translate(graph: Graph, model: Model, options: Options, file: Blob, wanted: Translation) -> Model:
    ends = find_ends(graph, model, options)
    if variables := [node.name for node in ends.nodes if node.op in _VARIABLES]:
        raise ConversionError(
            f"the graph is not frozen: the variables {name_some(variables)} hold no values; {FREEZING}"
        )
    build = WideningBuilder(keeps_limits=wanted.keeps_limits, is_for_onnxruntime=not wanted.is_lowered)
    translator = _Translator(model, ends, build)
    inputs, outputs, notes = translator.inputs, translator.run(), ends.notes
    del ends, translator  # they take as much memory as the graph that is still to be made
    translated = finish(build, inputs, outputs, file)
    build.release()
    onnx_graph(translated).is_channels_last = True
    return replace(translated, notes=model.notes + notes)


class _Translator:
    def __init__(self, model: Model, ends: Ends, build: WideningBuilder) -> None:
        self._model, self._ends, self.build = model, ends, build
        self.inputs = {given.name: given.wire for given in ends.inputs.values()}
        self._values: dict[Port, Value] = {port: Value(given.wire) for port, given in ends.inputs.items()}
        self._calls: dict[str, Call] = {}
        self._readers = Counter(
            [*(port for node in ends.nodes for port in node.inputs), *ends.outputs.values()]
        )
        # The outputs of a branch that a constant condition never takes.
        self._dead: set[Port] = set()
        self._dead_nodes: set[str] = set()
        # A node that depends on a failed one is not translated. Only its op is looked up in TABLE.
        self._faults = Faults()

    def run(self) -> dict[str, Wire]:
        for node in self._ends.nodes:
            self.build.label = node.name
            try:
                self._translate(node)
            except UnsupportedError as cause:
                self._faults.add(node.op, node.name, cause)
        self._calls.clear()  # each refers back to this object
        if self._faults:
            raise ConversionError(self._refusal())
        outputs = {}
        for name, port in self._ends.outputs.items():
            if port not in self._values:
                raise UsageError(
                    f"the output {name!r} has no value: its op has no such result, or is never reached"
                )
            self.build.label = name
            outputs[name] = self.build.wire(self._values[port])
        return outputs

    def _refusal(self) -> str:
        loops = [name for (op, _), names in self._faults.items() if op in _LOOPS for name in names]
        parts = [f"a while loop at {loops[0]!r} (unroll it)"] if loops else []
        of_loops = (*_LOOPS, *SWITCHES, *_MERGES, "Exit", "NextIteration", "LoopCond") if loops else ()
        parts += Faults(
            (key, names) for key, names in self._faults.items() if key[0] not in of_loops
        ).listed()
        return f"cannot translate {'; '.join(parts)}. {_WAY_OUT}"

    def _is_dead(self, port: Port) -> bool:
        return port in self._dead or port[0] in self._dead_nodes

    def _translate(self, node: FlatNode) -> None:
        ports = [port for port in node.inputs if not self._is_dead(port)]
        if node.inputs and (not ports if node.op in _MERGES else len(ports) < len(node.inputs)):
            self._dead_nodes.add(node.name)
        elif node.op == FIXED:
            self._values[node.name, 0] = Value(self.build.constant(**node.attributes))
        elif node.op == "Const":
            if node.tensor in self._model.tensors:
                self._values[node.name, 0] = Value(
                    weight(self._model.tensors[node.tensor].source, node.tensor)
                )
            else:
                raise UnsupportedError(f"it holds {self._model.skipped[node.tensor]}")
        elif node.op not in TABLE and node.op not in (*SWITCHES, *_MERGES):
            raise UnsupportedError(self._ends.unusable.get(node.name, ""))
        elif missing := [port for port in ports if port not in self._values]:
            if not self._faults:
                raise UnsupportedError(f"it reads {missing[0][0]}:{missing[0][1]}, which is not translated")
        else:
            call = Call(
                self.build,
                node,
                [self._values[port] for port in ports],
                lambda index: self._maker(ports[index]),
            )
            self._keep(call)

    def _maker(self, port: Port) -> Call | None:
        return None if port in self._ends.inputs else self._calls.get(port[0])

    def _keep(self, call: Call) -> None:
        node, first = call.node, len(self.build.steps)
        results = self._results(call)
        self._calls[node.name] = call
        # --ranges looks values up by name, so only a result may have the node's name.
        made = {wire for step in self.build.steps[first:] for wire in step.outputs if not wire.is_constant}
        for wire in made:
            wire.label = f"{node.name}/{wire.maker and wire.maker.op}"
        for index, value in enumerate(results):
            if value.wire in made:
                made.remove(value.wire)
                value.wire.label = f"{node.name}:{index}" if index else node.name
            value.wire.is_shared |= self._readers[node.name, index] > 1
            self._values.setdefault((node.name, index), value)

    def _results(self, call: Call) -> list[Value]:
        """Run the node's translating function.

        It can fail anywhere on a node that TensorFlow would reject.
        """
        op = call.node.op
        with (
            suppress(LookupError, TypeError, ValueError, AttributeError, ArithmeticError),
            np.errstate(all="ignore"),
        ):
            made = self._branch(call) if op in (*SWITCHES, *_MERGES) else TABLE[op](call)
            results = [made] if isinstance(made, Value | Wire) else made
            values = [Value(result) if isinstance(result, Wire) else result for result in results]
            if all(
                not order or wire.shape is None or len(wire.shape) == len(order) for wire, order in values
            ):
                return values
        raise UnsupportedError(
            f"its inputs do not fit each other or its attributes: {described(call.inputs)}"
        )

    def _branch(self, call: Call) -> list[Value]:
        """Resolve a Switch or a Merge whose condition is constant, as a frozen is_training flag leaves it."""
        if call.node.op in _MERGES:
            if len(call.inputs) > 1:
                raise UnsupportedError(_NOT_CONSTANT)
            taken = [self._is_dead(port) for port in call.node.inputs].index(False)
            return [call[0], Value(self.build.constant(taken, INT32))]
        if call[1].wire.array is None:
            raise UnsupportedError(_NOT_CONSTANT)
        self._dead.add((call.node.name, int(not call[1].wire.array)))
        return [call[0], call[0]]
