"""Checking the values of the options that every build has."""

import os
import re
from collections.abc import Mapping

from streampack.core.errors import UsageError
from streampack.core.option import byte_size, texts
from streampack.core.spelling import choose_dtype, dtype_name

DTYPES = ("keep", "f32", "f16", "bf16", "int8")
RAW_DTYPES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
FIXED_INPUT = re.compile(r"(.+)=\s*(true|false|-?[0-9]+\.[0-9]+)\s*", re.IGNORECASE)
MAX_ALIGN = 2 << 20
MIN_MEMORY = 1 << 20


def parse_rules(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        if nested := [glob for glob, dtype in value.items() if isinstance(dtype, Mapping)]:
            raise UsageError(f"{option}: put quotes around the glob that starts with {nested[0]!r}")
        value = [f"{glob}={dtype_name(dtype)}" for glob, dtype in value.items()]
    for rule in (rules := texts(option, value)):
        if not rule.rpartition("=")[0]:
            raise UsageError(f"{option}: {rule!r} is not GLOB=DTYPE, such as 'encoder.*=f16'")
    return rules  # Their dtypes depend on the formats, so `parse_options` checks them.


def parse_renames(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{pattern}={replacement}" for pattern, replacement in value.items()]
    for text in (renames := texts(option, value)):
        pattern, _, replacement = text.rpartition("=")
        if not pattern:
            raise UsageError(f"{option}: {text!r} is not REGEX=REPLACEMENT, such as '^module\\.='")
        try:
            re.sub(pattern, replacement, "")
        except (re.error, IndexError, OverflowError, RecursionError) as error:
            raise UsageError(f"{option}: {text!r} is not valid: {error}") from None
    return renames


def parse_input(option: str, text: str) -> tuple[str, tuple[int | None, ...] | None]:
    name, has_shape, shape = text.rpartition("=")
    if not has_shape:
        return text, None
    sizes = re.split(r"\s*[,xX]\s*", shape.strip(" []()").rstrip(",")) if shape.strip(" []()") else []
    if not name or not all(re.fullmatch(r"[0-9]{1,15}|-1|\?|None", size) for size in sizes):
        raise UsageError(f"{option}: {text!r} is not NAME or NAME=SHAPE, such as 'image=?,224,224,3'")
    return name, tuple(int(size) if size.isdigit() else None for size in sizes)


def parse_nodes(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{name}={shape}" if shape is not None else name for name, shape in value.items()]
    given = texts(option, value)
    names = (
        [
            text.rpartition("=")[0] if FIXED_INPUT.fullmatch(text) else parse_input(option, text)[0]
            for text in given
        ]
        if option == "--input-node"
        else given
    )
    if len(set(names)) < len(names):
        raise UsageError(f"{option} names a node twice")
    return given


def parse_raw_dtypes(option: str, value: object) -> tuple[str, ...]:
    names = {choose_dtype(option, text, RAW_DTYPES) for text in texts(option, value)}
    if len(names - {"bfloat16"}) > 1:
        raise UsageError(f"{option}: only one type can stand for 1-byte records")
    return tuple(sorted(names))


def parse_subtree(option: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip("./"):
        raise UsageError(f"{option}: expected a name, such as state_dict, not {value!r}")
    return value


def parse_tag(option: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,63}", value, re.ASCII):
        raise UsageError(
            f"{option}: {value!r} cannot name files; use up to 64 ASCII letters, digits, '_', '.' or '-'"
        )
    return value


def parse_key(option: str, value: object) -> str:
    if isinstance(value, str) and value.startswith("env:"):
        if not (key := os.environ.get(value[4:])):
            raise UsageError(f"{option}: the environment variable {value[4:]!r} is empty or not set")
        return key
    if not isinstance(value, str) or not value:
        raise UsageError(f"{option}: expected a key, or env:NAME for the variable that holds it")
    return value


def parse_align(option: str, value: object) -> int:
    align = byte_size(option, value)
    if align.bit_count() != 1 or align > MAX_ALIGN:
        raise UsageError(f"{option}: {value!r} is not a power of two from 1 to 2M")
    return align


def parse_memory(option: str, value: object) -> int:
    size = byte_size(option, value)
    if size < MIN_MEMORY:
        raise UsageError(f"{option}: {value!r} is below the minimum of 1M; a bare number counts bytes")
    return size


def parse_jobs(option: str, value: object) -> int:
    if not re.fullmatch(r"[1-9]\d{0,5}", str(value)):
        raise UsageError(f"{option}: {value!r} is not a positive whole number")
    return int(str(value))


def parse_address(option: str, value: object) -> str | None:
    """An empty one lets a flag switch off what the config file asks for."""
    if not isinstance(value, str) or not re.fullmatch(r"(\w+://\S+|\S+:\d+)?", value.strip()):
        raise UsageError(f"{option}: {value!r} is not an address, such as tcp://head:8786")
    return value.strip() or None


def parse_compute(option: str, value: object) -> str | None:
    """f32 lets a flag switch off what the config file asks for."""
    return choose_dtype(option, value, ("f16", "f32")).removeprefix("f32") or None
