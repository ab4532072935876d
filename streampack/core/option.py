"""The declaration of an option, and the parsers that many options share."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, overload

from streampack.core.errors import UsageError
from streampack.core.spelling import choose

T = TypeVar("T")
# Takes the flag's name, for messages, and what the user gave: text, or any value from TOML or Python.
Parser = Callable[[str, object], T]


class Option(Generic[T]):
    """The flag, the key in the config file, the Python keyword and the manifest's record all come from this.

    The default's type decides the flag's kind: a bool takes no value, and a tuple can be repeated.
    """

    def __init__(
        self,
        name: str,
        default: T,
        parse: Parser[T],
        help: str,
        metavar: str | None = None,
        *,
        decides_output: bool = True,
        negatable: bool = False,
        omits_default: bool = False,
    ) -> None:
        """An option that decides the output is recorded in the manifest, so its value has to suit JSON."""
        self.name, self.default, self.parse, self.help, self.metavar = name, default, parse, help, metavar
        self.decides_output = decides_output
        # Whether there is a --no-NAME, which overrides the config file.
        self.negatable = negatable
        # It is only recorded if it is set, so that the manifests from before it existed stay current.
        self.omits_default = omits_default

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_path(self) -> bool:
        """Then a config file gives it relative to its own folder."""
        return self.parse in (path_text, weighted_paths)

    def relative_to(self, folder: Path, value: object) -> str | tuple[str, ...]:
        """The parsed value of an option that `is_path`, for a user who is in this folder."""
        parsed: Any = self.parse(self.flag, value)
        if isinstance(parsed, str):
            return str(folder / os.path.expanduser(parsed))
        return tuple(text if is_url(text) else str(folder / os.path.expanduser(text)) for text in parsed)

    @overload
    def __get__(self, options: None, owner: type) -> Self: ...

    @overload
    def __get__(self, options: object, owner: type) -> T: ...

    def __get__(self, options: Any, owner: type) -> Any:
        """As an attribute of `Options`, it gives its value."""
        return self if options is None else options[self]


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"[A-Za-z][A-Za-z0-9+]+://", text) is not None


def one_of(choices: Collection[str]) -> Parser[str]:
    return lambda option, value: choose(option, value, choices)


def boolean(option: str, value: object) -> bool:
    if value not in (True, False):
        raise UsageError(f"{option}: expected true or false, not {value!r}")
    return bool(value)


def texts(option: str, value: object) -> tuple[str, ...]:
    given = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else (value,)
    if not all(isinstance(text, str) for text in given):
        raise UsageError(f"{option}: expected a string or a list of strings, not {value!r}")
    return tuple(map(str, given))


def path_text(option: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise UsageError(f"{option}: {value!r} is not a path")
    return path


def weighted_paths(option: str, value: object) -> tuple[str, ...]:
    """Each is PATH or PATH=NUMBER. A path can end like that too, so they are told apart when it is sought."""
    if isinstance(value, Mapping):
        for weight in value.values():
            if isinstance(weight, bool) or not isinstance(weight, int | float) or not abs(weight) < 1e30:
                raise UsageError(f"{option}: {weight!r} is not a finite number")
        value = [f"{path_text(option, path)}={float(weight)}" for path, weight in value.items()]
    return tuple(path_text(option, path) for path in (value if isinstance(value, list | tuple) else [value]))


def byte_size(option: str, value: object) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmg])(?:i?b)?|b)?", str(value).strip().lower())
    if not match:
        raise UsageError(f"{option}: {value!r} is not a size, such as 4096, 64M or 1G")
    return int(float(match[1]) * {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[match[2]])
