"""Target `pack`: the data file and its manifest, and nothing else."""

from streampack.formats.onnx.writer import OnnxGraphWriter


class PackWriter(OnnxGraphWriter):
    """It generates no file, so it has nothing to add to its base."""
