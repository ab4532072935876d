"""--compute f16: arithmetic in f16, between inputs and outputs that keep their types."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from onnx import ModelProto, checker, inliner

from streampack.core.dtypes import INT8, DType
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.graph import dataflow, walk
from streampack.graph.dataflow import Op, Scope
from streampack.graph.half.choice import BY_REQUEST, choose
from streampack.graph.half.rewrite import rewrite
from streampack.graph.onnx_graph import onnx_graph
from streampack.graph.pinning import OVERRIDABLE
from streampack.weights.keeping import kept_notes
from streampack.weights.select import glob_suggestion, matching

_OLDEST_OPSET = 6  # before it, Cast named its type in text
_OPSET_WITHOUT_LIMIT_ATTRIBUTES = 11


def narrow_arithmetic(
    model: Model,
    options: Options,
    kept: Collection[str],
    requested: Mapping[str, DType],
    unexplained: Collection[str],
) -> tuple[Model, set[str]]:
    """Returns the model with f16 arithmetic, and the names of the weights that reach f16 ops.

    A weight that only f16 ops read is stored in f16, unless `requested` has another dtype for it. Ops that
    read a weight in `kept` stay f32, since it may have been kept because it does not fit f16. `unexplained`
    are the weights that no note mentions yet: those that stay f32 get one.
    """
    graph = onnx_graph(model)
    if (opset := walk.default_opset(graph.proto) or _OLDEST_OPSET) < _OLDEST_OPSET:
        note = f"all ops stay f32: --compute f16 needs opset {_OLDEST_OPSET}, and this model has {opset}"
        return replace(model, notes=[*model.notes, note]), set()
    if graph.proto.training_info:
        raise ConversionError("--compute f16 cannot convert a model that has a training graph")
    notes = list(model.notes)
    narrowed = _without_functions(graph.proto, options, notes)
    walk.upgrade_to_ir_4(narrowed)
    main = dataflow.resolve(narrowed)
    half, reasons, widening = choose(narrowed, main, model.tensors, kept, _named_ops(main, options))
    if opset < _OPSET_WITHOUT_LIMIT_ATTRIBUTES and INT8 in requested.values():
        # int8 raises the opset, and ONNX's converter then gives these ops f32 constants.
        reasons |= {op: "that have no f16 form or result" for op in half if op.kind in ("Clip", "Pad")}
        half = {op: change for op, change in half.items() if op not in reasons}
    casts, in_f16 = rewrite(narrowed, main, half, widening, model.tensors, requested, options.on_overflow)
    staying = {name for name in unexplained if name not in casts}
    notes += kept_notes(_reasons_for_weights(main, staying, reasons))
    main.release()
    if reasons:
        by_reason = ", ".join(
            f"{count:,} {reason}" for reason, count in Counter(reasons.values()).most_common()
        )
        notes.append(
            f"{len(half):,} of {len(half) + len(reasons):,} float ops run in f16; in f32 stay {by_reason}"
        )
    return replace(
        model, tensors=model.tensors | casts, graph=replace(graph, proto=narrowed), notes=notes
    ), in_f16


def _reasons_for_weights(main: Scope, names: Collection[str], reasons: Mapping[Op, str]) -> dict[str, str]:
    found, inputs = {}, {value.name for value in main.inputs}
    for value in main.all_values():
        if (name := walk.placeholder_name(value.constant)) and name in names:
            if value.is_exposed and value.name in inputs:
                found[name] = OVERRIDABLE
            elif all(reasons.get(op) != BY_REQUEST for op, _ in value.readers):
                found[name] = "an op that reads it stays f32"
    return found


def _without_functions(model: ModelProto, options: Options, notes: list[str]) -> ModelProto:
    """A copy with local functions inlined, so that each call can get its own types."""
    # A runtime may have a kernel for a function in its domains, which it finds by name.
    staying = [
        function
        for function in model.functions
        if function.domain.startswith(walk.RUNTIME_DOMAINS)
        or any(matching(glob, [function.name]) for glob in options.keep_f32)
    ]
    if len(staying) < len(model.functions):
        try:
            names = [(function.domain, function.name) for function in staying]
            return inliner.inline_selected_functions(model, names, exclude=True)
        except (RuntimeError, ValueError, IndexError, checker.ValidationError):
            names_left = [function.name for function in model.functions]
            notes.append(f"ONNX cannot inline the functions {name_some(names_left)}, so they stay f32")
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def _named_ops(main: Scope, options: Options) -> set[Op]:
    by_label: dict[str, list[Op]] = {}
    for op in main.all_ops() if options.keep_f32 else ():
        for label in filter(None, (op.node.op_type, op.node.name, *op.node.output)):
            by_label.setdefault(label, []).append(op)
    named: set[Op] = set()
    for glob in options.keep_f32:
        if not (labels := matching(glob, by_label)):
            hint = glob_suggestion(glob, by_label)
            raise UsageError(
                f"--keep-f32 {glob!r} matches no op type, no node's name and no node's output{hint}"
            )
        named.update(op for label in labels for op in by_label[label])
    return named | {inner for op in named for scope in op.subgraphs for inner in scope.all_ops()}
