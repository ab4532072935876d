"""Which tensors keep their dtype because of what the graph uses them for."""

from collections.abc import Mapping

from streampack.core.dtypes import F16, INT8, DType
from streampack.core.model import Model
from streampack.core.statistics import ValueStatistics
from streampack.graph.constants import SMALLEST_NORMAL
from streampack.graph.purposes import Purpose
from streampack.weights.keeping import Reasons
from streampack.weights.screening import Screen

# Above this many elements a tensor is a weight, even if a predicted length depends on it.
_LARGEST_SHAPE = 64
# A softmax is sensitive to absolute errors, and above this value those of bf16 exceed 0.03.
_LARGEST_PLAIN_SCORE = 16


def keep_by_purpose(
    reasons: Reasons,
    model: Model,
    wanted: Mapping[str, DType],
    purposes: Mapping[str, list[Purpose]],
    screen: Screen,
) -> None:
    """Add a reason for each tensor that its new dtype would harm. A mask of 0 and 1 is exact in f16."""
    doubtful = {}
    for name, dtype in wanted.items():
        if name not in purposes or name in reasons:
            continue
        purpose, tensor = purposes[name][0], model.tensors[name]
        if purpose == Purpose.SCALE or (purpose == Purpose.SHAPE and tensor.count <= _LARGEST_SHAPE):
            reasons.binding[name] = purpose.value
        elif dtype == INT8:
            reasons.advisory[name] = purpose.value
        elif purpose != Purpose.ADDEND:
            doubtful[name] = dtype
    for name, statistics in screen.statistics(
        {name: model.tensors[name] for name in doubtful}, doubtful
    ).items():
        if harmed := [purpose for purpose in purposes[name] if is_harmed(purpose, statistics, wanted[name])]:
            reasons.advisory[name] = harmed[0].value


def is_harmed(purpose: Purpose, statistics: ValueStatistics, dtype: DType) -> bool:
    if statistics.error_norm == 0 or purpose == Purpose.ADDEND:
        return False
    if purpose == Purpose.MASK:
        return dtype.bits < 32 and max(-statistics.minimum, statistics.maximum) > _LARGEST_PLAIN_SCORE
    if purpose == Purpose.DIVISOR:
        return dtype == F16 and max(statistics.minimum, -statistics.maximum) < SMALLEST_NORMAL
    return True
