"""Where a TensorFlow graph starts and ends: --input-node, --output-node, its signature, or what it shows."""

from collections.abc import Mapping
from typing import NamedTuple

from streampack.core import dtypes
from streampack.core.errors import ConversionError, UsageError, name_some
from streampack.core.options import Options
from streampack.core.spelling import suggestion
from streampack.formats.tensorflow import graphdef
from streampack.formats.tensorflow.flatten import flatten
from streampack.formats.tensorflow.graphdef import Signature, SignatureTensor
from streampack.formats.tensorflow.graphdef_pb2 import Graph
from streampack.formats.tensorflow.nodes import FIXED, FlatNode, Port
from streampack.formats.tensorflow.ordering import between
from streampack.formats.tensorflow.state import changed_by
from streampack.graph.building.wires import Sizes, Wire

# The attributes that give a result's type, the most specific first.
_TYPE_ATTRIBUTES = (
    "DstT",
    "out_type",
    "output_type",
    "output_types",
    "component_types",
    "dtype",
    "Tparams",
    "Tout",
    "T",
    "Tidx",
)
_PREDICATES = ("Equal", "NotEqual", "Less", "Greater", "Logical", "Is", "All", "Any")
_ALWAYS_F32 = ("ResizeBilinear", "ResizeBicubic", "ResizeArea", "CropAndResize")
_FLOAT = 1


class Input(NamedTuple):
    name: str
    wire: Wire


class Ends(NamedTuple):
    """A graph's inputs and outputs, and the nodes between them."""

    inputs: dict[Port, Input]
    outputs: dict[str, Port]
    nodes: list[FlatNode]
    all_nodes: list[FlatNode]  # also those in loops and branches
    # Placeholders that cannot be inputs, with the cause.
    unusable: dict[str, str]
    notes: list[str]


def find_ends(graph: Graph, signature: Signature | None, options: Options) -> Ends:
    if signature and signature.refusal:
        raise ConversionError(f"{signature.refusal}. --weights-only drops the graph")
    nodes = flatten(graph)
    declared = {
        node.name: graphdef.placeholder_shape(graph, node)
        for node in graph.node
        if node.op.startswith("Placeholder")
    }
    signature = signature or Signature({}, {})
    signed = {graphdef.split(tensor.reference): name for name, tensor in signature.inputs.items()}
    shapes = {port: signature.inputs[name].shape for port, name in signed.items()}
    inputs: dict[Port, Input] = {}
    notes = []
    for name, shape in (dict.fromkeys(options.fixed_inputs) | options.inputs).items():
        port = _port("--input-node", name, nodes, signature.inputs)
        old = declared.get(port[0], shapes.get(port))
        if (wire := _input(nodes, port, old if shape is None else shape)) is None:
            raise UsageError(f"--input-node {name!r} is not numbers; choose a later node")
        if (
            old is not None
            and shape is not None
            and (len(old) != len(shape) or old[-1:] not in (shape[-1:], (None,)))
        ):
            notes.append(
                f"--input-node {name!r} has another rank or last size than the {list(old)} of the graph"
            )
        if name not in options.fixed_inputs:
            inputs[port] = Input(name, wire)
        elif port[0] in declared and not old:
            nodes[port[0]] = FlatNode(
                port[0], FIXED, [], {"numbers": options.fixed_inputs[name], "dtype": wire.dtype}
            )
        else:
            raise UsageError(f"--input-node {name!r} is no scalar placeholder, and so takes no value")
    typed = set(inputs)
    for port, name in signed.items():
        is_free = port not in typed and nodes[port[0]].op != FIXED
        if is_free and (wire := _input(nodes, port, declared.get(port[0], shapes[port]))):
            inputs[port] = Input(name, wire)
    # The signature's inputs keep their order, whichever of them were given a shape.
    inputs = {port: inputs[port] for port in (*signed, *inputs) if port in inputs}
    names = list(options.output_node or signature.outputs) or _likely_outputs(graph, nodes)
    outputs = [_port("--output-node", name, nodes, signature.outputs) for name in names]
    changes = signature.changes
    if changes and options.fixed_inputs:  # A value such as training=false can turn the writes off.
        changes = changed_by(nodes, changes)
    ordered, ends, all_nodes = between(nodes, inputs, outputs)
    _refuse_state(ordered, changes)

    read = {*ends, *(port for node in all_nodes for port in node.inputs)}
    read.update(port for node in all_nodes for region in node.regions for port in region.results.values())
    # A caller feeds all inputs of a signature, so one that is not read only goes if the graph is cut.
    is_cut = bool(options.output_node or typed - signed.keys())
    for port in [port for port in inputs if port not in read]:
        if port in typed:
            notes.append(f"no output depends on --input-node {inputs[port].name!r}")
        elif is_cut:
            del inputs[port]
    unusable = {}
    needed = {node.name for node in ordered}
    for node in (node for node in nodes.values() if node.op in graphdef.PLACEHOLDERS and node.name in needed):
        if wire := _input(nodes, (node.name, 0), declared.get(node.name)):
            inputs[node.name, 0] = Input(node.name, wire)
        else:
            unusable[node.name] = "it is not numbers"
    ordered = [node for node in ordered if node.op not in graphdef.PLACEHOLDERS or node.name in unusable]
    return Ends(inputs, dict(zip(names, ends, strict=True)), ordered, all_nodes, unusable, notes)


