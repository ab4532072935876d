"""Keeping a net's arithmetic in f32 although its file holds halves."""

import numpy as np

from streampack.core.errors import ConversionError
from streampack.formats.barracuda.net import WITH_DATASETS, Net
from streampack.graph.building.wires import Array
from streampack.graph.lowering.net import Edge


def fits_halves(numbers: Array) -> bool:
    """Whether f16 holds all the numbers exactly. Above 2,048 it lacks the odd integers."""
    with np.errstate(over="ignore"):
        return np.array_equal(numbers, numbers.astype(np.float16))


def compute_in_floats(net: Net, model_input: Edge) -> None:
    """Rewrite the net so that no layer takes the type f16 from a weight.

    A layer's result has the type of its first operand, so such a weight is first added to an f32 zero. The
    zero is computed from `model_input`, because inputs are always f32.
    """
    ops, net.ops, net.label = net.ops, [], "widened"
    zero = net.zeros(model_input, 1)
    exact: dict[Edge, Edge] = {}

    def widened(edge: Edge) -> Edge:
        return net.op("Add", [zero, edge], edge.shape)

    for op in ops:
        for index, edge in enumerate(op.inputs[: 1 if op.type in WITH_DATASETS else None]):
            if not edge.weight:
                continue
            numbers = edge.weight.array
            if numbers is not None and numbers.size == 1:
                # f16 could lose a scalar such as an epsilon or a token id. A Clip holds its bounds in f32.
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
        # The result is widened instead of the table, which is larger.
        if op.type == "Gather" and op.inputs[0].weight:
            picked = net.op(op.type, op.inputs, op.output.shape, **op.arguments)
            op.type, op.inputs, op.arguments = "Add", [zero, picked], {}
        net.ops.append(op)
