"""Which inputs of a graph's ops are shapes."""

from onnx import ModelProto

from streampack.graph import walk

# The positions of an op's inputs that are shapes, axes or counts.
_SHAPE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(0, None)),
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Slice", "Split", "SplitToSequence"), slice(1, None)),
    **dict.fromkeys(("CenterCropPad", "Col2Im", "Squeeze", "Tile", "TopK"), slice(1, None)),
    **dict.fromkeys(("Unsqueeze", "Upsample"), slice(1, None)),
    **dict.fromkeys(("OneHot", "Pad"), slice(1, None, 2)),
}


def shape_inputs(op_type: str) -> slice | None:
    return slice(1, None) if op_type.startswith("Reduce") else _SHAPE_INPUTS.get(op_type)


def shape_operands(model: ModelProto) -> set[str]:
    """The names of the values that ops read as shapes, which runtimes need at load time.

    The inputs of Identity ops that lead to them count too, since runtimes remove those ops first.
    """
    operands: set[str] = set()
    origins: dict[str, list[str]] = {}
    functions = {(function.domain, function.name): function for function in model.functions}
    for node in walk.nodes(model):
        op_type = node.op_type
        if functions and (function := functions.get((node.domain, op_type))):
            pairs = [*zip(function.input, node.input, strict=False)]
            for value, origin in (*pairs, *zip(node.output, function.output, strict=False)):
                origins.setdefault(value, []).append(origin)
        elif positions := shape_inputs(op_type):
            operands.update(node.input[positions])
        elif op_type == "Identity":
            for output in node.output[:]:
                origins.setdefault(output, []).extend(node.input[:])
    pending = list(operands)
    while pending:
        found = origins.pop(pending.pop(), [])
        operands.update(found)
        pending += found
    return operands
