"""A model: named tensors and, if the source has one, a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from xxhash import xxh3_128_digest

from streampack.core.blobs import Blob
from streampack.core.errors import UsageError
from streampack.core.obfuscation import Obfuscator
from streampack.core.options import Options
from streampack.core.tensors import Tensor, View


class Asset(NamedTuple):
    """A small file that travels with the weights, such as a config or a tokenizer."""

    path: Path  # for messages
    read: Callable[[], bytes]


@dataclass
class Model:
    tensors: dict[str, Tensor]
    graph: "Graph | None" = None
    # What the user should know about how the options applied.
    notes: list[str] = field(default_factory=list)
    # The source's free text, for the targets that can keep it.
    metadata: dict[str, str] = field(default_factory=dict)
    # What the source holds besides tensors: each name, and what it is.
    skipped: dict[str, str] = field(default_factory=dict)
    # Tensors that cannot be read, each with its error. A build has to leave them out.
    refused: dict[str, str] = field(default_factory=dict)
    # For each chunked array that lacks chunks, how many. They read as its fill value.
    missing_chunks: dict[str, int] = field(default_factory=dict)
    # The fingerprints that the source records for its own tensors. A build refuses one that differs.
    fingerprints: dict[View, bytes] = field(default_factory=dict)
    assets: dict[str, Asset] = field(default_factory=dict)
    # Why the tensors are no longer those that the assets describe, if they are not.
    misfit: str = ""
    # The names of the nodes that use each tensor. They are only looked up for --rule and --report.
    users: dict[str, list[str]] = field(default_factory=dict)


class Port(NamedTuple):
    """An input or an output of a graph. What is unknown is None."""

    name: str
    dtype: str | None = None
    shape: list[int | None] | None = None


class Outline(NamedTuple):
    ops: dict[str, int]  # how often each occurs
    inputs: list[Port]
    outputs: list[Port]


class Translation(NamedTuple):
    """What a translation of a graph is for."""

    # Another translation follows, instead of a runtime that takes the ops as they are.
    is_lowered: bool = False
    # The ranges of fake quantizations are wanted, for a net that will be quantized.
    keeps_limits: bool = False


class Graph:
    """What a build needs of any format's graph. It refers to the model's tensors, and holds no weights."""

    TITLE: ClassVar[str]
    # False if only its own format's writers can take it.
    IS_PORTABLE: ClassVar[bool] = True
    # Whether `in_standard_ops` translates it, which may fold some of its tensors into the graph.
    IS_TRANSLATED: ClassVar[bool] = False
    # It has no ops, and only tells its own runtime what model the tensors make. Other targets drop it.
    IS_METADATA: ClassVar[bool] = False
    # The values of --target that take it, if it is not portable.
    TARGETS: ClassVar[str] = ""

    def serialized(self) -> bytes:
        """Equal graphs must give equal bytes, and different graphs different ones."""
        raise NotImplementedError

    def digest(self) -> bytes:
        return xxh3_128_digest(self.serialized())

    def loaded(self) -> "Graph":
        return self

    def outline(self) -> Outline:
        raise NotImplementedError

    def users(self, tensors: Sequence[str]) -> dict[str, list[str]]:
        """The names of the nodes that use each of the model's tensors, whose names are given in order."""
        return {}

    def obfuscated(self, obfuscator: Obfuscator) -> bytes:
        """Hash its inner names in place, and serialize it. It adds the names that callers need to `kept`."""
        raise NotImplementedError

    def cut(self, model: Model, options: Options) -> Model:
        """With only the tensors that lie between --input-node and --output-node."""
        raise UsageError(f"--input-node and --output-node cannot cut a {self.TITLE} graph")

    def in_standard_ops(self, model: Model, options: Options, file: Blob, translation: Translation) -> Model:
        """With a graph of the package `graph`. A tensor that this makes is a view of `file`."""
        raise UsageError(
            f"a {self.TITLE} graph only goes to --target {self.TARGETS}; --weights-only drops it"
        )

    def notes_on_dropping(self) -> list[str]:
        """What is lost with it that a user might take for weights."""
        return []


class UnreadGraph(Graph):
    """The graph of a file that an earlier build has read. Only `digest` and `loaded` may be called."""

    def __init__(self, digest: bytes, load: Callable[[], Graph]) -> None:
        self._digest, self._load = digest, load

    def digest(self) -> bytes:
        return self._digest

    def loaded(self) -> Graph:
        return self._load()
