"""The same job as people do it today. Usage: rivals.py NAME SOURCE FOLDER"""

import os
import sys
from pathlib import Path


def safetensors_torch(source: str, folder: Path) -> None:
    from safetensors.torch import load_file, save_file

    save_file(
        {name: tensor.half() for name, tensor in load_file(source).items()}, folder / "model.safetensors"
    )


def onnx_ir_streaming(source: str, folder: Path) -> None:
    """Lazy tensors, so that one weight at a time is in memory."""
    import numpy as np
    import onnx_ir as ir

    def narrowed(tensor: ir.ExternalTensor) -> ir.LazyTensor:
        def convert() -> ir.Tensor:
            result = ir.Tensor(tensor.numpy().astype(np.float16))
            tensor.release()
            return result

        return ir.LazyTensor(convert, dtype=ir.DataType.FLOAT16, shape=tensor.shape, name=tensor.name)

    model = ir.load(source)
    for value in list(model.graph.initializers.values()):
        value.const_value, value.dtype = narrowed(value.const_value), ir.DataType.FLOAT16
        uses = list(value.uses())
        cast = ir.node("Cast", [value], {"to": ir.DataType.FLOAT})
        model.graph.insert_before(uses[0].node, cast)
        for node, index in uses:
            node.replace_input_with(index, cast.outputs[0])
    ir.save(model, folder / "model.onnx", external_data="model.data")


def onnxruntime_float16(source: str, folder: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # Its shape inference cannot take a model of 2 GiB.
    model = convert_float_to_float16(onnx.load(source), keep_io_types=True, disable_shape_infer=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.data")


def onnxruntime_int8(source: str, folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, folder / "int8.onnx", per_channel=True, use_external_data_format=True)


def tf2onnx(source: str, folder: Path) -> None:
    """Without its optimizers, with which it needs more than 19 GB."""
    from tf2onnx import convert, optimizer, tf_loader

    tf_loader.tf_optimize = lambda inputs, outputs, graph: graph
    optimizer.optimize_graph = lambda graph, *_, **__: graph
    ends = ["--inputs", "x:0", "--outputs", "y:0"]
    sys.argv[1:] = ["--graphdef", source, "--output", str(folder / "model.onnx"), *ends]
    convert.main()


def hex_by_value(source: str, folder: Path) -> None:
    """Only the numbers of Flappie's header, each formatted and trimmed on its own."""
    import pickle
    import re

    zeros = re.compile("0+p")
    with (folder / "model.h").open("w") as header:
        for layer in pickle.loads(Path(source).read_bytes()).sublayers:
            weights = vars(getattr(layer, "sublayers", [layer])[0]).values()
            for array in (weight.container.storage[0] for weight in weights if hasattr(weight, "container")):
                for row in array.reshape(-1, array.shape[-1]).tolist():
                    header.write(", ".join([zeros.sub("p", value.hex()) for value in row]) + ",\n\t")


def zarr_read(source: str, folder: Path) -> None:
    """Only reads: it converts and writes nothing, and keeps one array at a time."""
    import zarr

    for _, array in zarr.open_group(source, mode="r").arrays():
        array[...]


def main(name: str, source: str, output: str) -> None:
    folder = Path(output)
    folder.mkdir()
    globals()[name](source, folder)
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


if __name__ == "__main__":
    main(*sys.argv[1:])
