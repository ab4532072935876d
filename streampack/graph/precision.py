"""What an ONNX graph has to say about the dtypes of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from streampack.core.dtypes import F16, DType
from streampack.core.errors import name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import Tensor
from streampack.graph.onnx_graph import OnnxGraph, onnx_graph
from streampack.weights.keeping import Reasons
from streampack.weights.precision import GraphAdvice
from streampack.weights.rules import is_large
from streampack.weights.screening import Screen


def advice_of(model: Model, *, keeps_graph: bool) -> GraphAdvice | None:
    return _Advice(model, keeps_graph) if isinstance(model.graph, OnnxGraph) else None


@dataclass
class _Advice:
    """GraphAdvice for ONNX. The analyses are imported late: a build that keeps every dtype needs none."""

    source: Model
    keeps_graph: bool

    def keep(
        self,
        reasons: Reasons,
        model: Model,
        wanted: Mapping[str, DType],
        ruled: Mapping[str, str],
        screen: Screen,
    ) -> None:
        from streampack.graph.keeping import keep_by_purpose
        from streampack.graph.pinning import pinned
        from streampack.graph.purposes import Purpose, purposes_of_tensors

        graph = onnx_graph(model).proto
        reasons.binding |= pinned(graph, wanted, model.tensors, ruled)
        # Being only added is weak evidence of a mask, and not worth a warning against a --rule.
        purposes = {
            name: found
            for name, found in purposes_of_tensors(graph, model.tensors, wanted).items()
            if found != [Purpose.ADDEND] or (self.keeps_graph and name not in ruled)
        }
        keep_by_purpose(reasons, model, wanted, purposes, screen)

    def check_lowered(
        self, reasons: Reasons, lowered: Model, wanted: Mapping[str, DType], screen: Screen
    ) -> None:
        from streampack.graph.keeping import keep_by_purpose
        from streampack.graph.purposes import purposes_of_tensors

        purposes = purposes_of_tensors(onnx_graph(self.source).proto, self.source.tensors, wanted)
        # Scalars become arguments of the target's ops, and those stay f32.
        lists = {name: dtype for name, dtype in wanted.items() if lowered.tensors[name].count > 1}
        keep_by_purpose(reasons, lowered, lists, purposes, screen)

    def channel_axes(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        from streampack.graph.channels import channel_axes

        return channel_axes(onnx_graph(self.source).proto, tensors) if self.keeps_graph else {}

    def apply(
        self,
        model: Model,
        options: Options,
        wanted: Mapping[str, DType],
        ruled: Mapping[str, str],
        reasons: Reasons,
    ) -> tuple[Model, set[str]]:
        if wanted:
            from streampack.graph.pinning import real_inputs

            inputs = real_inputs(onnx_graph(model).proto)
            if removed := [name for name in wanted if name in inputs]:
                model.notes.append(
                    f"callers can no longer override {name_some(removed)}, which a --rule converts"
                )
        if not options.compute:
            return model, set()
        from streampack.graph.half import narrow_arithmetic

        kept = {name for name, choice in ruled.items() if choice in ("keep", "f32", "bf16")}
        kept |= {name for name in reasons.flushed if name not in ruled}
        requested = {name: dtype for name, dtype in wanted.items() if dtype != F16}
        unexplained = {
            name
            for name, tensor in model.tensors.items()
            if is_large(tensor) and tensor.dtype.bits > 16 and tensor.dtype.is_float
            if name not in wanted and name not in ruled and name not in reasons
        }
        return narrow_arithmetic(model, options, kept, requested, unexplained)
