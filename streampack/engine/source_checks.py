"""Checking tensors against the checksums that their source records, before any is converted."""

import json
from collections.abc import Container

from streampack.core.errors import SourceError
from streampack.core.tensors import View
from streampack.engine.workers import Workers
from streampack.storage.records import as_json
from streampack.storage.sources import SourceFiles

_TOPIC = "checked"


def check_sources(files: SourceFiles, used: Container[View] | None, workers: Workers) -> None:
    """Run the checks of the views `used`, or all of them. An unchanged file is not read again."""
    passed = {file: set(json.loads(files.memo(file).get(_TOPIC, "[]"))) for file in files.opened()}
    due = {}
    for check, name in files.checks.items():
        (view,) = check.leaves
        if (used is None or view in used) and (place := check.text + view.place) not in passed[view.file]:
            passed[view.file].add(place)
            due[f"{view.file.path}: tensor {name!r} at byte {view.offset:,}"] = check
    if damaged := workers.objections(due):
        files.check_unchanged()
        raise SourceError(
            f"{damaged[0]} does not have the checksum that was saved with it; "
            "the file is damaged, or of another save than the rest"
        )
    for file, places in passed.items():
        if places:
            files.memo(file)[_TOPIC] = as_json(sorted(places))
