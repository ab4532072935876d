"""Reading a pickle as data. Nothing is imported or called: a class or a call becomes a record.

Python's own unpickler with harmless classes is not enough: a damaged length or memo index makes
it allocate gigabytes, and a deeply nested key crashes it.
"""

import io
import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, NamedTuple
from warnings import catch_warnings

MAX_OPCODES = 10_000_000  # a tensor takes about 30
MAX_STACK = 1_000_000
_LONGEST_TEXT = 64 << 10


class PickleError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(frozen=True, slots=True)
class LongString:
    """A long string, left in the file."""

    offset: int
    size: int
    # None if the stored bytes are the value as they are.
    encoding: str | None = None


@dataclass(eq=False, slots=True, repr=False)
class Record:
    """A call that was not made, with the state, items and entries that the pickle gives its result."""

    maker: Any
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True, repr=False)
class Persistent:
    """A reference to something that is stored outside the pickle."""

    identity: Any


@dataclass(eq=False, slots=True, repr=False)
class OpaqueKey:
    """A dictionary's key that is not safe to hash."""

    value: Any


class Loaded(NamedTuple):
    value: Any
    references: list[Persistent]


_SCALARS = (str, int, float, bytes, type(None))
# How many bytes give a string's length, and its encoding. Python 2's strings are Latin-1, by custom.
_STRINGS = {
    "SHORT_BINUNICODE": (1, "utf-8"),
    "BINUNICODE": (4, "utf-8"),
    "BINUNICODE8": (8, "utf-8"),
    "SHORT_BINSTRING": (1, "latin-1"),
    "BINSTRING": (4, "latin-1"),
    "SHORT_BINBYTES": (1, None),
    "BINBYTES": (4, None),
    "BINBYTES8": (8, None),
    "BYTEARRAY8": (8, None),
    "LONG4": (4, None),  # no shape or key is that large, so its value is of no use
}
# Protocol 0 has a line for a string: how many quotes stand on either side, and its encoding.
_LINES = {"STRING": (1, "unicode-escape"), "UNICODE": (0, "raw-unicode-escape")}
_NUMBERS = ("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT")


def load(stream: IO[bytes], end: int, longest_text: int = _LONGEST_TEXT) -> Loaded:
    """Parse one pickle, from the stream's position up to `end` at most."""
    try:
        return _Machine(stream, end, longest_text).run()
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise PickleError(f"it is truncated or damaged near its byte {stream.tell()}") from error


