"""The known formats: the built-in ones, and those that other packages name as entry points."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from streampack.core.errors import UsageError
from streampack.core.format import Format
from streampack.core.spelling import choose

ENTRY_POINT_GROUP = "streampack.formats"
DEFAULT_TARGET = "c"
# In the order in which they are asked about a source. A looser test comes after a stricter one.
_BUILT_IN = (
    "huggingface:SAFETENSORS_FORMAT",
    "barracuda:FORMAT",
    "pytorch:FORMAT",
    "pytorch:DISTRIBUTED_FORMAT",
    "numpy:FORMAT",
    "huggingface:FORMAT",
    "zarr:FORMAT",
    "gguf:FORMAT",
    "mace:FORMAT",
    "mace:CPP_FORMAT",
    "onnx:FORMAT",
    "tensorflow:SAVED_MODEL_FORMAT",
    "tensorflow:CHECKPOINT_FORMAT",
    "tensorflow:FORMAT",
    "flappie:FORMAT",
    "c:FORMAT",
    "pack:FORMAT",
)


class Scheme(NamedTuple):
    """Of a URL."""

    host_class: str  # as "module:name"
    host_parts: int  # So many parts of the path name the host.


SCHEMES = {
    "hf": Scheme("streampack.formats.huggingface.hub:Hub", 2),
    "s3": Scheme("streampack.storage.remote.s3:Bucket", 1),
    "https": Scheme("streampack.storage.remote.web:WebServer", 1),
    "http": Scheme("streampack.storage.remote.web:WebServer", 1),
}


@cache
def built_in() -> tuple[Format, ...]:
    references = (reference.split(":") for reference in _BUILT_IN)
    return tuple(
        getattr(import_module(f"streampack.formats.{package}"), name) for package, name in references
    )


@cache
def plugins() -> tuple[Format, ...]:
    """Finding them takes as long as a build with nothing to do, so ask the built-in ones first."""
    from importlib.metadata import entry_points

    found = {known.name: known for known in built_in()}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        what = f"the format {entry.name!r} ({entry.value})"
        try:
            plugin = entry.load()
        except Exception as error:  # Another package can fail in any way.
            raise UsageError(f"cannot load {what}: {error!r}; mend or uninstall its package") from error
        if not isinstance(plugin, Format):
            raise UsageError(f"{what} is no streampack.plugin.Format; mend or uninstall its package")
        if plugin.name in found:
            raise UsageError(f"{what} takes the name {plugin.name!r} of another; uninstall one of them")
        found[plugin.name] = _with_its_code(plugin, Path(import_module(entry.module).__file__ or ""))
    return tuple(found.values())[len(built_in()) :]


def _with_its_code(plugin: Format, module: Path) -> Format:
    """Installing another version of a plugin then calls for a new build."""
    return plugin._replace(setup_files=lambda options: [module, *plugin.setup_files(options)])


def formats() -> Iterator[Format]:
    """Plugins are only looked for if the caller goes on past the built-in formats."""
    yield from built_in()
    yield from plugins()


def named(name: str) -> Format | None:
    return next((known for known in formats() if known.name == name), None)


def target(typed: object) -> Format:
    found = named(str(typed).strip().lower())
    if found and found.writer:
        return found
    return target(choose("--target", typed, target_names(*formats())))


def target_names(*among: Format) -> list[str]:
    return sorted(known.name for known in among if known.writer)
