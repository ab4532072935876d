"""Which tensors keep their dtype although the options would narrow them, and why."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from streampack.core.dtypes import F16, INT8, DType
from streampack.core.errors import ConversionError, name_some
from streampack.core.model import Model
from streampack.core.statistics import ValueStatistics
from streampack.recipes.cast import Cast
from streampack.weights.quantized import codes_and_scales
from streampack.weights.screening import Screen

if TYPE_CHECKING:
    from streampack.graph.purposes import Purpose

# Above this many elements a tensor is a weight, even if a predicted length depends on it.
_LARGEST_SHAPE = 64
# A softmax cares for absolute errors, and from here on those of bf16 exceed 0.03.
_LARGEST_PLAIN_SCORE = 16
# Weights are far smaller, but codes fill their type's range, which reaches 240 at least.
_LARGEST_PLAIN_WEIGHT = 32
_F16_SMALLEST_NORMAL = 2.0**-14
# A smaller tensor that is all but zero is likely a bias that training has switched off.
_SMALLEST_LOSS = 1024
TOO_WIDE = "int8 cannot span the range, and most values would become zero"


class Reasons:
    """For each tensor that should not be narrowed, the first reason that was found."""

    def __init__(self) -> None:
        self.binding: dict[str, str] = {}
        # A --rule overrides these.
        self.advisory: dict[str, str] = {}
        # Those whose values are too small, whichever reason they have.
        self.flushed: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self.binding or name in self.advisory

    def keeps(self, name: str, ruled: Collection[str]) -> bool:
        return name in self.binding or (name in self.advisory and name not in ruled)

    def notes(self, ruled: Collection[str]) -> list[str]:
        """One for each reason."""
        advisory = {name: why for name, why in self.advisory.items() if name not in self.binding}
        followed = {name: why for name, why in advisory.items() if name not in ruled}
        overridden = {name: why for name, why in advisory.items() if name in ruled}
        return [
            *kept_notes(self.binding),
            *(f"{note} (a --rule converts it)" for note in kept_notes(followed)),
            *(f"warning: a --rule narrows {names}, although {why}" for why, names in grouped(overridden)),
        ]


def grouped(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each reason, with some of its names."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    return [(reason, name_some(names)) for reason, names in by_reason.items()]


def kept_notes(reasons: Mapping[str, str]) -> list[str]:
    return [f"the dtype of {names} is kept: {reason}" for reason, names in grouped(reasons)]


def keep_quantized(reasons: Reasons, source: Model, wanted: Collection[str], subtree: str | None) -> None:
    """`source` has all tensors, since those that are left out can be the scales of the others."""
    # Unlike the tensors, what was skipped still has the subtree's prefix.
    prefix = f"{subtree.strip('./')}." if subtree else ""
    skipped = [name.removeprefix(prefix) for name in source.skipped]
    why = "these are quantized weights and their scales, and streampack does not apply scales"
    reasons.binding |= {name: why for name in codes_and_scales(source.tensors, skipped) if name in wanted}


def warn_of_bare_codes(model: Model, wanted: Collection[str], screen: Screen) -> None:
    """Their scales may have a name that we do not know, or be in a file that was not read."""
    matrices = {
        name: tensor
        for name in wanted
        if (tensor := model.tensors[name]).dtype.bits == 8 and len(tensor.shape) > 1
    }
    if names := screen.starting_large(matrices, _LARGEST_PLAIN_WEIGHT):
        model.notes.append(
            f"warning: the float8 values of {name_some(names)} are as large as quantized codes, but no "
            "scales were found, so they are cast as they are"
        )


def keep_by_purpose(
    reasons: Reasons,
    model: Model,
    wanted: Mapping[str, DType],
    purposes: "Mapping[str, list[Purpose]]",
    screen: Screen,
) -> None:
    """Only where the new dtype would do harm: a mask of 0 and 1 is as good in f16."""
    from streampack.graph.purposes import Purpose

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
    for name, statistics in screen.statistics(model.tensors, doubtful).items():
        if harmed := [purpose for purpose in purposes[name] if is_harmed(purpose, statistics, wanted[name])]:
            reasons.advisory[name] = harmed[0].value


def is_harmed(purpose: "Purpose", statistics: ValueStatistics, dtype: DType) -> bool:
    from streampack.graph.purposes import Purpose

    if statistics.error_norm == 0 or purpose == Purpose.ADDEND:
        return False
    if purpose == Purpose.MASK:
        return dtype.bits < 32 and max(-statistics.minimum, statistics.maximum) > _LARGEST_PLAIN_SCORE
    if purpose == Purpose.DIVISOR:
        return dtype == F16 and max(statistics.minimum, -statistics.maximum) < _F16_SMALLEST_NORMAL
    return True


def keep_flushed(reasons: Reasons, model: Model, wanted: Mapping[str, DType], screen: Screen) -> None:
    reasons.flushed = screen.flushed(model.tensors, wanted)
    for name in reasons.flushed:
        why = f"the values are too small for {wanted[name].name}, and would become zero"
        reasons.advisory.setdefault(name, why)


def check_fixed_dtypes(source: Model, lowered: Model, screen: Screen) -> None:
    """For a target that has chosen its dtypes already, and cannot keep a single tensor wider."""
    casts = {name: tensor for name, tensor in lowered.tensors.items() if isinstance(tensor, Cast)}
    wanted = {name: cast.dtype for name, cast in casts.items() if cast.dtype.bits == 16}
    reasons = Reasons()
    if source.graph and wanted:
        from streampack.graph.purposes import purposes_of_tensors

        # Lone numbers become arguments of ops, which stay f32.
        purposes = purposes_of_tensors(source.graph, source.tensors, wanted)
        lists = {name: dtype for name, dtype in wanted.items() if casts[name].count > 1}
        keep_by_purpose(reasons, lowered, lists, purposes, screen)
    keep_flushed(reasons, lowered, wanted, screen)
    lost = {name: wanted[name] for name in reasons.advisory if casts[name].count >= _SMALLEST_LOSS}
    for name, statistics in screen.statistics(casts, lost).items():
        if statistics.error_norm > statistics.norm / 2:
            raise ConversionError(
                f"tensor {name!r} would become zero in {wanted[name].name}; use --dtype f32"
            )
    for why, names in grouped(reasons.advisory):
        lowered.notes.append(f"warning: this target narrows {names}, although {why}; --dtype f32 does not")
