"""Running a build and its source in ONNX Runtime, on the same inputs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from onnx import helper

from streampack.core.errors import UsageError
from streampack.core.options import Options
from streampack.formats.onnx import FORMAT
from streampack.formats.onnx.binding import bind
from streampack.formats.onnx.running import feeds as given_feeds
from streampack.formats.onnx.running import seeding
from streampack.formats.onnx.running.sessions import RuntimeFailure, Session, require_runtime
from streampack.formats.writing import stored_graph
from streampack.graph import walk
from streampack.graph.onnx_graph import OnnxGraph
from streampack.pack import manifest as manifests
from streampack.pack.manifest_pb2 import Manifest

_RANDOM_OPS = walk.op_set(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)


class Comparison:
    """Only one of the two models is loaded at a time."""

    def __init__(self, folder: Path, manifest: Manifest, feeds: object) -> None:
        self._folder, self._manifest = folder, manifest
        if not isinstance(graph := stored_graph(manifest), OnnxGraph):
            target = manifests.options_of(manifest)["target"]
            held = f"a {graph.TITLE} model" if graph else "only weights"
            raise UsageError(
                f"--run needs an ONNX graph, and this build for --target {target} has {held}; "
                "ONNX Runtime runs the targets onnx, c and pack of a source with a graph"
            )
        require_runtime()
        self._graph = graph.proto
        self._feeds = None if feeds is True else given_feeds.fitted(feeds, graph.proto)
        self.notes: list[str] = []
        # Unless both models draw the same numbers, their noise hides the error.
        self._is_random = not _RANDOM_OPS.isdisjoint(walk.op_counts(graph.proto))
        if self._is_random:
            self.notes.append("the random ops of both models get the same seed")

    def run_source(
        self,
        file: Path | None,
        format_name: str,
        options: Options,
        converted: Callable[[], AbstractContextManager[Path]],
    ) -> dict[str, Any]:
        """`file` is the source, if it is one local file. `converted` gives a folder with an exact copy."""
        is_edited = options.input_node or options.output_node or self._is_random
        try:
            if file and format_name == FORMAT.name and not is_edited:
                session = None
                # The runtime refuses some files that a copy mends, such as those whose data is a link.
                with suppress(RuntimeFailure):
                    session = Session(file)
                if session:
                    return self._run_reference(session)
            self.notes.append("the reference is the source as streampack converts it with --dtype keep")
            with converted() as folder:
                return self._run_reference(self._session(folder, manifests.load(manifests.find(folder))))
        except RuntimeFailure as failure:
            raise UsageError(f"ONNX Runtime cannot run the source: {failure}") from None

    def _run_reference(self, session: Session) -> dict[str, Any]:
        if self._feeds is not None:
            return session.run(self._feeds)
        failures = []
        for feeds in seeding.candidates(self._graph):
            try:
                results = session.run(feeds)
            except RuntimeFailure as failure:
                failures.append(f"on the seeded inputs {seeding.described(feeds)}: {failure}")
                continue
            self._feeds = feeds
            if feeds:
                self.notes.append(f"the inputs are seeded: {seeding.described(feeds)}")
            return results
        raise UsageError(f"ONNX Runtime cannot run the source {failures[0]}; {seeding.ADVICE}")

    def run_build(self) -> dict[str, Any] | str:
        """After `run_source`. Gives the outputs, or why there are none."""
        assert self._feeds is not None
        try:
            return self._session(self._folder, self._manifest).run(self._feeds)
        except RuntimeFailure as failure:
            return f"ONNX Runtime runs the source, but not this build: {failure}"

    def _session(self, folder: Path, manifest: Manifest) -> Session:
        model = bind(manifest, {})
        return Session(_with_seeds(model) if self._is_random else model, folder)


def _with_seeds(serialized: bytes) -> bytes:
    """All get the same one, since a conversion may reorder the nodes."""
    graph = OnnxGraph.parse(serialized)
    for node in walk.nodes(graph.proto):
        is_random = node.op_type in _RANDOM_OPS and node.domain in walk.DEFAULT_DOMAINS
        if is_random and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", 1.0))
    return graph.serialized()
