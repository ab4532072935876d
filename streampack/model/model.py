"""A model: named lazy tensors and, when the source has one, a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from streampack.model.tensors import Tensor

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass
class Model:
    tensors: dict[str, Tensor]
    # Each of `tensors` stands in the graph as a placeholder: see model/graph.py.
    graph: ModelProto | None = None
    # What the user should know about how the options applied.
    notes: list[str] = field(default_factory=list)
