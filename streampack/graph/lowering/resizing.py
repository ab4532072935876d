"""Reading the attributes of Resize and Upsample."""

from typing import Any, NamedTuple

import numpy as np

from streampack.graph.building.wires import Array, Order, UnsupportedError
from streampack.graph.lowering.net import CHANNELS_LAST, Node, shape_of

_MODES = ("asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel")


class Resizing(NamedTuple):
    order: Order  # the order of axes that puts the two resized ones in the middle
    mode: str
    rounding: str | None  # None for linear interpolation

    def positions(self, old: int, new: int) -> Array:
        """Where each new pixel lies among the old ones. Whole numbers, unless it is linear."""
        pixels, scale = np.arange(new, dtype=np.float32), np.float32(new / old)
        positions = {
            "asymmetric": pixels / scale,
            "align_corners": pixels * (old - 1) / max(new - 1, 1),
            "half_pixel": (pixels + 0.5) / scale - 0.5,
            "pytorch_half_pixel": ((pixels + 0.5) / scale - 0.5) * (new > 1),
        }[self.mode]
        rounded = {
            None: positions,
            "floor": np.floor(positions),
            "ceil": np.ceil(positions),
            "round_prefer_floor": np.ceil(positions - 0.5),
            "round_prefer_ceil": np.floor(positions + 0.5),
        }[self.rounding]
        return np.asarray(rounded.clip(0, old - 1), np.int32 if self.rounding else np.float32)


def resizing_of(node: Node[Any]) -> Resizing:
    is_old = node.op == "Upsample" or node.step.opset < 11
    old, new, method = shape_of(node.x), shape_of(node.result), node.attribute("mode", "nearest")
    mode = "asymmetric" if is_old else node.attribute("coordinate_transformation_mode", "half_pixel")
    scales, axes = node.setting("scales", 1 if is_old else 2), node.attribute("axes", range(node.rank))
    changed = {axis for axis in range(node.rank) if old[axis] != new[axis]}
    order = CHANNELS_LAST if changed <= {2, 3} else (0, 1, 2, 3)
    # If a scale gives no whole size, ONNX's coordinates follow the scale, but `positions` uses the sizes.
    is_exact = all(
        np.isclose(old[axis] * scale, new[axis], 1e-6)
        for axis, scale in zip(axes, scales or (), strict=False)
    )
    if node.rank != 4 or not changed <= set(order[1:3]):
        raise UnsupportedError("only an image's height and width can be resized")
    if method == "cubic" or mode not in _MODES:
        raise UnsupportedError(f"its mode {method if method == 'cubic' else mode} is not lowered")
    if not is_exact:
        raise UnsupportedError("its scales do not give whole sizes")
    if node.attribute("antialias"):
        raise UnsupportedError("antialiasing is not lowered")
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("keeping the aspect ratio is not lowered")
    if method != "nearest":
        return Resizing(order, mode, None)
    if is_old and any(map(int.__gt__, old, new)):
        raise UnsupportedError("before opset 11, runtimes disagree on how it shrinks")
    return Resizing(order, mode, "floor" if is_old else node.attribute("nearest_mode", "round_prefer_floor"))
