"""A SavedModel as the graph of one signature, in which each variable is a constant in the checkpoint."""

from google.protobuf.message import DecodeError

from streampack.core.blobs import Blob
from streampack.core.errors import ConversionError, SourceError, name_some
from streampack.core.layouts import Literal
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.core.tensors import Tensor, View
from streampack.formats.tensorflow import SIGNATURE, graphdef
from streampack.formats.tensorflow.checkpoint import slices
from streampack.formats.tensorflow.checkpoint.bundle import Bundle, shown
from streampack.formats.tensorflow.graph import TensorFlowGraph
from streampack.formats.tensorflow.graphdef import Signature
from streampack.formats.tensorflow.graphdef_pb2 import Node
from streampack.formats.tensorflow.reader import SCHEMA, check_structure, reason, stripped, with_constants
from streampack.formats.tensorflow.saved_model import signatures
from streampack.formats.tensorflow.saved_model.pruning import pruned
from streampack.formats.tensorflow.saved_model.saved_model_pb2 import MetaGraph, SavedModel
from streampack.formats.tensorflow.saved_model.variables import Saved, saved_variables
from streampack.formats.tensorflow.state import changed_variables
from streampack.storage.skeleton import SMALL_TENSOR, Payload
from streampack.storage.sources import SourceFiles
from streampack.storage.wire import WireError

_INDEX = "variables/variables.index"
_SCHEMA = SCHEMA._replace(
    children={"model": {2: "meta graph"}, "meta graph": {2: "graph"}, **SCHEMA.children}
)


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    try:
        stripper = stripped(file, _SCHEMA)
        saved = SavedModel.FromString(stripper.skeleton)
        if not saved.meta_graphs:
            raise WireError("it has no graph")
        meta_graph = signatures.serving_graph(saved, options[SIGNATURE])
        check_structure(meta_graph.graph_def)
        return _model(file, files, meta_graph, stripper.payloads, options[SIGNATURE])
    except ConversionError as error:
        raise SourceError(f"{file.path}: {error}") from None
    except (WireError, DecodeError) as error:
        raise SourceError(f"{file.path} is truncated, damaged or not a SavedModel: {reason(error)}") from None


def _model(
    file: Blob, files: SourceFiles, meta_graph: MetaGraph, payloads: list[Payload], wanted: str | None
) -> Model:
    whole, names = meta_graph.graph_def, signatures.names_in(meta_graph)
    name = signatures.chosen_name(names, wanted, file.path)
    signature = signatures.signature_of(meta_graph, name) if name else Signature({}, {})
    restore_op = meta_graph.saver_def.restore_op_name
    ends = [tensor.reference for tensor in (*signature.inputs.values(), *signature.outputs.values())]
    known = {node.name for node in whole.node}
    if lost := [end for end in (*ends, restore_op) if end and graphdef.split(end)[0] not in known]:
        raise WireError(f"its graph lacks {name_some(lost)}")
    saved = saved_variables(whole, graphdef.split(restore_op)[0]) if restore_op else {}

    # Without a signature there is no graph to translate, but the variables are still weights.
    proto = pruned(whole, [graphdef.split(end)[0] for end in ends if end] if name else saved)
    model = with_constants(file, proto, payloads)
    changes = dict(sorted(changed_variables(proto, saved).items()))
    signature = signature._replace(refusal=_refusal(name, names, signature), changes=changes)
    graph = model.graph = TensorFlowGraph(proto, signature)
    _keep_code_in_graph(model, graph)
    variables = [node for node in proto.node if node.op in graphdef.VARIABLES and node.name in saved]
    if variables:
        bundle = Bundle(files.open_beside(file, _INDEX, "the index of its variables"), files)
        for node in variables:
            _freeze(node, saved[node.name], bundle, model)
    if name and not wanted and (others := [other for other in names if other not in (name, "serve")]):
        model.notes.append(f"took the signature {name!r}; {SIGNATURE.flag} chooses {name_some(others, 20)}")
    if not name and names:
        model.notes.append(f"its signatures are {name_some(names, 20)}; {SIGNATURE.flag} chooses one")
    return model


def _refusal(name: str | None, names: list[str], signature: Signature) -> str:
    """Why the graph cannot be translated, if that is so."""
    if not name and names:
        return f"the SavedModel has the signatures {name_some(names, 20)}; choose one with {SIGNATURE.flag}"
    if not name:
        return "the SavedModel has no signature; pass signatures= to tf.saved_model.save"
    ends = signature.inputs | signature.outputs
    if composite := [key for key, tensor in ends.items() if not tensor.reference]:
        return f"the signature {name!r} has sparse or ragged tensors ({name_some(composite)})"
    return ""


def _keep_code_in_graph(model: Model, graph: TensorFlowGraph) -> None:
    """The shapes, axes and messages in its functions are not weights, and get new names in each export."""
    outer = {node.name for node in graph.proto.node}
    for name, tensor in list(model.tensors.items()):
        if name not in outer and tensor.nbytes < SMALL_TENSOR and isinstance(tensor, View):
            if tensor.layout is None:
                content = tensor.file.read(tensor.offset, tensor.nbytes)
                tensor = View(tensor.dtype, tensor.shape, tensor.file, 0, Literal(content))
            if isinstance(tensor.layout, Literal):
                graph.constants[name] = tensor
                del model.tensors[name]
    model.skipped = {name: what for name, what in model.skipped.items() if name in outer}


def _freeze(node: Node, saved: Saved, bundle: Bundle, model: Model) -> None:
    number, tensor = node.attr["dtype"].type, None
    if (dtype := graphdef.dtype_of(number)) is None:
        model.skipped[node.name] = graphdef.type_name(number)
    else:
        extents = slices.parse_spec(saved.spec) if saved.spec else ()
        tensor = None if extents is None else bundle.tensor(saved.key, node.name, extents)
        if tensor is None or tensor.dtype != dtype or not _has_shape_of(node, tensor):
            found = "nothing" if tensor is None else f"{tensor.dtype.name} {list(tensor.shape)}"
            raise SourceError(
                f"{bundle.index.path} has {found} under {shown(saved.key)!r}, which does not fit the "
                f"variable {node.name!r}; it may not be of the same save as the graph"
            )
        model.tensors[node.name] = tensor
    node.op = "Const"


def _has_shape_of(variable: Node, tensor: Tensor) -> bool:
    sizes = graphdef.sizes_of(variable.attr["shape"].shape) if "shape" in variable.attr else None
    # The first kind of variable has an empty shape for an unknown one.
    if sizes is None or (variable.op == "Variable" and not sizes):
        return True
    pairs = zip(sizes, tensor.shape, strict=False)
    return len(sizes) == len(tensor.shape) and all(size in (None, found) for size, found in pairs)
