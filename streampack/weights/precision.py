"""--dtype, --rule and --compute: which tensors are stored in which dtype."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Protocol

from streampack.core import dtypes
from streampack.core.dtypes import DType
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import OVERFLOW_POLICIES, Options
from streampack.core.tensors import SCALE_SUFFIX, Tensor
from streampack.recipes.cast import Cast
from streampack.recipes.int8 import Quantized, Scales
from streampack.weights.keeping import (
    TOO_WIDE,
    Reasons,
    grouped,
    keep_flushed,
    keep_quantized,
    warn_of_missing_scales,
)
from streampack.weights.rules import MIN_RANK, apply_rules, is_large
from streampack.weights.screening import Screen

# A smaller tensor that is all but zero is likely a bias that training has switched off.
_SMALLEST_LOSS = 1024


class GraphAdvice(Protocol):
    """What a graph has to say about the dtypes of its tensors. `wanted` are the new ones, by name."""

    def keep(
        self,
        reasons: Reasons,
        model: Model,
        wanted: Mapping[str, DType],
        ruled: Mapping[str, str],
        screen: Screen,
    ) -> None:
        """Add reasons to keep dtypes. `ruled` has the choice for each tensor that a --rule names."""

    def check_lowered(
        self, reasons: Reasons, lowered: Model, wanted: Mapping[str, DType], screen: Screen
    ) -> None:
        """Like `keep`, for tensors of a model that was lowered from this graph."""

    def channel_axes(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """The axis that each tensor's scales should run along, where that is not the first."""

    def apply(
        self,
        model: Model,
        options: Options,
        wanted: Mapping[str, DType],
        ruled: Mapping[str, str],
        reasons: Reasons,
    ) -> tuple[Model, set[str]]:
        """Returns the model after --compute, if that is set, and the weights that reach f16 ops."""


def choose_dtypes(
    source: Model, options: Options, left_out: Collection[str], screen: Screen, advice: GraphAdvice | None
) -> Model:
    """Returns the model with its new dtypes, and without the tensors in `left_out`.

    Those are dropped after the rules are matched, so that a rule that matches only them is no error.
    """
    model = replace(source, notes=list(source.notes))
    ruled = apply_rules(model, options)
    if left_out:
        model.tensors = {name: tensor for name, tensor in model.tensors.items() if name not in left_out}
    # `wanted` starts as what the options ask for, and loses each tensor that there is a reason to keep.
    # A binding reason beats a --rule, and an advisory one does not.
    wanted = _wanted(model, options, ruled)
    reasons, axes = Reasons(), {}
    if wanted:
        keep_quantized(reasons, source, wanted, options.subtree)
        if advice:
            advice.keep(reasons, model, wanted, ruled, screen)
    # With --compute, the graph decides which of these weights become f16. It reads only some of their values,
    # so they are checked for underflow here.
    computing = {
        name: dtypes.F16
        for name, tensor in (model.tensors.items() if options.compute else ())
        if name not in ruled and tensor.dtype == dtypes.F32 and is_large(tensor)
    }
    keep_flushed(reasons, model, computing | wanted if computing else wanted, screen)
    quantized = {
        name: model.tensors[name]
        for name, dtype in wanted.items()
        if dtype == dtypes.INT8 and not reasons.keeps(name, ruled)
    }
    if advice and quantized:
        axes = advice.channel_axes(quantized)
    wide = screen.too_wide(
        {name: Scales(tensor.source, axes.get(name, 0)) for name, tensor in quantized.items()}
    )
    reasons.binding |= dict.fromkeys(wide, TOO_WIDE)
    model.notes += reasons.notes(ruled)
    for name in [name for name in (*reasons.binding, *reasons.advisory) if reasons.keeps(name, ruled)]:
        wanted.pop(name, None)
    in_f16: set[str] = set()
    if advice:
        model, in_f16 = advice.apply(model, options, wanted, ruled, reasons)
    elif options.compute:
        raise UsageError(
            "--compute f16 needs a graph, and this build has only weights; --dtype f16 narrows those"
        )
    elif wanted:
        warn_of_missing_scales(model, wanted, screen)

    return replace(model, tensors=_converted(model, wanted, axes, in_f16, options.on_overflow))


