"""Reading an ONNX model. If only its external data has changed, the graph is only read on demand."""

import json
from functools import cache
from typing import TYPE_CHECKING

from streampack.core import dtypes
from streampack.core.blobs import Blob
from streampack.core.layouts import Run, Runs
from streampack.core.model import Model, UnreadGraph
from streampack.core.options import Options
from streampack.core.tensors import View
from streampack.formats.onnx.external import DataFiles
from streampack.storage.records import as_json
from streampack.storage.sources import SourceFiles

if TYPE_CHECKING:
    from streampack.formats.onnx.extracting import Extracted

_TOPIC = "onnx"


def read(file: Blob, files: SourceFiles, options: Options) -> Model:
    data_files, memo = DataFiles(file, files), files.memo(file)

    def extracted() -> "Extracted":
        from streampack.formats.onnx.extracting import extract

        return extract(file, data_files)

    if _TOPIC not in memo:
        graph, tensors, locations = extracted()
        if locations:
            rows = [_row(name, view, locations.get(name)) for name, view in tensors.items()]
            memo[_TOPIC] = as_json([graph.digest().hex(), rows])
        return Model(dict(tensors), graph)
    digest, rows = json.loads(memo[_TOPIC])
    model = Model({}, UnreadGraph(bytes.fromhex(digest), lambda: extracted().graph))
    shared = cache(lambda *shape: shape)  # Most tensors have one of a few shapes.
    for name, dtype, shape, location, offset, runs in rows:
        holder = file if location is None else data_files.open(name, location)
        layout = None if runs is None else Runs(tuple(Run(*run) for run in runs))
        model.tensors[name] = view = View(dtypes.BY_NAME[dtype], shared(*shape), holder, offset, layout)
        if location is not None:
            data_files.check_reach(name, view)
    return model


def _row(name: str, view: View, location: str | None) -> tuple[object, ...]:
    runs = view.layout.runs if isinstance(view.layout, Runs) else None
    return name, view.dtype.name, view.shape, location, view.offset, runs
