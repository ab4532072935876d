"""Xiaomi's MACE: its protobuf graphs are read and written, and target `mace-cpp` gives them as C++."""

import re
from collections.abc import Mapping
from pathlib import Path

from streampack.core.errors import UsageError
from streampack.core.format import Format, lazy
from streampack.core.option import Option, boolean, one_of, path_text, texts
from streampack.core.options import Options
from streampack.core.spelling import choose
from streampack.formats import c

TEMPLATE_FOLDER = Path(__file__).with_name("templates")
RUNTIMES = ("cpu", "gpu", "dsp")


def _net_arguments(option: str, value: object) -> tuple[str, ...]:
    arguments = texts(
        option, [f"{name}={given}" for name, given in value.items()] if isinstance(value, Mapping) else value
    )
    if malformed := [text for text in arguments if not re.match(r"\w+=", text, re.ASCII)]:
        raise UsageError(f"{option}: {malformed[0]!r} is not NAME=VALUE")
    return arguments


def _tile_size(option: str, value: object) -> int | None:
    return int(choose(option, value, ("0", "2", "4"))) or None


RUNTIME: Option[str | None] = Option("runtime", None, one_of(RUNTIMES), "default: cpu", "|".join(RUNTIMES))
WINOGRAD: Option[int | None] = Option(
    "winograd", None, _tile_size, "the tile size of 3x3 convolutions on the gpu", "2|4"
)
# The manifest stores no paths, so `_complete` records this option's effect as the dtype uint8.
RANGES: Option[str | None] = Option(
    "ranges",
    None,
    path_text,
    "lines of NAME@@MIN,MAX, to quantize with --dtype uint8",
    "FILE",
    decides_output=False,
)
TRUNCATE_BF16 = Option("truncate_bf16", False, boolean, "drop bits as MACE does, and do not round to nearest")
NET_ARG: Option[tuple[str, ...]] = Option(
    "net_arg", (), _net_arguments, "store an argument in the net", "NAME=VALUE"
)
TEXT_DUMP = Option("text_dump", False, boolean, "also write the graph as text")
_NET_OPTIONS = RUNTIME, WINOGRAD, RANGES, TRUNCATE_BF16, NET_ARG


def quantizes(options: Options) -> bool:
    """Whether the net is to compute in uint8."""
    return options.dtype in ("int8", "uint8") or options[RUNTIME] == "dsp" or options[RANGES] is not None


def _complete(options: Options) -> Options:
    return options.replace(dtype="uint8") if options[RANGES] and options.dtype == "keep" else options


def _ranges_file(options: Options) -> list[Path]:
    return [Path(path)] if (path := options[RANGES]) else []


FORMAT = Format(
    "mace",
    "MACE",
    detect=lazy(f"{__name__}.detect:detect"),
    is_guessed=True,
    read=lazy(f"{__name__}.reader:read"),
    writer=lazy(f"{__name__}.writer:MaceWriter"),
    writing_options=[*_NET_OPTIONS, TEXT_DUMP],
    dtypes=["uint8"],
    complete=_complete,
    setup_files=_ranges_file,
)
CPP_FORMAT = Format(
    "mace-cpp",
    writer=lazy(f"{__name__}.cpp:MaceCppWriter"),
    writing_options=[*_NET_OPTIONS, c.EMBED],
    dtypes=["uint8"],
    complete=_complete,
    setup_files=lambda options: [
        *_ranges_file(options),
        *c.template_files(TEMPLATE_FOLDER),
        *c.template_files(),
    ],
)
