"""Computing the statistics of the tensors and the data file from the manifest's extents."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import isfinite

from streampack.commands.reports import ExtentState, Statistics, TensorStatistics
from streampack.engine.items import Item
from streampack.pack.manifest_pb2 import Manifest, Tensor


def statistics_of(manifest: Manifest, items: Sequence[Item], users: Mapping[str, list[str]]) -> Statistics:
    tensors = [
        _of_tensor(manifest, tensor, item, users.get(item.name, []))
        for tensor, item in zip(manifest.tensors, items, strict=True)
        if not item.is_auxiliary
    ]
    names = {tensor.extent: tensor.name for tensor in reversed(manifest.tensors)}
    new = {item.extent for item in items if item.converted}
    # Containers are shown as if they followed each other in one file.
    sizes_of_files = (
        [manifest.commits[-1].end] if manifest.commits else [file.size for file in manifest.files]
    )
    starts = list(accumulate(sizes_of_files, initial=0))
    extents = [
        ExtentState(
            offset=starts[extent.file] + extent.offset,
            length=extent.length,
            state="new" if index in new else "live" if index in names else "dead",
            name=names.get(index),
        )
        for index, extent in enumerate(manifest.extents)
    ]
    # A gap between two commits holds the bytes that a killed build left behind.
    for before, commit in zip(manifest.commits, manifest.commits[1:], strict=False):
        if commit.start > before.end:
            extents.append(
                ExtentState(offset=before.end, length=commit.start - before.end, state="dead", name=None)
            )
    sizes: Counter[str] = Counter()
    for state in extents:
        sizes[state.state] += state.length
    return Statistics(
        source_nbytes=sum(tensor.source_nbytes for tensor in tensors),
        nbytes=sum(tensor.nbytes for tensor in tensors),
        data_file_bytes=starts[-1],
        live_bytes=sizes["live"] + sizes["new"],
        new_bytes=sizes["new"],
        dead_bytes=sizes["dead"],
        tensors=tensors,
        extents=sorted(extents, key=lambda state: state.offset),
    )


def _of_tensor(manifest: Manifest, row: Tensor, item: Item, nodes: list[str]) -> TensorStatistics:
    tensor, found = item.tensor, manifest.extents[row.extent].statistics
    scales = manifest.tensors[row.scales] if row.HasField("scales") else None
    scales_nbytes = manifest.extents[scales.extent].length if scales else 0
    has_range = found.minimum <= found.maximum
    error = found.error_norm / found.norm if found.norm else 0.0
    return TensorStatistics(
        name=row.name,
        nodes=nodes,
        shape=list(tensor.shape),
        source_dtype=tensor.source.dtype.name,
        dtype=tensor.dtype.name,
        source_nbytes=tensor.source.nbytes,
        nbytes=tensor.nbytes + scales_nbytes,
        minimum=found.minimum if has_range else None,
        maximum=found.maximum if has_range else None,
        relative_error=error if isfinite(error) else None,
        clamped=found.clamped,
        overflowed=found.overflowed,
        flushed=found.flushed,
        not_finite=found.not_finite,
    )
