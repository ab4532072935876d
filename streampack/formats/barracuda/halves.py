"""Keeping a net's arithmetic in f32 although its file holds halves."""

import numpy as np

from streampack.core.errors import ConversionError
from streampack.formats.barracuda.net import WITH_DATASETS, Net
from streampack.graph.building.wires import Array
from streampack.graph.lowering.net import Edge


def fits_halves(numbers: Array) -> bool:
    """Above 2,048 a half lacks the odd numbers."""
    with np.errstate(over="ignore"):
        return np.array_equal(numbers, numbers.astype(np.float16))


def compute_in_floats(net: Net, carrier: Edge) -> None:
    """A layer's result has the type of its first operand. `carrier` is an input, and so has floats."""
    ops, net.ops, net.label = net.ops, [], "widened"
    zero = net.zeros(carrier, 1)
    exact: dict[Edge, Edge] = {}

    def widened(edge: Edge) -> Edge:
        return net.op("Add", [zero, edge], edge.shape)

    for op in ops:
        for index, edge in enumerate(op.inputs[: 1 if op.type in WITH_DATASETS else None]):
            if not edge.weight:
                continue
            numbers = edge.weight.array
            if numbers is not None and numbers.size == 1:
                # Such as an epsilon or a token's id, which a half would lose. A clip has it as an f32.
                if edge not in exact:
                    exact[edge] = net.activation(
                        "Clip", zero, alpha=float(numbers.item()), beta=float(numbers.item())
                    )
                op.inputs[index] = exact[edge]
            elif edge.is_integer and (numbers is None or not fits_halves(numbers)):
                raise ConversionError(
                    f"f16 cannot hold the indexes or integers in {edge.name!r}; use --dtype f32"
                )
            elif index == 0 and op.type != "Gather":
                op.inputs[0] = widened(edge)
        if op.type == "Gather" and op.inputs[0].weight:  # its result is smaller than its table
            picked = net.op(op.type, op.inputs, op.output.shape, **op.arguments)
            op.type, op.inputs, op.arguments = "Add", [zero, picked], {}
        net.ops.append(op)
