"""The op shards, and the wiring for model.c. While the graph stays the same, only its offsets are redone."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import Any

from xxhash import xxh3_128_hexdigest

from streampack.formats.c import text
from streampack.formats.c.ops import cut_ops, split_graph, wiring_of
from streampack.formats.c.rendering import Renderer
from streampack.formats.c.tensors import render_shard
from streampack.formats.onnx.binding import edited, edits_for
from streampack.pack.generated import GeneratedFile, Streamed
from streampack.pack.manifest_pb2 import Manifest
from streampack.storage.records import Memo, keyed


def graph_files(
    manifest: Manifest, places: Mapping[int, tuple[str, int]], render: Renderer, memo: Memo
) -> tuple[list[GeneratedFile], dict[str, Any]]:
    """Also the templates' variables. `places` has the shard and the position of each embedded extent."""
    graph = manifest.graph

    @cache
    def rendered() -> tuple[list[int], list[str], dict[str, bytes]]:
        steps, ops = split_graph(graph)
        shards = [render_shard(render, "op", blocks=text.blocks(content)) for content in cut_ops(ops)]
        return steps, [name for name, _ in shards], dict(shards)

    def content_of(name: str) -> bytes | Streamed:
        """If the memo had its name, a shard is only rendered when its file is missing or edited."""
        is_rendered = rendered.cache_info().currsize
        return rendered()[2][name] if is_rendered else Streamed(lambda _: [rendered()[2][name]], 0)

    steps, names = keyed(memo, "ops", xxh3_128_hexdigest(graph), lambda: rendered()[:2])
    # Every edit lies in the wiring, and makes one of its steps longer or shorter.
    edits, turns, steps = edits_for(graph, manifest, places, memo), list(accumulate(steps)), list(steps)
    for start, stop, content in edits:
        steps[bisect_right(turns, start)] += len(content) - (stop - start)
    files = [GeneratedFile(f"{name}.c", content_of(name), is_index=False) for name in sorted(set(names))]
    return files, {
        "op_shards": names,
        "wiring": text.blocks(wiring_of(edited(graph, edits), steps)),
        "steps": steps,
        "graph_size": sum(steps),
    }
