"""Pointing a stored graph's placeholders at the bytes of their tensors."""

from collections.abc import Mapping

from onnx import ModelProto

from streampack.graph import walk
from streampack.pack.manifest_pb2 import Manifest


def bind(manifest: Manifest, places: Mapping[int, tuple[str, int]]) -> bytes:
    """Returns the serialized model.

    `places` has a location and an offset for each extent that is not read from the data file.
    """
    model = ModelProto.FromString(manifest.graph)
    indexes = {tensor.name: tensor.extent for tensor in manifest.tensors}
    extents, data_file = manifest.extents, manifest.data_file
    for name, slot in walk.each_placeholder(model):
        extent = extents[indexes[name]]
        location, offset = places.get(indexes[name], (data_file, extent.offset))
        walk.set_external(slot.tensor, location=location, offset=str(offset), length=str(extent.length))
    return model.SerializeToString(deterministic=True)
