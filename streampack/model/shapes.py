"""Which values of a graph decide a shape."""

from collections.abc import Collection

from onnx import ModelProto, NodeProto, TensorProto

from streampack.model import graph

# The positions of an op's inputs that are shapes, axes or counts.
_SHAPE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(0, None)),
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Slice", "Split", "SplitToSequence"), slice(1, None)),
    **dict.fromkeys(("CenterCropPad", "Col2Im", "Squeeze", "Tile", "TopK"), slice(1, None)),
    **dict.fromkeys(("Unsqueeze", "Upsample"), slice(1, None)),
    **dict.fromkeys(("OneHot", "Pad"), slice(1, None, 2)),
}

# What exporters compute scales and sizes with.
_SHAPE_ARITHMETIC = graph.op_set("""
    Abs Add Cast CastLike Ceil Clip Concat Div Expand Flatten Floor Gather Identity Max Min Mod Mul Neg Pow
    Reciprocal Reshape Round Slice Split Sqrt Squeeze Sub Tile Unsqueeze Where
""")


def shape_operands(model: ModelProto) -> set[str]:
    """Runtimes need these at load time. They remove Identity first, so the need passes through it."""
    return _traced(model, ["Identity"])


def shape_ingredients(model: ModelProto) -> set[str]:
    """The operands, and what they are computed from. Rounding one can change a shape."""
    return _traced(model, _SHAPE_ARITHMETIC)


def discrete_ingredients(model: ModelProto) -> set[str]:
    """Also what is computed in order to be rounded to an integer."""
    rounded = {
        name
        for node in graph.nodes(model)
        if node.op_type in ("Ceil", "Floor", "Round") or (node.op_type == "Cast" and _makes_integers(node))
        for name in node.input
    }
    return _traced(model, _SHAPE_ARITHMETIC, rounded)


def _makes_integers(cast: NodeProto) -> bool:
    return any(
        item.name == "to" and item.i in (TensorProto.INT32, TensorProto.INT64) for item in cast.attribute
    )


def _traced(model: ModelProto, through: Collection[str], also: Collection[str] = ()) -> set[str]:
    operands = set(also)
    origins: dict[str, list[str]] = {}
    functions = {(function.domain, function.name): function for function in model.functions}
    for node in graph.nodes(model):
        op_type = node.op_type
        if functions and (function := functions.get((node.domain, op_type))):
            pairs = [*zip(function.input, node.input, strict=False)]
            for value, origin in (*pairs, *zip(node.output, function.output, strict=False)):
                origins.setdefault(value, []).append(origin)
            continue
        if positions := slice(1, None) if op_type.startswith("Reduce") else _SHAPE_INPUTS.get(op_type):
            operands.update(node.input[positions])
        if op_type in through:
            for output in node.output[:]:
                origins.setdefault(output, []).extend(node.input[:])
    pending = list(operands)
    while pending:
        found = origins.pop(pending.pop(), [])
        operands.update(found)
        pending += found
    return operands
