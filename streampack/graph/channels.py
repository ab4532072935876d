"""Which axis of a weight runs along the output channels of the op that uses it."""

from collections import Counter
from collections.abc import Iterator, Mapping

from onnx import ModelProto

from streampack.core.tensors import Tensor
from streampack.graph import dataflow, walk
from streampack.graph.dataflow import Op, Value

_PASSED_ON = ("Identity", "Cast", "CastLike", "Slice", "Split")


def channel_axes(model: ModelProto, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The channel axis of each tensor, by a majority vote of the ops that read it.

    Scales along any axis are valid, but those along the output channels give the smallest error.
    """
    axes, main = {}, dataflow.resolve(model)
    for value in main.all_values():
        if (name := walk.placeholder_name(value.constant)) and name in tensors:
            shape = tensors[name].shape
            votes = Counter(axis for _, axis in uses(value, len(shape)) if axis is not None)
            first_long = next((axis for axis, size in enumerate(shape) if size > 1), 0)
            axes[name] = votes.most_common(1)[0][0] if votes else first_long
    main.release()
    return axes


def uses(weight: Value, rank: int) -> Iterator[tuple[Op, int | None]]:
    """Each op that works on the weight, and the weight's channel axis if that op has one."""
    pending = [(weight, list(range(rank)))]
    while pending:
        value, origins = pending.pop()
        for op, index in value.readers:
            order = op.attribute("perm", range(rank)[::-1]) if op.kind == "Transpose" else range(rank)
            is_order = isinstance(order, list | range) and sorted(order) == list(range(rank))
            if op.kind in (*_PASSED_ON, "Transpose") and index == 0 and is_order:
                assert isinstance(order, list | range)
                pending += [
                    (made, [origins[axis] for axis in order])
                    for made in op.outputs
                    if made and made is not weight
                ]
            else:
                axis = _axis(op, index)
                yield op, origins[axis] if isinstance(axis, int) and -rank <= axis < rank else None


def _axis(op: Op, index: int) -> object:
    match op.node.op_type, index:
        case "Conv" | "FusedConv" | "DeformConv", 1:
            return 0
        case ("ConvTranspose", 1) | ("LSTM" | "GRU" | "RNN", 1 | 2):
            return 1
        case "Gemm" | "FusedGemm", 0:
            return 1 if op.attribute("transA") else 0
        case "Gemm" | "FusedGemm", 1:
            return 0 if op.attribute("transB") else 1
        case "MatMul", 0:
            return -2
        case "MatMul", 1:
            return -1
        case "Attention", 1 if op.node.domain.startswith(walk.CONTRIB_DOMAINS):
            return -1
        case "Gather", 0:
            return op.attribute("axis", 0)
    return None