def _refuse_state(needed: list[FlatNode], changes: Mapping[str, str]) -> None:
    if state := [node.name for node in needed if node.name in changes]:
        remedy = (
            "Export the model without the random layers that stay on"
            if all("seed_generator" in name for name in state)
            else "Export a function that takes the state as an input and returns it"
        )
        raise ConversionError(
            f"the outputs depend on {name_some(state)}, which the signature changes as it runs (at "
            f"{changes[state[0]]!r}), and a converted model keeps no state. {remedy}; "
            "--weights-only drops the graph"
        )


def _port(
    option: str, name: str, nodes: Mapping[str, FlatNode], signed: Mapping[str, SignatureTensor]
) -> Port:
    """A name of the signature comes before that of a node."""
    port = graphdef.split(signed[name].reference if name in signed else name)
    if port[0] not in nodes and "..." in port[0]:  # Messages shorten long names in this way.
        start, _, end = port[0].partition("...")
        fitting = [node for node in nodes if node.startswith(start) and node.endswith(end)]
        if len(fitting) > 1:
            raise UsageError(f"{option}: {name!r} fits several nodes: {name_some(fitting)}")
        port = fitting[0] if fitting else port[0], port[1]
    if port[0] not in nodes:
        hint = suggestion(port[0], [*signed, *nodes]) or "; 'streampack inspect' shows the likely ones"
        raise UsageError(f"{option}: the graph has no node {name!r}{hint}")
    return port


def _likely_outputs(graph: Graph, nodes: Mapping[str, FlatNode]) -> list[str]:
    names = []
    for node in (nodes[sink.name] for sink in graphdef.likely_outputs(graph)):
        counts = {"TopKV2": 2, "IdentityN": len(node.inputs), "Unpack": node.attributes.get("num")}
        count = counts.get(node.op) or node.attributes.get("num_split") or 1
        names += [node.name, *(f"{node.name}:{index}" for index in range(1, min(count, 1 << 16)))]
    if not names:
        raise UsageError("the graph shows no output; name one with --output-node, or pass --weights-only")
    return names


def _type_as_read(nodes: Mapping[str, FlatNode], port: Port) -> int:
    """The type that a port's readers expect, for an op that has no type attribute, such as DecodeJpeg."""
    readers = (node.attributes for node in nodes.values() if node.inputs[:1] == [port])
    return next(
        (attributes[name] for attributes in readers for name in ("SrcT", "T") if name in attributes), _FLOAT
    )


def _input(nodes: Mapping[str, FlatNode], port: Port, shape: Sizes | None) -> Wire | None:
    node, index = nodes[port[0]], port[1]
    attributes = node.attributes
    number = next((attributes[name] for name in _TYPE_ATTRIBUTES if name in attributes), None)
    if number is None or (node.op == "Dequantize" and "dtype" not in attributes):
        number = _type_as_read(nodes, port)
    if isinstance(number, list):
        number = number[index] if index < len(number) else 0
    dtype = graphdef.dtype_of(number) if isinstance(number, int) else None
    if node.op.startswith(_PREDICATES):
        dtype = dtypes.BY_NAME["bool"]
    elif node.op in _ALWAYS_F32:
        dtype = dtypes.F32
    elif node.op in ("ArgMax", "ArgMin") and "output_type" not in attributes:
        dtype = dtypes.BY_NAME["int64"]
    elif (node.op, index) == ("TopKV2", 1) or (
        node.op in ("Shape", "Size", "Rank") and "out_type" not in attributes
    ):
        dtype = dtypes.BY_NAME["int32"]
    noted = attributes.get("_output_shapes") or []
    if shape is None and index < len(noted):
        shape = graphdef.sizes_of(noted[index])
    return dtype and Wire(dtype, shape, node.name, is_shared=True)
