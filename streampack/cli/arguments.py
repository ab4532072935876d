"""The command line's grammar. Each option checks its own value, so flags are passed on as text."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Mapping, Sequence
from typing import Any

from streampack import __version__
from streampack.cli.compatibility import COMPATIBILITY_COMMANDS
from streampack.cli.config import CONFIG_NAME
from streampack.cli.examples import EXAMPLES, described
from streampack.cli.parser import CMakeFolder, Parser, add_options, flags_in, unknown_flag
from streampack.commands.build import DEFAULT_OUTPUT
from streampack.commands.watching.options import WATCH_OPTIONS
from streampack.core import registry
from streampack.core.format import Format
from streampack.core.option import Option
from streampack.core.option_table import declared_by
from streampack.core.options import COMMON_OPTIONS, Options
from streampack.core.spelling import nearest
from streampack.formats import running

# The options with which `inspect` and `diff` read a source.
_READING: tuple[Option[Any], ...] = Options.subtree, Options.raw_dtype


def parse(words: list[str]) -> dict[str, Any]:
    # Making parsers is a good part of a build that has nothing to do, so that gets only its own.
    is_build = words[:1] == ["build"]
    root, commands = _parsers(registry.built_in(), only_build=is_build)
    if is_build and any(
        flag in ("-h", "--help") or (flag not in commands["build"].flags and flag[:2] != "-o")
        for flag in flags_in(words)
    ):
        root, commands = _parsers(list(registry.formats()))
    if words and not words[0].startswith("-") and words[0] not in commands:
        near = nearest(words[0], commands)
        hint = f"did you mean {near}?" if near else f"choose from {', '.join(commands)}"
        root.error(f"unknown command {words[0]!r} ({hint})")
    if words and words[0].startswith("--") and words[0] not in root.flags:
        root.error(unknown_flag(words[0], root, commands))
    if words and (command := commands.get(words[0])):
        command.refuse_unknown_flags(words[1:], commands)
    arguments, unknown = root.parse_known_args(words)
    if unknown:
        commands[arguments.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return vars(arguments)


def _parsers(formats: Sequence[Format], *, only_build: bool = False) -> tuple[Parser, Mapping[str, Parser]]:
    # Without abbreviations, a new option cannot break an old command.
    root = Parser(
        prog="streampack", description="Convert very large models, incrementally.", allow_abbrev=False
    )
    root.add_argument("--version", action="version", version=f"streampack {__version__}")
    root.add_argument(
        "--cmake-dir", action=CMakeFolder, nargs=0, default=SUPPRESS, help="print the folder for find_package"
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    of_formats = {job: words for owner in formats for job, words in owner.examples.items()}
    examples = EXAMPLES | {"build": of_formats | EXAMPLES["build"]}

    def command(name: str, summary: str) -> ArgumentParser:
        description = described(name, summary, examples[name])
        sub = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as one line of JSON")
        sub.add_argument("--quiet", action=BooleanOptionalAction, help="print only errors")
        return sub

    _add_build_arguments(command("build", "convert a model into an output folder"), formats)
    if only_build:
        return root, commands.choices
    inspect = command("inspect", "list the tensors and ops of a source or an output folder")
    inspect.add_argument("path", metavar="PATH")
    add_options(inspect.add_argument, [*_READING, declared_by(formats)["signature"]])
    verify = command("verify", "check every checksum and generated file of an output folder")
    verify.add_argument("output", metavar="DIR")
    verify.add_argument("--source", metavar="PATH", help="also compare the values with this source")
    verify.add_argument(
        "--run", metavar=running.METAVAR, nargs="?", const=True, default=False, help=running.HELP
    )
    diff = command("diff", "list the tensors that differ between two sources or output folders")
    diff.add_argument("before", metavar="A")
    diff.add_argument("after", metavar="B")
    add_options(diff.add_argument, _READING)
    diff.add_argument("--values", action="store_true", help="add how much each changed tensor differs")
    for option in (Options.lora, Options.average):
        verify.add_argument(
            option.flag,
            action="append",
            metavar=option.metavar,
            help="as the build had it, to compare its source",
        )
    for comparing in (verify, diff):
        comparing.add_argument(
            "--ranges", metavar="FILE", help="those that the build had, to compare its source"
        )
    verify.add_argument("--imatrix", metavar="FILE", help="the one that the build had, to compare its source")
    command("compact", "drop the dead bytes of an output folder").add_argument("output", metavar="DIR")
    delta = command("delta", "write what one build lacks of another, as a file to ship")
    delta.add_argument("old", metavar="OLD")
    delta.add_argument("new", metavar="NEW")
    delta.add_argument("-o", "--output", metavar="FILE", required=True, help="the delta to write")
    apply = command("apply", "turn a copy of a delta's old build into its new one")
    apply.add_argument("file", metavar="FILE")
    apply.add_argument("output", metavar="DIR")
    for name, summary in COMPATIBILITY_COMMANDS.items():
        # Each has a parser of its own, so this only lists it.
        commands.add_parser(name, help=summary, add_help=False)
    return root, commands.choices


def _add_build_arguments(build: ArgumentParser, formats: Sequence[Format]) -> None:
    build.usage = "%(prog)s [SOURCE] [-o DIR] [options]"  # The list of all flags would hide the examples.
    add = build.add_argument
    add("source", metavar="SOURCE", nargs="?", help="a model's file, folder or URL, or a glob of checkpoints")
    add("-o", "--output", metavar="DIR", help=f"default: {DEFAULT_OUTPUT}")
    add("--config", metavar="FILE", help=f"settings; flags win (default without SOURCE: {CONFIG_NAME})")
    add("--model", metavar="NAME", action="append", help="only this [models.NAME] of that file; repeatable")
    groups: dict[str, list[Option[Any]]] = {}
    for option in declared_by(formats).values():
        if option is not Options.quiet:  # Every command has that already.
            groups.setdefault(_group_of(option, formats), []).append(option)
    for title, options in groups.items():
        add_options(build.add_argument_group(title).add_argument, options)
    add = build.add_argument_group("watching").add_argument
    add("--watch", action=BooleanOptionalAction, help="build now, and after each change to the source")
    add_options(add, WATCH_OPTIONS)
    build.epilog = (
        f"targets: {', '.join(registry.target_names(*formats))} (default: {registry.DEFAULT_TARGET})"
    )


def _group_of(option: Option[Any], formats: Sequence[Format]) -> str:
    """The heading under which --help lists it."""
    if option in (*_READING, Options.input_node, Options.output_node) or any(
        option in owner.reading_options for owner in formats
    ):
        return "how the source is read"
    if option in (Options.lora, Options.average):
        return "what is merged into it"
    if option in COMMON_OPTIONS:
        is_output = option.decides_output or option in (Options.obfuscate, Options.name_map)
        return "what is written" if is_output else "how it runs"
    owners = sorted(owner.name for owner in formats if option in owner.writing_options)
    return f"target{'s' * (len(owners) > 1)} {' and '.join(owners)}"
