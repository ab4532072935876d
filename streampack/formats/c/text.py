"""Spelling bytes, numbers and the tag in C."""

from collections.abc import Sequence

from streampack.core.errors import UsageError

_BLOCK = 4000  # C99 promises string literals of 4,095 characters
_LINE = 50

# Octal always takes three digits, so it cannot swallow the next character. '?' could start a trigraph.
_ESCAPES = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in range(256)
]
_PLAIN = bytes(byte for byte, escape in enumerate(_ESCAPES) if len(escape) == 1)
_BREAK = chr(256)  # No byte is this.

_RESERVED = {
    "is a keyword of C or C++": """
        alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
        class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
        continue decltype default delete do double dynamic_cast else enum explicit export extern false float
        for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
        or_eq private protected public register reinterpret_cast requires restrict return short signed
        sizeof static static_assert static_cast struct switch template this thread_local throw true try
        typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
    """,
    "would hide a system header": """
        alloca assert complex ctype dirent dlfcn endian errno fcntl features fenv inttypes limits locale
        malloc math memory pthread sched setjmp signal stdarg stdbool stddef stdint stdio stdlib string
        strings time uchar unistd wchar wctype
    """,
    "is a name that CMake reserves": """
        all clean debug edit_cache general help install optimized package preinstall rebuild_cache test
    """,
    "would repeat a POSIX function, such as shm_open": "iconv mq sem shm",
}


def check_tag(tag: str) -> None:
    faults = [fault for fault, words in _RESERVED.items() if tag in words.split()]
    if tag.upper() in ("F", "R", "W", "X", "ORT"):
        faults = [f"would define {tag.upper()}_OK, as POSIX or ONNX Runtime does"]
    if not tag.isidentifier() or tag.startswith("_"):
        faults = ["is not a C identifier that starts with a letter"]
    if faults:
        raise UsageError(f"--tag {tag!r} {faults[0]}; the files and symbols are named after the tag")


def string_literal(content: bytes | str) -> str:
    encoded = content.encode() if isinstance(content, str) else content
    text = encoded.decode("latin-1")
    return f'"{text.translate(_ESCAPES) if encoded.translate(None, _PLAIN) else text}"'


def string_lines(content: bytes | str) -> str:
    starts = range(0, len(content), _LINE)
    if not (content and isinstance(content, bytes)):
        return "\n".join(string_literal(content[start : start + _LINE]) for start in starts)
    # A graph's wiring has megabytes. One replacement for each kind of byte is much quicker than `translate`.
    text = content.decode("latin-1")
    text = _BREAK.join([text[start : start + _LINE] for start in starts]).replace("\\", _ESCAPES[ord("\\")])
    for byte in set(content.translate(None, _PLAIN + b"\\")):
        text = text.replace(chr(byte), _ESCAPES[byte])
    return '"' + text.replace(_BREAK, '"\n"') + '"'


def number_lines(numbers: Sequence[int]) -> str:
    return "\n".join(
        ", ".join(map(str, numbers[start : start + 16])) + "," for start in range(0, len(numbers), 16)
    )


def blocks(content: bytes) -> list[bytes]:
    return [content[start : start + _BLOCK] for start in range(0, len(content), _BLOCK)]
