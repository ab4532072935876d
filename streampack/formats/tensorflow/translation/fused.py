"""The ops that optimize_for_inference fuses from several. Each is translated as its original ops."""

from dataclasses import replace
from typing import Any

from streampack.formats.tensorflow.translation.call import TABLE, Call, Result, translates
from streampack.graph.building.wires import Value


def _as_op(call: Call, op: str, *inputs: Value, **attributes: Any) -> Value:
    node = replace(call.node, op=op, attributes=call.node.attributes | attributes)
    result = TABLE[op](replace(call, node=node, inputs=list(inputs)))
    assert isinstance(result, Value)
    return result


@translates("FusedPadConv2D FusedResizeAndPadConv2D")
def padded_convolution(call: Call) -> Result:
    x, *size, paddings, kernel = call.inputs
    if size:
        corners = call.attribute("resize_align_corners", False)
        resized = _as_op(call, "ResizeBilinear", x, *size, align_corners=corners)
        x = resized._replace(wire=call.build.cast(resized.wire, x.dtype))
    # A resize alone is fused with paddings of zero.
    if (margins := paddings.wire.array) is None or margins.any():
        x = _as_op(call, "MirrorPad", x, paddings)
    return _as_op(call, "Conv2D", x, kernel)
