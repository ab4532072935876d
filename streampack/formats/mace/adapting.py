"""From any source's graph to MACE nets and their tensors."""

from dataclasses import replace

from streampack.core.blobs import Blob
from streampack.core.errors import UsageError
from streampack.core.model import Graph, Model, Translation
from streampack.core.options import Options
from streampack.formats.mace import (
    NET_ARG,
    RANGES,
    RUNTIME,
    WINOGRAD,
    quantizes,
    schema,
)
from streampack.formats.mace.graph import MaceGraph
from streampack.formats.mace.mace_pb2 import MultiNet
from streampack.formats.mace.precision import choose_storage, is_quantized

_NUMBERS = int, float


def adapt(model: Model, options: Options, file: Blob) -> Model:
    if isinstance(model.graph, MaceGraph):
        _check_repacking(model.graph.nets, options)
    elif model.graph:
        model = _translated(model, model.graph, options, file)
    else:
        raise UsageError(
            "a MACE model needs a graph, and this source has only weights; use --target c or pack"
        )
    assert isinstance(model.graph, MaceGraph)
    nets = model.graph.nets
    given = (text.partition("=") for text in options[NET_ARG])
    arguments = {name: _typed(value) for name, _, value in given}
    for net in nets.net_def:
        if not schema.argument(net, "runtime_type"):
            runtime = options[RUNTIME] or ("dsp" if any(op.node_input for op in net.op) else "cpu")
            more = {} if runtime == "cpu" or schema.argument(net, "opencl_mem_type") else schema.IMAGE_MEMORY
            schema.set_arguments(net, {"runtime_type": schema.RUNTIME_TYPES[runtime], **more})
        schema.set_arguments(net, arguments)
    return choose_storage(model, nets, options)


def _typed(text: str) -> int | float | str:
    """Parse the value of a --net-arg.

    It is a number only if it prints back as typed, so checksums stay text.
    """
    for kind in _NUMBERS:
        try:
            if str(number := kind(text)) == text and abs(number) < 2**63:
                return number
        except ValueError:
            continue
    return text


def _check_repacking(nets: MultiNet, options: Options) -> None:
    for net in nets.net_def:
        runtime = schema.argument(net, "runtime_type")
        wanted = options[RUNTIME]
        asked = {
            "--winograd": options[WINOGRAD],
            "--ranges": options[RANGES],
            "--runtime": runtime and wanted and runtime.i != schema.RUNTIME_TYPES[wanted],
            "quantizing": quantizes(options) and not is_quantized(net),
        }
        if changes := [what for what, is_asked in asked.items() if is_asked]:
            raise UsageError(
                f"a MACE source keeps its graph, and {changes[0]} would change it; convert the original model"
            )


def _translated(model: Model, graph: Graph, options: Options, file: Blob) -> Model:
    # These imports are local because a MACE source needs none of them, nor the onnx package that they load.
    from streampack.formats.mace import prequantized
    from streampack.formats.mace.hexagon import write_hexagon
    from streampack.formats.mace.lowering import lower
    from streampack.formats.mace.messages import NetWriter
    from streampack.formats.mace.quantizing import quantize
    from streampack.formats.mace.ranges import read_ranges
    from streampack.formats.tensorflow.graph import TensorFlowGraph

    writer = NetWriter(file, options, is_tensorflow=isinstance(graph, TensorFlowGraph))
    if (
        isinstance(graph, TensorFlowGraph)
        and options[RUNTIME] == "dsp"
        and prequantized.is_quantized(graph.proto)
    ):
        model.notes += prequantized.write(writer, graph, model, options)
    else:
        model = graph.in_standard_ops(
            model, options, file, Translation(is_lowered=True, keeps_limits=quantizes(options))
        )
        lowered = lower(model, options, file, read_ranges(path) if (path := options[RANGES]) else {})
        if quantizes(options):
            lowered = quantize(lowered, options, file, model.notes)
        if options[RUNTIME] == "dsp":
            write_hexagon(writer, lowered)
        else:
            writer.write(lowered)
        lowered.net.release_ops()
    return replace(model, tensors=writer.tensors, graph=MaceGraph(writer.nets))
