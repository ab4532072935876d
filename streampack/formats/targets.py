"""Targets lower the graph, then render files from the manifest alone."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from streampack.core.errors import UsageError
from streampack.core.options import ADAPTING_TARGETS, Options
from streampack.core.spelling import choose

if TYPE_CHECKING:
    from streampack.core.model import Model
    from streampack.pack.commit import GeneratedFile
    from streampack.pack.manifest_pb2 import Manifest

# Each is a module of this package.
TARGETS = ("c", "pack", "onnx", "safetensors", "zarr", *ADAPTING_TARGETS, "flappie")
_TARGET_OPTIONS = (
    *("embed", "templates", "max_shard_size", "compute"),
    *("runtime", "winograd", "ranges", "truncate_bf16", "net_arg", "text_dump", "id", "scale"),
)


class Target(Protocol):
    # False if its files work without the graph's weights, so that a selection may drop the graph.
    RENDERS_GRAPH: bool
    # True if its files are copies of the weights and their metadata, and so need no data file.
    COPIES_WEIGHTS: bool
    # Those of the options that not every target uses.
    OPTIONS: tuple[str, ...]

    def index_files(self, options: Options) -> list[str]:
        """The files with fixed names. Also refuses options that the target cannot honour."""

    def lower(self, model: "Model", options: Options) -> bytes:
        """The graph as the manifest stores it."""

    def emit(self, manifest: "Manifest", tag: str) -> "list[GeneratedFile]": ...


def template_files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*/templates/*.j2"))


def override_files(options: Options) -> list[Path]:
    """What --templates holds. Dot files are editors' temporaries."""
    found = Path(options.templates).glob("[!.]*.[jJ]2") if options.templates else ()
    return sorted(found)


def load(options: Options) -> Target:
    name = choose("--target", options.target, TARGETS)
    target = cast(
        Target,
        import_module("streampack.formats." + ("mace.cpp" if name == "mace-cpp" else f"{name}.writer")),
    )
    for option in _TARGET_OPTIONS:
        if getattr(options, option) != Options._field_defaults[option] and option not in target.OPTIONS:
            raise UsageError(f"--target {name} does not use --{option.replace('_', '-')}")
    return target
