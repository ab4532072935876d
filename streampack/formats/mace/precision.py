"""--dtype and --rule for MACE nets, in which the ops must agree with the type of the weights."""

from dataclasses import replace

from streampack.core import dtypes
from streampack.core.dtypes import BF16, F16, F32, DType
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.mace import (
    TRUNCATE_BF16,
    quantizes,
    schema,
)
from streampack.formats.mace import mace_pb2 as proto
from streampack.recipes.cast import Cast
from streampack.weights.rules import apply_rules, is_large, with_users

_FLOATS = (proto.DT_FLOAT, proto.DT_HALF, proto.DT_FLOAT16, proto.DT_BFLOAT16)
_REDUCE_MIN_AND_MAX = (1, 2)


def is_quantized(net: proto.Net) -> bool:
    flag = schema.argument(net, "quantize_flag")
    return bool(flag and flag.i) or any(op.node_input for op in net.op)


def choose_storage(model: Model, nets: proto.MultiNet, options: Options) -> Model:
    model = with_users(model, options)
    ruled, names, tensors = apply_rules(model, options), list(model.tensors), dict(model.tensors)
    for net in nets.net_def:
        chosen = None if quantizes(options) else dtypes.BY_OPTION.get(options.dtype)
        if is_quantized(net) and (chosen or ruled):
            raise UsageError("the source's net is quantized, so --dtype and --rule cannot change it")
        if chosen and chosen != _dtype(net.data_type):
            _retype(net, chosen)
        if chosen == BF16 and (sums := [op.name for op in net.op if _adds_up(op)]):
            model.notes.append(
                f"warning: MACE adds up {name_some(sums)} in bf16, which is far off beyond a few values"
            )
        for entry in (entry for entry in net.tensors if entry.data_type in _FLOATS and entry.offset >= 0):
            name = names[entry.offset]
            is_spared = chosen == F16 and _is_for_cpu(net) and not is_large(tensors[name])
            dtype = dtypes.BY_OPTION.get(ruled[name]) if name in ruled else None if is_spared else chosen
            if dtype and dtype != _dtype(entry.data_type):
                entry.data_type = schema.DATA_TYPES[dtype.name]
            if name in ruled:
                _check_rule(net, name, _dtype(entry.data_type))
            if (dtype := _dtype(entry.data_type)) != tensors[name].dtype:
                truncates = options[TRUNCATE_BF16] and dtype == BF16
                tensors[name] = Cast(tensors[name].source, dtype, options.on_overflow, truncates)
    return replace(model, tensors=tensors)


def _adds_up(op: proto.Op) -> bool:
    kind = schema.argument(op, "reduce_type")
    return op.type == "Reduce" and (kind is None or kind.i not in _REDUCE_MIN_AND_MAX)


def _dtype(data_type: int) -> DType:
    return dtypes.BY_NAME[schema.DTYPE_NAMES.get(data_type, F32.name)]


def _is_for_cpu(net: proto.Net) -> bool:
    """Whether the net is for the cpu, the only runtime that is known to take f16 and f32 in one net."""
    runtime = schema.argument(net, "runtime_type")
    return runtime is not None and runtime.i == schema.RUNTIME_TYPES["cpu"]


def _check_rule(net: proto.Net, name: str, dtype: DType) -> None:
    own = _dtype(net.data_type)
    if dtype != own and ({dtype, own} != {F32, F16} or not _is_for_cpu(net)):
        raise UsageError(
            f"--rule makes {name!r} {dtype.name} in a net of {own.name}; "
            "MACE only mixes f32 and f16, and only on the cpu"
        )


def _retype(net: proto.Net, dtype: DType) -> None:
    net.data_type = number = schema.DATA_TYPES[dtype.name]
    # With half weights, the values between ops are still floats to the cpu and to the caller.
    of_values = number if dtype == BF16 else proto.DT_FLOAT
    for op in net.op:
        if (kind := schema.argument(op, "T")) is None or kind.i in _FLOATS:
            schema.set_arguments(op, {"T": number})
        op.output_type[:] = [of_values if given in _FLOATS else given for given in op.output_type]
    for end in (end for end in net.input_info if end.data_type in _FLOATS):
        end.data_type = of_values
    weights = {tensor.name for tensor in net.tensors if tensor.data_type in _FLOATS}
    if dtype == BF16 and (
        ops := [
            op.name
            for op in net.op
            if weights.intersection(op.input if op.type in ("Concat", "Eltwise") else op.input[:1])
        ]
    ):
        raise ConversionError(
            f"in bfloat16, MACE aborts on the constant operands of {name_some(ops)}; use --dtype f16"
        )
