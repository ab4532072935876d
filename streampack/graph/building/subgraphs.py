"""Making the steps that own subgraphs, such as If and Loop."""

from collections.abc import Mapping, Sequence

from streampack.graph.building.builder import Builder
from streampack.graph.building.finishing import needed
from streampack.graph.building.wires import Step, Subgraph, Wire


def subgraph(steps: list[Step], inputs: Sequence[Wire], outputs: Sequence[Wire]) -> Subgraph:
    """Of the steps that the outputs need."""
    own = {wire for step in steps for wire in step.outputs if not wire.is_constant}
    unused, results, steps = set(own), [], list(steps)
    for wire in outputs:
        # ONNX wants each output to be made in the subgraph, and to have a name of its own.
        if wire not in unused:
            step = Step("Identity", wire.label, [wire], {})
            step.outputs.append(wire := Wire(wire.dtype, wire.shape, f"{wire.label}/Identity", step))
            steps.append(step)
            own.add(wire)
        unused.discard(wire)
        results.append(wire)
    steps = needed(steps, read := set(results))
    return Subgraph(list(inputs), steps, results, read.difference(own, inputs))


def add_owner(
    build: Builder, op: str, inputs: list[Wire | None], graphs: Mapping[str, Subgraph], outputs: list[Wire]
) -> None:
    """The caller knows the outputs' types and shapes, so nothing is inferred or folded."""
    step = Step(op, build.label, inputs, dict(graphs), outputs, origin=build.origin)
    for wire in outputs:
        wire.maker = step
    build.steps.append(step)
