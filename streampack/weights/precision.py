"""--dtype, --rule and --compute: which tensors are stored in which dtype."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from streampack.core import dtypes
from streampack.core.errors import UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import OVERFLOW_POLICIES, Options
from streampack.core.tensors import SCALE_SUFFIX, Tensor
from streampack.recipes.cast import Cast
from streampack.recipes.int8 import Quantized, Scales
from streampack.weights.keeping import (
    TOO_WIDE,
    Reasons,
    keep_by_purpose,
    keep_flushed,
    keep_quantized,
    warn_of_bare_codes,
)
from streampack.weights.screening import Screen
from streampack.weights.select import require_match

if TYPE_CHECKING:
    from onnx import ModelProto

# In a graph, smaller tensors are biases, masks and epsilons: they save nothing and break easily.
_MIN_RANK = 2
_MIN_ELEMENTS = 1024


def choose_dtypes(
    source: Model, options: Options, left_out: Collection[str], screen: Screen, *, keeps_graph: bool
) -> Model:
    """Also drops the tensors that are `left_out`: a rule that matches only those is no typing error."""
    model = replace(source, notes=list(source.notes))
    ruled = apply_rules(model, options)
    if left_out:
        model.tensors = {name: tensor for name, tensor in model.tensors.items() if name not in left_out}
    wanted = _wanted(model, options, ruled)
    reasons, axes = Reasons(), {}
    if wanted:
        keep_quantized(reasons, source, wanted, options.subtree)
        if model.graph:
            _keep_for_the_graph(reasons, model, wanted, ruled, screen, keeps_graph=keeps_graph)
    # With f16 arithmetic, the ops decide about the other weights, but they do not look at all their values.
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
    if model.graph and quantized and keeps_graph:
        from streampack.graph.channels import channel_axes

        axes = channel_axes(model.graph, quantized)
    wide = screen.too_wide(
        {name: Scales(tensor.source, axes.get(name, 0)) for name, tensor in quantized.items()}
    )
    reasons.binding |= dict.fromkeys(wide, TOO_WIDE)
    model.notes += reasons.notes(ruled)
    for name in [name for name in (*reasons.binding, *reasons.advisory) if reasons.keeps(name, ruled)]:
        wanted.pop(name, None)
    if model.graph and wanted:
        model.notes += _removed_inputs(model.graph, wanted)
    elif wanted:
        warn_of_bare_codes(model, wanted, screen)
    in_f16: set[str] = set()
    if options.compute:
        model, in_f16 = _with_f16_arithmetic(model, options, ruled, wanted, reasons)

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
            tensors[name] = (
                Cast(tensor.source, wanted[name], options.on_overflow) if name in wanted else tensor
            )
    return replace(model, tensors=tensors)


def apply_rules(model: Model, options: Options) -> dict[str, str]:
    ruled: dict[str, str] = {}
    for glob, choice in options.rules:
        names = [name for name in require_match("--rule", glob, model) if name in model.tensors]
        ruled.update(dict.fromkeys(names, choice))
        if choice != "keep" and not any(model.tensors[name].dtype.is_castable for name in names):
            model.notes.append(f"--rule {glob!r} matches only tensors whose dtype never changes")
    return ruled


def is_large(tensor: Tensor) -> bool:
    return len(tensor.shape) >= _MIN_RANK and tensor.count >= _MIN_ELEMENTS


def _wanted(model: Model, options: Options, ruled: dict[str, str]) -> dict[str, dtypes.DType]:
    only_large = model.any_graph or options.dtype == "int8"
    wanted, too_small = {}, []
    for name, tensor in model.tensors.items():
        dtype = dtypes.BY_OPTION.get(
            ruled.get(name, options.dtype if not only_large or is_large(tensor) else "keep")
        )
        if options.compute and name not in ruled and (tensor.dtype, dtype) == (dtypes.F32, dtypes.F16):
            continue  # the ops that read it decide
        if dtype is None or dtype == tensor.dtype or not tensor.dtype.is_castable:
            continue
        if dtype != dtypes.INT8 or (
            len(tensor.shape) >= _MIN_RANK and tensor.count and tensor.dtype.bits > 8
        ):
            wanted[name] = dtype
        elif name in ruled:
            too_small.append(name)
    if too_small:
        model.notes.append(
            f"the dtype of {name_some(too_small)} is kept: int8 with its scales would be no smaller"
        )
    return wanted


def _keep_for_the_graph(
    reasons: Reasons,
    model: Model,
    wanted: dict[str, dtypes.DType],
    ruled: dict[str, str],
    screen: Screen,
    *,
    keeps_graph: bool,
) -> None:
    from streampack.graph.pinning import pinned
    from streampack.graph.purposes import Purpose, purposes_of_tensors

    assert model.graph
    reasons.binding |= pinned(model.graph, wanted, model.tensors, ruled)
    # That a tensor is only added is a mere suspicion, which is not worth a warning against a rule.
    purposes = {
        name: found
        for name, found in purposes_of_tensors(model.graph, model.tensors, wanted).items()
        if found != [Purpose.ADDEND] or (keeps_graph and name not in ruled)
    }
    keep_by_purpose(reasons, model, wanted, purposes, screen)


def _removed_inputs(graph: "ModelProto", wanted: Collection[str]) -> list[str]:
    from streampack.graph.pinning import real_inputs

    inputs = real_inputs(graph)
    removed = [name for name in wanted if name in inputs]
    return (
        [f"callers can no longer override {name_some(removed)}, which a --rule converts"] if removed else []
    )


def _with_f16_arithmetic(
    model: Model, options: Options, ruled: dict[str, str], wanted: dict[str, dtypes.DType], reasons: Reasons
) -> tuple[Model, set[str]]:
    if model.graph is None:
        raise UsageError(
            "--compute f16 needs a graph, and this build has only weights; --dtype f16 narrows those"
        )
    from streampack.graph.half import narrow_arithmetic

    kept = {name for name, choice in ruled.items() if choice in ("keep", "f32", "bf16")}
    kept |= {name for name in reasons.flushed if name not in ruled}
    spoken_for = {name: dtype for name, dtype in wanted.items() if dtype != dtypes.F16}
    unexplained = {
        name
        for name, tensor in model.tensors.items()
        if is_large(tensor) and tensor.dtype.bits > 16 and tensor.dtype.is_float
        if name not in wanted and name not in ruled and name not in reasons
    }
    return narrow_arithmetic(model, options, kept, spoken_for, unexplained)


def conversions(tensor: Tensor, dtype: dtypes.DType, scale_axis: int | None) -> list[Tensor]:
    """All that a build could have made of the tensor's source in this dtype. A stored key tells which."""
    source = tensor.source
    if scale_axis is not None:
        scales = [Scales(source, scale_axis, for_f16) for for_f16 in (False, True)]
        return [*scales, *(Quantized(source, each) for each in scales)]
    return [source, tensor, *(Cast(source, dtype, policy) for policy in OVERFLOW_POLICIES)]
