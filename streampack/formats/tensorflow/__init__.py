"""TensorFlow's frozen graphs, which are read and translated to ONNX's ops."""

from streampack.core.format import Format, lazy

FORMAT = Format(
    "tensorflow",
    "GraphDef",
    detect=lazy(f"{__name__}.detect:detect"),
    is_guessed=True,
    read=lazy(f"{__name__}.reader:read"),
)
