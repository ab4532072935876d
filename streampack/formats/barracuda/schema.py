"""The numbers that Barracuda's layers use, and its shapes of eight slots."""

from collections.abc import Sequence
from typing import Any

from streampack.formats.barracuda.barracuda_pb2 import Layer

VERSION = 20
ALIGN = 16
FIXED_BATCH = "some layers depend on the batch size, so the model only runs a batch of 1"
ITEM_SIZE = 4  # also for halves, as in Barracuda's own files

# Each run of names counts up from its key.
_TYPES = {
    0: "Nop Dense MatMul Dense3",
    20: "Conv2D DepthwiseConv2D Conv2DTrans Upsample2D",
    25: "MaxPool2D AvgPool2D GlobalMaxPool2D GlobalAvgPool2D Border2D Conv3D",
    33: "Upsample3D",
    39: "Border3D",
    50: "Activation ScaleBias Normalization LRN",
    60: "Dropout",
    64: "RandomNormal RandomUniform Multinomial OneHot TopKIndices TopKValues NonZero Range RoiAlign",
    100: "Add Sub Mul Div Pow",
    110: "Min Max Mean",
    124: "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    140: "Greater GreaterEqual Less LessEqual Equal LogicalOr LogicalAnd LogicalNot LogicalXor Where Sign",
    160: "Pad2DReflect Pad2DSymmetric Pad2DEdge ArgMax ArgMin",
    199: "ConstantOfShape Flatten Reshape Transpose",
    205: "Gather DepthToSpace SpaceToDepth Expand Resample2D Concat StridedSlice Tile Shape",
    214: "NonMaxSuppression LSTM ScatterND",
    255: "Load",
}
_ACTIVATIONS = {
    0: "None Relu Softmax Tanh Sigmoid Elu Relu6 LeakyRelu Selu Swish LogSoftmax Softplus Softsign PRelu",
    21: "HardSigmoid",
    100: "Abs Neg Ceil Clip Floor Round",
    110: "Reciprocal Sqrt Pow Exp Log",
    200: "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Erf",
}
TYPES, ACTIVATIONS = (
    {name: number for first, names in runs.items() for number, name in enumerate(names.split(), first)}
    for runs in (_TYPES, _ACTIVATIONS)
)
TYPE_NAMES = {number: name for name, number in TYPES.items()}

# For each rank, the slots of its axes. The batch is 2, and the height, the width and the channels 5 to 7.
SLOTS = (
    (),
    (2,),
    (2, 7),
    (2, 6, 7),
    (2, 5, 6, 7),
    (2, 4, 5, 6, 7),
    (2, 3, 4, 5, 6, 7),
    tuple(range(1, 8)),
    tuple(range(8)),
)


def slotted(numbers: Sequence[int], rest: int = 1) -> list[int]:
    """Spread one number for each axis over the eight slots. The unused slots get `rest`."""
    given = dict(zip(SLOTS[len(numbers)], numbers, strict=True))
    return [given.get(slot, rest) for slot in range(8)]


def shortened(shape: Sequence[int]) -> tuple[int, ...]:
    """An eight-slot shape as N, H, W, C, or unchanged if it uses other slots."""
    image = tuple(shape[slot] for slot in SLOTS[4])
    return image if slotted(image) == list(shape) else tuple(shape)


def new_layer(name: str, kind: str, **fields: Any) -> Layer:
    defaults: dict[str, Any] = {"axis": -1, "alpha": 1}
    return Layer(name=name, type=TYPES[kind], **defaults | fields)
