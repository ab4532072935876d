"""From any source's graph to MACE nets and their tensors."""

from dataclasses import replace

from streampack.core.blobs import Blob
from streampack.core.errors import UsageError
from streampack.core.model import Model
from streampack.core.options import Options
from streampack.formats.mace import schema
from streampack.formats.mace.precision import choose_storage, is_quantized

_NUMBERS = int, float


def adapt(model: Model, options: Options, file: Blob) -> Model:
    if model.nets:
        _check_repacking(model, options)
    elif model.graph or model.graphdef:
        model = _translated(model, options, file)
    else:
        raise UsageError(
            "a MACE model needs a graph, and this source has only weights; use --target c or pack"
        )
    assert model.nets
    given = (text.partition("=") for text in options.net_arg)
    arguments = {name: _typed(value) for name, _, value in given}
    for net in model.nets.net_def:
        if not schema.argument(net, "runtime_type"):
            runtime = options.runtime or ("dsp" if any(op.node_input for op in net.op) else "cpu")
            more = {} if runtime == "cpu" or schema.argument(net, "opencl_mem_type") else schema.IMAGE_MEMORY
            schema.set_arguments(net, {"runtime_type": schema.RUNTIME_TYPES[runtime], **more})
        schema.set_arguments(net, arguments)
    return choose_storage(model, options)


def _typed(text: str) -> int | float | str:
    """Only what prints back as it was typed is a number, so that a checksum stays text."""
    for kind in _NUMBERS:
        try:
            if str(number := kind(text)) == text and abs(number) < 2**63:
                return number
        except ValueError:
            continue
    return text


def _check_repacking(model: Model, options: Options) -> None:
    assert model.nets
    for net in model.nets.net_def:
        runtime = schema.argument(net, "runtime_type")
        asked = {
            "--winograd": options.winograd,
            "--ranges": options.ranges,
            "--runtime": runtime and options.runtime and runtime.i != schema.RUNTIME_TYPES[options.runtime],
            "quantizing": options.quantizes and not is_quantized(net),
        }
        if changes := [what for what, is_asked in asked.items() if is_asked]:
            raise UsageError(
                f"a MACE source keeps its graph, and {changes[0]} would change it; convert the original model"
            )


def _translated(model: Model, options: Options, file: Blob) -> Model:
    # A MACE source needs none of these, nor ONNX.
    from streampack.formats.mace import prequantized
    from streampack.formats.mace.hexagon import write_hexagon
    from streampack.formats.mace.lowering import lower
    from streampack.formats.mace.messages import Writer
    from streampack.formats.mace.quantizing import quantize
    from streampack.formats.mace.ranges import read_ranges
    from streampack.graph.lowering.refusing import in_onnx_ops

    writer = Writer(file, options, is_tensorflow=model.graphdef is not None)
    if model.graphdef and options.runtime == "dsp" and prequantized.is_quantized(model.graphdef):
        model.notes += prequantized.write(writer, model, options)
    else:
        model = in_onnx_ops(model, options, file)
        lowered = lower(model, options, file, read_ranges(options.ranges) if options.ranges else {})
        if options.quantizes:
            lowered = quantize(lowered, options, file, model.notes)
        if options.runtime == "dsp":
            write_hexagon(writer, lowered)
        else:
            writer.write(lowered)
        lowered.net.release_ops()
    return replace(model, tensors=writer.tensors, nets=writer.nets, graph=None, graphdef=None)