def _converted(
    model: Model,
    wanted: Mapping[str, DType],
    axes: Mapping[str, int],
    in_f16: Collection[str],
    on_overflow: str,
) -> dict[str, Tensor]:
    """Each recipe starts from the tensor's source, so that a cast which --compute has added is replaced."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        if wanted.get(name) == dtypes.INT8:
            if name + SCALE_SUFFIX in model.tensors:
                raise UsageError(
                    f"the scales of {name!r} would take the name of the tensor {name + SCALE_SUFFIX!r}; "
                    "keep the first with --rule NAME=keep"
                )
            scales = Scales(tensor.source, axes.get(name, 0), for_f16=name in in_f16)
            tensors |= {name: Quantized(tensor.source, scales), name + SCALE_SUFFIX: scales}
        else:
            tensors[name] = Cast(tensor.source, wanted[name], on_overflow) if name in wanted else tensor
    return tensors


def _wanted(model: Model, options: Options, ruled: dict[str, str]) -> dict[str, dtypes.DType]:
    only_large = model.graph or options.dtype == "int8"
    wanted, too_small = {}, []
    for name, tensor in model.tensors.items():
        dtype = dtypes.BY_OPTION.get(
            ruled.get(name, options.dtype if not only_large or is_large(tensor) else "keep")
        )
        if options.compute and name not in ruled and (tensor.dtype, dtype) == (dtypes.F32, dtypes.F16):
            continue  # the ops that read it decide
        if dtype is None or dtype == tensor.dtype or not tensor.dtype.is_castable:
            continue
        if dtype != dtypes.INT8 or (len(tensor.shape) >= MIN_RANK and tensor.count and tensor.dtype.bits > 8):
            wanted[name] = dtype
        elif name in ruled:
            too_small.append(name)
    if too_small:
        model.notes.append(
            f"the dtype of {name_some(too_small)} is kept: int8 with its scales would be no smaller"
        )
    return wanted


def conversions(tensor: Tensor, dtype: dtypes.DType, scale_axis: int | None) -> list[Tensor]:
    """Every recipe that a build could have used to store the tensor in this dtype.

    The caller finds the right one by comparing keys.
    """
    source = tensor.source
    if scale_axis is not None:
        scales = [Scales(source, scale_axis, for_f16) for for_f16 in (False, True)]
        return [*scales, *(Quantized(source, each) for each in scales)]
    return [source, tensor, *(Cast(source, dtype, policy) for policy in OVERFLOW_POLICIES)]


def check_fixed_dtypes(lowered: Model, screen: Screen, advice: GraphAdvice | None) -> None:
    """Warn or fail where narrowing harms a tensor, for a target that cannot keep single tensors wider."""
    casts = {name: tensor for name, tensor in lowered.tensors.items() if isinstance(tensor, Cast)}
    wanted = {name: cast.dtype for name, cast in casts.items() if cast.dtype.bits == 16}
    reasons = Reasons()
    if advice and wanted:
        advice.check_lowered(reasons, lowered, wanted, screen)
    keep_flushed(reasons, lowered, wanted, screen)
    lost = {name: wanted[name] for name in reasons.advisory if casts[name].count >= _SMALLEST_LOSS}
    for name, statistics in screen.statistics(casts, lost).items():
        if statistics.error_norm > statistics.norm / 2:
            raise ConversionError(
                f"tensor {name!r} would become zero in {wanted[name].name}; use --dtype f32"
            )
    for why, names in grouped(reasons.advisory):
        lowered.notes.append(f"warning: this target narrows {names}, although {why}; --dtype f32 does not")
