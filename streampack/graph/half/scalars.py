"""Arithmetic on scalar constants, whose result may not fit f16 although its operands do."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from streampack.graph.constants import Tensors, numbers_of
from streampack.graph.dataflow import Op, Scope, Value

_FUNCTIONS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Div": np.divide,
    "Exp": np.exp,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    **dict.fromkeys(("Cast", "Identity"), np.positive),
}


def computed_scalars(main: Scope, tensors: Tensors) -> dict[Op, NDArray[Any]]:
    """Evaluate each op whose operands are constant scalars and whose result another op reads."""
    results: dict[Op, NDArray[Any]] = {}

    def is_known(value: Value | None) -> bool:
        return bool(value and (value.maker in results or (value.constant and prod(value.constant.dims) == 1)))

    def number(value: Value) -> NDArray[Any] | None:
        if value.constant:
            return next(numbers_of(value.constant, tensors), None)
        return results[value.maker] if value.maker else None

    for op in main.all_ops():
        function, made = _FUNCTIONS.get(op.kind), op.outputs[0] if op.outputs else None
        if function and made and made.readers and made.type in (TensorProto.FLOAT, TensorProto.DOUBLE):
            given = [number(value) for value in op.inputs if value] if all(map(is_known, op.inputs)) else []
            operands = [operand.astype(float) for operand in given if operand is not None]
            if len(operands) == function.nin:
                with np.errstate(all="ignore"):
                    results[op] = np.asarray(function(*operands))
    return results
