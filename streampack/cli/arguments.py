"""The command line's grammar. Option values are checked in streampack.options."""

import re
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, NoReturn

from streampack import __version__
from streampack.cli.config import CONFIG_NAME
from streampack.commands.build import DEFAULT_OUTPUT
from streampack.core.errors import printable, shortened
from streampack.core.options import DTYPES, EMBEDDINGS, OVERFLOW_POLICIES, RUNTIMES, WATCH_OPTIONS, Options
from streampack.core.spelling import nearest
from streampack.formats.targets import TARGETS

_FLAPPIE = "print the C header of a flip-flop network for Flappie"


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"streampack: error: {shortened(printable(message))}; see '{self.prog} --help'\n")

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]


def parse(words: list[str]) -> dict[str, Any]:
    root, commands = _parsers()
    if words and not words[0].startswith("-") and words[0] not in commands:
        near = nearest(words[0], commands)
        hint = f"did you mean {near}?" if near else f"choose from {', '.join(commands)}"
        root.error(f"unknown command {words[0]!r} ({hint})")
    if words and words[0].startswith("--") and words[0] not in root.flags:
        root.error(_unknown_flag(words[0], root, commands))
    # Before argparse, which would take an unknown flag's value for the source, or miss an argument first.
    if words and (command := commands.get(words[0])):
        flags = (word.partition("=")[0] for word in takewhile("--".__ne__, words[1:]))
        for flag in flags:
            # After one dash, "-oout" is -o with its value, and a negative number is no flag.
            is_known = flag in command.flags or (flag[:2] in ("-o", "-h") and f"-{flag}" not in command.flags)
            if re.fullmatch(r"--?[A-Za-z][\w-]*", flag) and not is_known:
                command.error(_unknown_flag(flag, command, commands))
    arguments, unknown = root.parse_known_args(words)
    if unknown:
        commands[arguments.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return vars(arguments)


def _unknown_flag(flag: str, command: Parser, commands: Mapping[str, Parser]) -> str:
    if owners := [name for name, other in commands.items() if flag in other.flags]:
        return f"unrecognized arguments: {flag} is an option of {' and '.join(owners)}"
    near = nearest("--" + flag.lstrip("-").replace("_", "-"), command.flags)
    return f"unrecognized arguments: {flag}" + (f" (did you mean {near}?)" if near else "")


def _parsers() -> tuple[Parser, Mapping[str, Parser]]:
    # Without abbreviations, a new option cannot break an old command.
    root = Parser(
        prog="streampack", description="Convert very large models, incrementally.", allow_abbrev=False
    )
    root.add_argument("--version", action="version", version=f"streampack {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as one line of JSON")
        sub.add_argument("--quiet", action=BooleanOptionalAction, help="print only errors")
        return sub

    _add_build_arguments(command("build", "convert a model into an output folder"))
    inspect = command("inspect", "list the tensors and ops of a source or an output folder")
    inspect.add_argument("path", metavar="PATH")
    _add_reading_arguments(inspect.add_argument)
    verify = command("verify", "check every checksum and generated file of an output folder")
    verify.add_argument("output", metavar="DIR")
    verify.add_argument("--source", metavar="PATH", help="also compare the values with this source")
    diff = command("diff", "list the tensors that differ between two sources or output folders")
    diff.add_argument("before", metavar="A")
    diff.add_argument("after", metavar="B")
    _add_reading_arguments(diff.add_argument)
    for comparing in (verify, diff):
        comparing.add_argument(
            "--ranges", metavar="FILE", help="those of a MACE build, to compare its source"
        )
    command("compact", "drop the dead bytes of an output folder").add_argument("output", metavar="DIR")
    flappie = commands.add_parser("flappie", help=_FLAPPIE, description=_FLAPPIE, allow_abbrev=False)
    flappie.set_defaults(json=False)
    flappie.add_argument("--quiet", action="store_true", help="print only the header, and errors")
    flappie.add_argument("model", metavar="MODEL", help="a Sloika pickle")
    _add_flappie_arguments(flappie.add_argument)
    # Its own parser reads what follows.
    commands.add_parser("mace-convert", help="the flags of MACE's converter of 2018", add_help=False)
    return root, commands.choices


def _add_flappie_arguments(add: Callable[..., object]) -> None:
    add("--id", metavar="ID", help="goes into the header's names")
    add("--scale", action=BooleanOptionalAction, help="multiply the filters by 1.4826, the MAD factor")


def _add_reading_arguments(add: Callable[..., object]) -> None:
    add("--subtree", metavar="NAME", help="read only this part of a checkpoint, and drop its prefix")
    add(
        "--raw-dtype",
        action="append",
        metavar="DTYPE",
        help="of arrays saved as raw records, such as bfloat16",
    )


def _add_build_arguments(build: ArgumentParser) -> None:
    add = build.add_argument
    add(
        "source",
        metavar="SOURCE",
        nargs="?",
        help="an ONNX, GraphDef, safetensors, PyTorch or other model file, a zarr store, or shards",
    )
    add("-o", "--output", metavar="DIR", help=f"default: {DEFAULT_OUTPUT}")
    add("--config", metavar="FILE", help=f"settings; flags win (default without SOURCE: {CONFIG_NAME})")
    add("--incremental", action=BooleanOptionalAction, help="reuse the build in DIR; write only what changed")

    add = build.add_argument_group("how the source is read").add_argument
    _add_reading_arguments(add)
    add(
        "--input-node",
        action="append",
        metavar="NAME[=SHAPE]",
        help="cut the graph here, or fix a shape; repeatable",
    )
    add("--output-node", action="append", metavar="NAME", help="keep only what this needs; repeatable")
    add("--strict-chunks", action="store_true", help="a missing zarr chunk is an error, not the fill value")

    add = build.add_argument_group("what is written").add_argument
    add("--target", metavar="|".join(TARGETS), help="default: c")
    add(
        "--dtype",
        metavar="|".join(DTYPES),
        help="how float weights are stored (default: keep); for MACE also uint8",
    )
    add("--rule", action="append", metavar="GLOB=DTYPE", help="beats --dtype; repeatable, last match wins")
    add(
        "--on-overflow",
        metavar="|".join(OVERFLOW_POLICIES),
        help="for a value too large for its dtype (default: error)",
    )
    add(
        "--compute", metavar="f16", help="also do ONNX arithmetic in f16; inputs and outputs keep their types"
    )
    add(
        "--keep-f32",
        action="append",
        metavar="GLOB",
        help="with --compute: op types or nodes to leave; repeatable",
    )
    add("--include", action="append", metavar="GLOB", help="store only these tensors; repeatable")
    add("--exclude", action="append", metavar="GLOB", help="leave these tensors out; repeatable")
    add("--weights-only", action="store_true", help="drop the graph")
    add("--tag", metavar="NAME", help="names the files and C symbols (default: model)")
    add("--align", metavar="BYTES", help="of each tensor in the data file (default: 64)")

    add(
        "--obfuscate", metavar="KEY", help="hash the inner names with KEY, or with env:NAME; encrypts nothing"
    )
    add("--name-map", metavar="FILE", help="write what each obfuscated name stands for")

    add = build.add_argument_group("targets c and mace-cpp").add_argument
    add("--embed", metavar="|".join(EMBEDDINGS), help="put the weights into the program (default: none)")
    add("--templates", metavar="DIR", help="override templates by file name")

    add = build.add_argument_group("targets mace and mace-cpp").add_argument
    add("--runtime", metavar="|".join(RUNTIMES), help="default: cpu")
    add("--winograd", metavar="2|4", help="the tile size of 3x3 convolutions on the gpu")
    add("--ranges", metavar="FILE", help="lines of NAME@@MIN,MAX, to quantize to uint8")
    add("--truncate-bf16", action="store_true", help="drop bits as MACE does, and do not round to nearest")
    add("--net-arg", action="append", metavar="NAME=VALUE", help="store an argument in the net; repeatable")
    add("--text-dump", action="store_true", help="target mace: also write the graph as text")

    _add_flappie_arguments(build.add_argument_group("target flappie").add_argument)

    add = build.add_argument_group("target safetensors").add_argument
    add("--max-shard-size", metavar="SIZE", help="above this, write shards and an index (default: 5G)")

    add = build.add_argument_group("how it runs").add_argument
    add("--jobs", metavar="N", help="worker threads (default: the usable cores)")
    add("--max-memory", metavar="SIZE", help="for weight buffers (default: 64M)")
    add("--scheduler", metavar="ADDRESS", help="do the work on this dask cluster, which shares the files")
    add("--no-mmap", action="store_true", help="read the source by position, not through mappings")
    add("--no-compact", action="store_true", help="keep appending, however many bytes are dead")
    add("--dry-run", action="store_true", help="say what would be done, and write nothing")
    add("--check", action="store_true", help="a dry, incremental run that exits 1 if DIR is stale")
    add("--report", metavar="FILE.html", help="write a page with each tensor's size, range and error")
    add("--explain", action="store_true", help="give one reason for each thing rebuilt")

    add = build.add_argument_group("watching").add_argument
    add("--watch", action=BooleanOptionalAction, help="build now, and after each change to the source")
    add("--exec", metavar="COMMAND", help="a shell command to run after each commit")
    add("--ready", metavar="FILE", help="wait for this marker, which the trainer writes last")
    add("--quiet-period", metavar="SECONDS", help="how long the source must rest first (default: 0.3)")
    add("--poll", action="store_true", help="for network file systems, which send no events")

    # An absent flag leaves the choice to the config file.
    build.set_defaults(**dict.fromkeys((*Options._fields, *WATCH_OPTIONS)))
