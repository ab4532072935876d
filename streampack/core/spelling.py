"""Forgiving the ways in which people type a name, and suggesting the right one for a slip."""

import re
from collections.abc import Collection, Mapping
from itertools import islice

from streampack.core.errors import UsageError

_LIBRARY = re.compile(r"(torch|numpy|np|tf|jnp|jax\.numpy|ml_dtypes)\.")
_OTHER_TYPE = re.compile(r"(u?int|float|fp?)(4|8|16|32|64)")
_DTYPE_SPELLINGS = {
    **dict.fromkeys(("float32", "fp32", "float", "single"), "f32"),
    **dict.fromkeys(("float16", "fp16", "half"), "f16"),
    "bfloat16": "bf16",
    "i8": "int8",
    "u8": "uint8",
}
# Comparing takes time for each name, and with the square of their length.
_MOST_COMPARED, _LONGEST_COMPARED = 20_000, 200


def choose(option: str, value: object, choices: Collection[str], aliases: Mapping[str, str] = {}) -> str:
    """One of the choices, in any letter case."""
    typed = str(value).strip().lower()
    meanings = {alias: meant for alias, meant in aliases.items() if meant in choices}
    if (chosen := meanings.get(typed, typed)) not in choices:
        # Another type, such as float64, is no slip of the finger.
        near = None if _OTHER_TYPE.fullmatch(typed) else nearest(typed, [*choices, *meanings])
        hint = f"; did you mean {meanings.get(near, near)!r}?" if near else ""
        raise UsageError(f"{option}: {value!r} is not one of {', '.join(choices)}{hint}")
    return chosen


def choose_dtype(option: str, value: object, choices: Collection[str]) -> str:
    """Also under the names that the array libraries use, and as their objects."""
    return choose(option, dtype_name(value), choices, _DTYPE_SPELLINGS | {"bf16": "bfloat16"})


def dtype_name(value: object) -> str:
    name = str(getattr(value, "__name__", None) or getattr(value, "name", value))
    return _LIBRARY.sub("", name.strip().lower(), count=1)


def nearest(typed: str, known: Collection[str]) -> str | None:
    from difflib import get_close_matches

    if not typed or len(typed) > _LONGEST_COMPARED:
        return None
    by_folded = {name.casefold(): name for name in islice(known, _MOST_COMPARED)}
    # People also stop early, as in "incr".
    longer = [name for name in by_folded if name.startswith(typed.casefold())]
    found = longer if len(longer) == 1 else get_close_matches(typed.casefold(), by_folded, n=1)
    return by_folded[found[0]] if found else None


def suggestion(typed: str, known: Collection[str]) -> str:
    """The end of a message, or nothing."""
    return f"; did you mean {near!r}?" if (near := nearest(typed, known)) else ""
