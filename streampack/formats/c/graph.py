"""The shards of the graph: its ops and its wiring. None of them changes with a weight in the data file."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import Any

from xxhash import xxh3_128_hexdigest

from streampack.formats.c import text
from streampack.formats.c.op_shards import op_shards
from streampack.formats.c.ops import split_graph, wiring_of
from streampack.formats.c.rendering import Renderer, Shard
from streampack.formats.onnx.binding import edited, edits_for, sites_of
from streampack.pack.generated import Streamed
from streampack.pack.manifest_pb2 import Manifest
from streampack.storage.records import Memo, keyed


class GraphShards:
    def __init__(self, manifest: Manifest, render: Renderer, memo: Memo, *, as_one: bool) -> None:
        """With `as_one`, all ops go into one shard."""
        self._manifest, self._render, self._memo = manifest, render, memo
        self._graph = graph = manifest.graph
        self._digest = xxh3_128_hexdigest(graph)

        @cache
        def rendered() -> tuple[list[int], dict[str, bytes]]:
            steps, ops = split_graph(graph)
            # An obfuscated name is a hash, which changes wholly with a renumbering.
            return steps, op_shards(ops, render, shows_names=not manifest.obfuscated, as_one=as_one)

        def shard(name: str) -> Shard:
            """If the memo had its name, a shard is only rendered when its file is missing or edited."""
            is_rendered = rendered.cache_info().currsize > 0
            # A stable file must get the same key from every build, and only Streamed content has a key.
            if is_rendered and not as_one:
                return Shard(name, rendered()[1][name])
            return Shard(name, Streamed(lambda _: [rendered()[1][name]], 0))

        self._steps, names = keyed(memo, "ops", self._digest, lambda: (rendered()[0], list(rendered()[1])))
        self.ops = list(map(shard, names))

    def wiring(self, names_shard: str) -> Shard:
        """It refers to tensors by their index, so it also depends on the shard of their names."""
        op_names = [shard.name for shard in self.ops]

        def variables() -> dict[str, Any]:
            # This imports onnx, which a rebuild of the same graph does without.
            from streampack.formats.c.signature import signature

            inputs, outputs = signature(self._graph)
            return {
                "op_shards": op_names,
                "blocks": text.blocks(wiring_of(self._graph, self._steps)),
                "steps": self._steps,
                "sites": self._sites(),
                "size": len(self._graph),
                "inputs": inputs,
                "outputs": outputs,
            }

        return self._render.shard(
            "wiring", " ".join([self._digest, names_shard, *op_names]).encode(), variables
        )

    def _sites(self) -> list[tuple[int, int, str, int]]:
        """The rows of `struct model_site_` in model.h: the bytes of the graph that depend on the weights."""
        from streampack.formats.onnx.inline import inline_weights

        indexes = {tensor.name: index for index, tensor in enumerate(self._manifest.tensors)}
        sites = [(start, stop - start, "VALUES", 0) for start, stop in inline_weights(self._graph)]
        for start, stop, _, what in sites_of(self._graph):
            kind, number = ("PLACEHOLDER", indexes[what]) if isinstance(what, str) else ("LENGTH", what)
            sites.append((start, stop - start, kind, number))
        return sorted(sites)

    def bound(self, places: Mapping[int, tuple[str, int]]) -> dict[str, Any]:
        """For users' templates: the wiring with the weights' places in it.

        `places` has the shard and the position of each embedded extent.
        """
        edits = edits_for(self._graph, self._manifest, places, self._memo)
        # Every edit lies in the wiring, and makes one of its steps longer or shorter.
        turns, steps = list(accumulate(self._steps)), list(self._steps)
        for start, stop, content in edits:
            steps[bisect_right(turns, start)] += len(content) - (stop - start)
        wiring = wiring_of(edited(self._graph, edits), steps)
        return {"wiring": text.blocks(wiring), "steps": steps, "graph_size": sum(steps)}
