"""Keeping what the passes made of a model with a graph, so that they need not run again.

That depends on the options, the graph, where the tensors lie, and the values that the passes read. The memos
are dropped when the options change, a key covers the next two, and the readings are repeated.
"""

import io
import json
import pickle
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from xxhash import xxh3_128, xxh3_128_hexdigest

from streampack.core import layouts
from streampack.core.blobs import Blob
from streampack.core.dtypes import DType
from streampack.core.errors import StreampackError
from streampack.core.model import Model
from streampack.core.readings import Reading, Record, recording
from streampack.core.tensors import Tensor
from streampack.storage.records import as_json
from streampack.weights.screening import Screen

_TOPIC = "passes"
# Above this, a result holds so many folded constants that keeping it would cost more than it saves.
_MOST_BYTES = 32 << 20
_PLAIN_CLASSES = (Model, Reading, DType, Tensor, layouts.Run, layouts.Member, *get_args(layouts.Layout))


# The model, the lowered graph, and whether the source's was translated. A recalled model lacks its graph.
Passed = tuple[Model, bytes, bool]


def recalled_or_run(
    source: Model, digest: bytes, earlier_graph: bytes, screen: Screen, run: Callable[[], Passed]
) -> Passed:
    """`digest` is that of the source's graph, and `earlier_graph` is the one in the previous manifest."""
    memo, key = screen.files.shared_memo, _key(source, digest, screen)
    if _TOPIC in memo:
        known_key, graph_digest, is_translated, content = json.loads(memo[_TOPIC])
        is_alike = known_key == key and graph_digest == xxh3_128_hexdigest(earlier_graph)
        if is_alike and (model := _if_values_agree(b64decode(content), screen)):
            return replace(model, fingerprints=source.fingerprints), earlier_graph, is_translated
        del memo[_TOPIC]
    with recording(record := Record()):
        model, lowered, is_translated = run()
    if record.is_complete:
        with io.BytesIO() as file:
            _Pickler(file).dump((replace(model, graph=None, fingerprints={}), record.readings))
            if file.tell() <= _MOST_BYTES:
                graph_digest, content = xxh3_128_hexdigest(lowered), b64encode(file.getvalue())
                memo[_TOPIC] = as_json([key, graph_digest, is_translated, content.decode()])
    return model, lowered, is_translated


def _key(model: Model, digest: bytes, screen: Screen) -> str:
    paths = [file.path for file in screen.files.opened()]
    rest = model.notes, model.metadata, model.skipped, model.refused, model.missing_chunks
    # A report needs the users of each tensor, which the passes do not look up otherwise.
    modes = screen.checks_int8_first, bool(screen.options.report)
    key = xxh3_128(digest + ascii((paths, rest, modes)).encode())
    places = [
        (name, leaf.file.path, leaf.place, leaf.layout)
        for name, tensor in model.tensors.items()
        for leaf in tensor.leaves
    ]
    key.update(ascii(places).encode())
    return key.hexdigest()


def _if_values_agree(content: bytes, screen: Screen) -> Model | None:
    model: Model
    try:
        model, readings = _Unpickler(content, screen).load()
    except (pickle.UnpicklingError, AttributeError, ImportError):
        return None  # It names a plugin's class, or one that an edited checkout no longer has.
    try:
        is_valid = all(_is_untouched(reading, screen) or reading.still_holds() for reading in readings)
    except StreampackError:
        return None  # The passes will say what is wrong with the source.
    return model if is_valid else None


def _is_untouched(reading: Reading, screen: Screen) -> bool:
    """The screen's own functions take dicts of tensors, and know which files they need not read again."""
    files = [leaf.file for given in reading.arguments if isinstance(given, Tensor) for leaf in given.leaves]
    return bool(files) and all(map(screen.files.is_unchanged, files))


class _Pickler(pickle.Pickler):
    """It leaves out the files and the screen, since each build has its own."""

    def persistent_id(self, value: object) -> str | None:
        return value.path if isinstance(value, Blob) else "" if isinstance(value, Screen) else None


class _Unpickler(pickle.Unpickler):
    """It makes only plain values of our own, and calls nothing else."""

    def __init__(self, content: bytes, screen: Screen) -> None:
        super().__init__(io.BytesIO(content))
        self._current = {"": screen, **{file.path: file for file in screen.files.opened()}}

    def persistent_load(self, path: str) -> object:
        return self._current[path]

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("streampack.") and not module.endswith("__main__"):
            found = super().find_class(module, name)
            if (
                issubclass(found, _PLAIN_CLASSES)
                if isinstance(found, type)
                else hasattr(found, "is_declared")
            ):
                return found
        raise pickle.UnpicklingError(f"{module}.{name}")
