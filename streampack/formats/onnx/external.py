"""The external data files of an ONNX model."""

from streampack.core.blobs import Blob
from streampack.core.errors import SourceError
from streampack.core.tensors import View
from streampack.formats.huggingface.cache import in_one_hub_cache
from streampack.storage.remote.urls import path_of
from streampack.storage.sources import SourceFiles


class DataFiles:
    def __init__(self, model: Blob, files: SourceFiles) -> None:
        self._model, self._files = model, files
        self._by_location: dict[str, Blob] = {}

    def open(self, name: str, location: str) -> Blob:
        """`name` is that of a tensor in it."""
        if location not in self._by_location:
            file = self._files.open_beside(self._model, location, f"the external data of {name!r}")
            # Any file is valid external data, so a link could smuggle a private file into the output.
            model, target = path_of(self._model.path), path_of(file.path).resolve()
            is_beside = any(map(target.is_relative_to, (model.parent.resolve(), model.resolve().parent)))
            if not is_beside and not in_one_hub_cache(model.resolve(), target):
                raise SourceError(
                    f"{file.path} escapes the model's folder through a link to {target}; "
                    "keep the model and its data in one folder, and link to both or to neither"
                )
            self._by_location[location] = file
        return self._by_location[location]

    def check_reach(self, name: str, view: View) -> None:
        if (end := view.offset + view.nbytes) > view.file.size:
            raise SourceError(
                f"{view.file.path} is truncated, or the offsets in {self._model.path} are wrong: tensor "
                f"{name!r} ends at byte {end}, outside the file of {view.file.size} bytes"
            )