class _Machine:
    def __init__(self, stream: IO[bytes], end: int, longest_text: int) -> None:
        self._stream, self._end, self._longest_text = stream, end, longest_text
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._references: list[Persistent] = []

    def run(self) -> Loaded:
        actions = self._actions()
        table = {
            opcode.code.encode("latin-1"): (
                actions[opcode.name],
                opcode.arg.reader if opcode.arg and opcode.name not in (*_STRINGS, *_LINES) else None,
            )
            for opcode in pickletools.opcodes
            if opcode.name in actions
        }
        stream, stack, marks = self._stream, self._stack, self._marks
        for _ in range(MAX_OPCODES):
            if (code := stream.read(1)) == b".":
                return Loaded(stack.pop(), self._references)
            action, read_argument = table[code]
            action(read_argument(stream)) if read_argument else action()
            if len(stack) + len(marks) > MAX_STACK:
                raise PickleError(f"it nests or lists more than the limit of {MAX_STACK:,} values at once")
        raise PickleError(f"it has more than the limit of {MAX_OPCODES:,} instructions")

    def _actions(self) -> dict[str, Callable[..., Any]]:
        stack, memo = self._stack, self._memo
        push, take, marked = stack.append, self._take, self._marked

        def remember(index: int) -> None:
            memo[index] = stack[-1]

        def read_string(width: int, encoding: str | None) -> Callable[[], None]:
            return lambda: push(self._string(width, encoding))

        def call(maker: Any, *arguments: Any) -> None:
            push(Record(maker, arguments))

        return {
            **dict.fromkeys(_NUMBERS, push),
            **{name: partial(self._line, *form) for name, form in _LINES.items()},
            **{name: read_string(*form) for name, form in _STRINGS.items()},
            **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT"), remember),
            **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), lambda index: push(memo[index])),
            **dict.fromkeys(("PROTO", "FRAME"), lambda _: None),
            **dict.fromkeys(("EMPTY_LIST", "EMPTY_SET"), lambda: push([])),
            **dict.fromkeys(("LIST", "FROZENSET"), lambda: push(marked())),
            **dict.fromkeys(("APPENDS", "ADDITEMS"), lambda: self._append(marked())),
            **dict.fromkeys(("REDUCE", "NEWOBJ"), lambda: push(Record(*take(2)))),
            **dict.fromkeys(("EXT1", "EXT2", "EXT4"), lambda code: push(Global("copyreg", str(code)))),
            "MEMOIZE": lambda: remember(len(memo)),
            "NONE": lambda: push(None),
            "NEWTRUE": lambda: push(True),
            "NEWFALSE": lambda: push(False),
            "MARK": lambda: self._marks.append(len(stack)),
            "POP": lambda: self._marks.pop() if self._marks[-1:] == [len(stack)] else stack.pop(),
            "POP_MARK": marked,
            "DUP": lambda: push(stack[-1]),
            "EMPTY_TUPLE": lambda: push(()),
            "TUPLE": lambda: push(tuple(marked())),
            "TUPLE1": lambda: push(tuple(take(1))),
            "TUPLE2": lambda: push(tuple(take(2))),
            "TUPLE3": lambda: push(tuple(take(3))),
            "APPEND": lambda: self._append(take(1)),
            "EMPTY_DICT": lambda: push({}),
            "DICT": lambda: push(_entries(marked())),
            "SETITEM": lambda: self._set(take(2)),
            "SETITEMS": lambda: self._set(marked()),
            "GLOBAL": lambda text: push(Global(*text.split(" ", 1))),
            "STACK_GLOBAL": lambda: push(Global(*map(_text, take(2)))),
            "INST": lambda text: call(Global(*text.split(" ", 1)), *marked()),
            "OBJ": lambda: call(*marked()),
            "NEWOBJ_EX": lambda: call(*take(3)),
            "BUILD": lambda: self._build(*take(1)),
            "PERSID": self._refer,
            "BINPERSID": lambda: self._refer(*take(1)),
        }

    def _take(self, count: int) -> list[Any]:
        return self._above(len(self._stack) - count)

    def _marked(self) -> list[Any]:
        return self._above(self._marks.pop())

    def _above(self, height: int) -> list[Any]:
        if height < (self._marks[-1] if self._marks else 0):
            raise IndexError
        values = self._stack[height:]
        del self._stack[height:]
        return values

    def _string(self, width: int, encoding: str | None) -> str | bytes | LongString:
        size = int.from_bytes(self._stream.read(width), "little")
        if size <= self._longest_text:
            content = self._stream.read(size)
            return content.decode(encoding, "surrogatepass") if encoding else content
        if (offset := self._stream.tell()) + size > self._end:
            raise IndexError
        self._stream.seek(size, io.SEEK_CUR)
        return LongString(offset, size, None if encoding == "latin-1" else encoding)

    def _line(self, quote: int, encoding: str) -> None:
        offset, line = self._stream.tell(), self._stream.readline(self._longest_text)
        if line.endswith(b"\n"):
            with catch_warnings(action="ignore"):  # about escapes that Python does not know
                self._stack.append(line[quote : -1 - quote].decode(encoding))
            return
        while not line.endswith(b"\n"):
            if not (line := self._stream.readline(_LONGEST_TEXT)):
                raise IndexError
        self._stack.append(LongString(offset + quote, self._stream.tell() - offset - 1 - 2 * quote, encoding))

    def _append(self, values: list[Any]) -> None:
        target = self._stack[-1]
        (target.items if isinstance(target, Record) else target).extend(values)

    def _set(self, values: list[Any]) -> None:
        target = self._stack[-1]
        (target.entries if isinstance(target, Record) else target).update(_entries(values))

    def _build(self, state: Any) -> None:
        self._stack[-1].state = state

    def _refer(self, identity: Any) -> None:
        self._references.append(Persistent(identity))
        self._stack.append(self._references[-1])


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _entries(values: list[Any]) -> dict[Any, Any]:
    return dict(zip(map(safe_key, values[::2]), values[1::2], strict=True))


def safe_key(key: Any) -> Any:
    is_flat = isinstance(key, tuple) and len(key) <= 64 and all(isinstance(part, _SCALARS) for part in key)
    return key if isinstance(key, _SCALARS) or is_flat else OpaqueKey(key)
