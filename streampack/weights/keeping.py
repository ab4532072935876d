"""Which tensors keep their dtype although the options would narrow them, and why."""

from collections.abc import Collection, Mapping

from streampack.core.dtypes import DType
from streampack.core.errors import name_some
from streampack.core.model import Model
from streampack.weights.quantized import codes_and_scales
from streampack.weights.screening import Screen

# Real weights are far below this. Quantized float8 values fill their range, which is at least 240.
_LARGEST_PLAIN_WEIGHT = 32
TOO_WIDE = "int8 cannot span the range, and most values would become zero"


class Reasons:
    """For each tensor that should not be narrowed, the first reason that was found."""

    def __init__(self) -> None:
        self.binding: dict[str, str] = {}
        # A --rule overrides these.
        self.advisory: dict[str, str] = {}
        # The tensors whose values would underflow, even if another reason was found for them first.
        self.flushed: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self.binding or name in self.advisory

    def keeps(self, name: str, ruled: Collection[str]) -> bool:
        return name in self.binding or (name in self.advisory and name not in ruled)

    def notes(self, ruled: Collection[str]) -> list[str]:
        """The notes for the user, one for each reason. `ruled` are the tensors that a --rule names."""
        advisory = {name: why for name, why in self.advisory.items() if name not in self.binding}
        followed = {name: why for name, why in advisory.items() if name not in ruled}
        overridden = {name: why for name, why in advisory.items() if name in ruled}
        return [
            *kept_notes(self.binding),
            *(f"{note} (a --rule converts it)" for note in kept_notes(followed)),
            *(f"warning: a --rule narrows {names}, although {why}" for why, names in grouped(overridden)),
        ]


def grouped(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each reason, with a short list of the tensors that have it."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    return [(reason, name_some(names)) for reason, names in by_reason.items()]


def kept_notes(reasons: Mapping[str, str]) -> list[str]:
    return [f"the dtype of {names} is kept: {reason}" for reason, names in grouped(reasons)]


def keep_quantized(reasons: Reasons, source: Model, wanted: Collection[str], subtree: str | None) -> None:
    """Keep quantized weights and their scales.

    `source` has all tensors, since an excluded one can be the scales of an included one.
    """
    # Unlike the tensors, what was skipped still has the subtree's prefix.
    prefix = f"{subtree.strip('./')}." if subtree else ""
    skipped = [name.removeprefix(prefix) for name in source.skipped]
    why = "these are quantized weights and their scales, which this build does not apply"
    reasons.binding |= {name: why for name in codes_and_scales(source.tensors, skipped) if name in wanted}


def warn_of_missing_scales(model: Model, wanted: Collection[str], screen: Screen) -> None:
    """Warn of float8 tensors that look quantized, but have no known scales.

    The scales may have a name that we do not know, or be in a file that was not read.
    """
    matrices = {
        name: tensor
        for name in wanted
        if (tensor := model.tensors[name]).dtype.bits == 8 and len(tensor.shape) > 1
    }
    if names := screen.with_large_values(matrices, _LARGEST_PLAIN_WEIGHT):
        model.notes.append(
            f"warning: the float8 values of {name_some(names)} are as large as quantized codes, but no "
            "scales were found, so they are cast as they are"
        )


def keep_flushed(reasons: Reasons, model: Model, wanted: Mapping[str, DType], screen: Screen) -> None:
    reasons.flushed = screen.flushed(model.tensors, wanted)
    for name in reasons.flushed:
        why = f"the values are too small for {wanted[name].name}, and would become zero"
        reasons.advisory.setdefault(name, why)
