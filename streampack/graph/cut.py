"""--input-node and --output-node for an ONNX graph."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain

from onnx import ModelProto, ValueInfoProto, checker, helper, shape_inference

from streampack.core.errors import ConversionError, UsageError
from streampack.core.options import Options
from streampack.core.spelling import suggestion
from streampack.core.tensors import Tensor
from streampack.engine.evaluation import read_whole
from streampack.graph import dataflow, walk
from streampack.graph.dataflow import Scope
from streampack.storage.skeleton import SMALL_TENSOR


def cut(
    source: ModelProto, tensors: Mapping[str, Tensor], options: Options
) -> tuple[ModelProto, dict[str, Tensor], list[str]]:
    """Returns the graph between the chosen nodes, the tensors that it needs, and notes for the user."""
    if options.fixed_inputs:
        raise UsageError(
            "--input-node NAME=VALUE cannot fix an input of an ONNX graph, which only takes a shape"
        )
    if cause := walk.too_many_subgraphs(source):
        raise ConversionError(f"--input-node and --output-node cannot cut this graph: {cause}")
    result = ModelProto()
    result.CopyFrom(source)
    walk.upgrade_to_ir_4(result)
    body, main = result.graph, dataflow.resolve(result)
    made_by = {op.node.name: op.node.output[0] for op in reversed(main.ops) if op.node.output}
    starts = {_value_of("--input-node", name, main, made_by): shape for name, shape in options.inputs.items()}
    ends = [_value_of("--output-node", name, main, made_by) for name in options.output_node] or [
        info.name for info in body.output
    ]

    known = _inferred(result, tensors, {*starts, *ends})

    needed, nodes = set(ends), []
    for op in reversed(main.ops):
        results = op.node.output[:]
        if any(name in needed and name not in starts for name in results):
            # A node whose other results are still needed must not define the new input too.
            if any(name in starts for name in results):
                op.node.output[:] = [f"{name}__cut" if name in starts else name for name in results]
            nodes.append(op.node)
            needed.update(walk.values_read(op.node))
    inputs = [_declared(name, shape, known, main) for name, shape in starts.items()]
    inputs += [info for info in body.input if info.name in needed and info.name not in starts]
    outputs = [_declared(name, None, known, main) for name in dict.fromkeys(ends)]
    main.release()
    kept = needed - starts.keys()
    walk.keep_only(body.node, nodes[::-1])
    walk.keep_only(body.initializer, [tensor for tensor in body.initializer if tensor.name in kept])
    sparse = body.sparse_initializer
    walk.keep_only(sparse, [tensor for tensor in sparse if tensor.values.name in kept])
    del body.input[:], body.output[:], body.value_info[:]
    body.input.extend(inputs)
    body.output.extend(outputs)
    if any(shape is not None for shape in starts.values()):
        _infer_outputs_again(result, tensors)
    left = {name for name, _ in walk.each_placeholder(result)}
    notes = [f"no output depends on --input-node {name!r}" for name in starts if name not in needed]
    return result, {name: tensor for name, tensor in tensors.items() if name in left}, notes


def _value_of(option: str, name: str, main: Scope, made_by: Mapping[str, str]) -> str:
    """A node's name stands for its first output."""
    if name not in main.values and name not in made_by:
        raise UsageError(f"{option}: the graph has no value or node {name!r}{suggestion(name, main.values)}")
    return name if name in main.values else made_by[name]


def _inferred(model: ModelProto, tensors: Mapping[str, Tensor], names: set[str]) -> dict[str, ValueInfoProto]:
    copy = ModelProto()
    copy.CopyFrom(model)
    for name, slot in walk.each_placeholder(copy):
        if tensors[name].nbytes < SMALL_TENSOR:  # it may be a shape
            slot.tensor.ClearField("external_data")
            slot.tensor.ClearField("data_location")
            slot.tensor.raw_data = read_whole(name, tensors[name].source)
    with suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        copy = shape_inference.infer_shapes(copy, data_prop=True)
    body = copy.graph
    known = {
        item.name: helper.make_tensor_value_info(item.name, item.data_type, item.dims)
        for item in body.initializer
        if item.name in names
    }
    # These are copied, since a reference to a submessage would keep the whole model in memory.
    infos = chain(body.value_info, body.input, body.output)
    return known | {info.name: deepcopy(info) for info in infos if info.name in names}


def _declared(
    name: str, shape: tuple[int | None, ...] | None, known: Mapping[str, ValueInfoProto], main: Scope
) -> ValueInfoProto:
    if shape is None and name in known:
        return known[name]
    old = known[name].type.tensor_type if name in known else None
    if shape is not None and old and old.HasField("shape") and len(old.shape.dim) != len(shape):
        raise UsageError(f"--input-node: {name!r} has {len(old.shape.dim)} axes, not {len(shape)}")
    kind = known[name].type.tensor_type.elem_type if name in known else main.values[name].type
    if kind <= 0:
        raise UsageError(f"{name!r} is no tensor, or its type is unknown; choose a value beside it")
    return helper.make_tensor_value_info(name, kind, shape)


def _infer_outputs_again(model: ModelProto, tensors: Mapping[str, Tensor]) -> None:
    """Infer the outputs' sizes again, since the old ones may contradict the new inputs. Ranks stay."""
    for info in model.graph.output:
        for axis in info.type.tensor_type.shape.dim:
            axis.Clear()
    known = _inferred(model, tensors, {info.name for info in model.graph.output})
    for info in model.graph.output:
        info.CopyFrom(known[info.name])
