"""The context for the functions that replace an ONNX op by a constant or by simpler ops."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from onnx import TensorProto, numpy_helper

from streampack.core.blobs import Blob
from streampack.core.model import Model
from streampack.graph import walk
from streampack.graph.building.builder import Builder, weight
from streampack.graph.building.wires import UnsupportedError, Wire
from streampack.graph.element_types import FROM_ONNX


@dataclass
class Context:
    model: Model
    file: Blob
    build: Builder
    supported: Collection[str]  # the ops that the target lowers

    def constant(self, tensor: TensorProto, label: str) -> Wire:
        if name := walk.placeholder_name(tensor):
            return weight(self.model.tensors[name].source, name)
        if tensor.data_type not in FROM_ONNX:
            raise UnsupportedError("it holds no numbers")
        numbers = numpy_helper.to_array(tensor)
        return Wire(FROM_ONNX[tensor.data_type], numbers.shape, label, numbers=numbers)


# A replacement takes a context, a step and the step's inputs. It returns the op's results, or None to keep
# the step as it is.
Replacement = Callable[..., Wire | list[Wire] | None]
