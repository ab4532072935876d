"""argparse, with our wording of errors, and flags made from options."""

import re
from argparse import Action, ArgumentParser, BooleanOptionalAction, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any, NoReturn

from streampack.core.errors import printable, shortened, without_credentials
from streampack.core.option import Option
from streampack.core.spelling import nearest


class Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # A description has examples, whose lines must stay as they are.
        super().__init__(formatter_class=RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        message = without_credentials(message)
        self.exit(2, f"streampack: error: {shortened(printable(message))}; see '{self.prog} --help'\n")

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def refuse_unknown_flags(self, words: list[str], commands: "Mapping[str, Parser]") -> None:
        """argparse would take an unknown flag's value for the source, or complain of something else first."""
        for flag in flags_in(words):
            # After one dash, "-oout" is -o with its value.
            if flag not in self.flags and (flag[:2] not in ("-o", "-h") or f"-{flag}" in self.flags):
                self.error(unknown_flag(flag, self, commands))


class CMakeFolder(Action):
    """argparse's own action for --version would wrap a long path."""

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> NoReturn:
        from streampack.formats.c import CMAKE_FOLDER

        print(CMAKE_FOLDER)
        parser.exit()


def flags_in(words: list[str]) -> list[str]:
    """A negative number is no flag."""
    starts = (word.partition("=")[0] for word in takewhile("--".__ne__, words))
    return [start for start in starts if re.fullmatch(r"--?[A-Za-z][\w-]*", start)]


def unknown_flag(flag: str, command: Parser, commands: Mapping[str, Parser]) -> str:
    if owners := [name for name, other in commands.items() if flag in other.flags]:
        return f"unrecognized arguments: {flag} is an option of {' and '.join(owners)}"
    near = nearest("--" + flag.lstrip("-").replace("_", "-"), command.flags)
    return f"unrecognized arguments: {flag}" + (f" (did you mean {near}?)" if near else "")


def add_options(add: Callable[..., object], options: Iterable[Option[Any]]) -> None:
    """An absent flag gives None, which leaves the choice to the config file or the default."""
    for option in options:
        text = option.help.replace("%", "%%")
        if isinstance(option.default, bool):
            add(
                option.flag,
                action=BooleanOptionalAction if option.negatable else "store_true",
                default=None,
                help=text,
            )
        elif isinstance(option.default, tuple):
            add(option.flag, action="append", metavar=option.metavar, help=f"{text}; repeatable")
        else:
            add(option.flag, metavar=option.metavar, help=text)
