"""Build options, checked once for the command line and the Python API alike."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from streampack.core.errors import UsageError
from streampack.core.spelling import choose, choose_dtype, suggestion

DTYPES = ("keep", "f32", "f16", "bf16", "int8")
RUNTIMES = ("cpu", "gpu", "dsp")
MACE_TARGETS = ("mace", "mace-cpp")
# They lower a graph to ops of their own, whose tensors are others than the source's.
ADAPTING_TARGETS = (*MACE_TARGETS, "barracuda")
OVERFLOW_POLICIES = ("error", "clamp", "inf")
EMBEDDINGS = ("none", "incbin", "array")
RAW_DTYPES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
PATH_OPTIONS = ("templates", "name_map", "report", "ranges")
WATCH_OPTIONS = ("quiet_period", "ready", "exec", "poll")
_FIXED = re.compile(r"(.+)=\s*(true|false|-?[0-9]+\.[0-9]+)\s*", re.IGNORECASE)
MAX_MACE_BYTES = (2 << 30) - 1
MAX_ALIGN = 2 << 20
MIN_MEMORY = 1 << 20

# The options that decide what is written. The rest only decide how.
_OUTPUT_OPTIONS = (
    "target",
    "dtype",
    "rule",
    "on_overflow",
    "include",
    "exclude",
    "weights_only",
    "tag",
    "align",
    "embed",
    "subtree",
    "raw_dtype",
    "strict_chunks",
    "max_shard_size",
    "compute",
    "keep_f32",
    "input_node",
    "output_node",
    "runtime",
    "winograd",
    "truncate_bf16",
    "net_arg",
    "text_dump",
    "id",
    "scale",
)


class Options(NamedTuple):
    target: str = "c"
    dtype: str = "keep"
    rule: tuple[str, ...] = ()
    on_overflow: str = "error"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    weights_only: bool = False
    tag: str = "model"
    align: int = 64
    embed: str = "none"
    templates: str | None = None
    obfuscate: str | None = None
    name_map: str | None = None
    jobs: int = 0
    max_memory: int = 64 << 20
    no_mmap: bool = False
    no_compact: bool = False
    incremental: bool = False
    dry_run: bool = False
    check: bool = False
    explain: bool = False
    subtree: str | None = None
    raw_dtype: tuple[str, ...] = ()
    strict_chunks: bool = False
    max_shard_size: int = 5 << 30
    compute: str | None = None
    keep_f32: tuple[str, ...] = ()
    report: str | None = None
    input_node: tuple[str, ...] = ()
    output_node: tuple[str, ...] = ()
    runtime: str | None = None
    winograd: int | None = None
    ranges: str | None = None
    truncate_bf16: bool = False
    net_arg: tuple[str, ...] = ()
    text_dump: bool = False
    id: str = ""
    scale: bool = False
    scheduler: str | None = None
    quiet: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], others: Collection[str] = ()) -> Self:
        """Options from keywords as a user writes them. None means the default; `others` are skipped."""
        values: dict[str, Any] = {"jobs": _usable_cores()}
        for name, value in given.items():
            if name in others:
                continue
            if name not in cls._fields:
                raise UsageError(f"unknown option {name!r}{suggestion(name, [*cls._fields, *others])}")
            if value is not None:
                values[name] = _PARSERS.get(name, flag)("--" + name.replace("_", "-"), value)
        if values.get("check"):
            values.update(incremental=True, dry_run=True)
        if (
            values.get("ranges")
            and values.get("dtype", "keep") == "keep"
            and values.get("target") in MACE_TARGETS
        ):
            values["dtype"] = "uint8"  # the stored options must show it, and they hold no path
        if values.get("dtype") == "uint8" and values.get("target") not in MACE_TARGETS:
            raise UsageError("--dtype uint8 is for the MACE targets; the others have int8")
        if "name_map" in values and "obfuscate" not in values:
            raise UsageError("--name-map needs --obfuscate")
        if values.get("keep_f32") and not values.get("compute"):
            raise UsageError("--keep-f32 needs --compute f16")
        if values.get("compute") and values.get("dtype") in ("f32", "bf16"):
            raise UsageError(
                f"--compute f16 stores weights in f16 or int8, not with --dtype {values['dtype']}"
            )
        return cls(**values)

    def for_output(self) -> dict[str, Any]:
        """What the manifest and the stamps record, as JSON values."""
        values = {name: getattr(self, name) for name in _OUTPUT_OPTIONS}
        if key := self.obfuscate:
            # Globs give names away.
            values["rule"] = [f"{keyed_hash(key, glob)}={dtype}" for glob, dtype in self.rules]
            for name in ("include", "exclude", "keep_f32"):
                values[name] = [keyed_hash(key, glob) for glob in values[name]]
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    @property
    def quantizes(self) -> bool:
        """Whether a MACE net is to compute in uint8."""
        asks = self.dtype in ("int8", "uint8") or self.runtime == "dsp" or self.ranges is not None
        return asks and self.target in MACE_TARGETS

    @property
    def rules(self) -> list[tuple[str, str]]:
        return [(glob, dtype) for glob, _, dtype in (rule.rpartition("=") for rule in self.rule)]

    @property
    def inputs(self) -> dict[str, tuple[int | None, ...] | None]:
        """Each --input-node, and its shape if it has one."""
        return dict(_input("--input-node", text) for text in self.input_node if not _FIXED.fullmatch(text))

    @property
    def fixed_inputs(self) -> dict[str, float]:
        """Each --input-node that has a value in place of a shape."""
        found = filter(None, map(_FIXED.fullmatch, self.input_node))
        return {
            match[1]: float({"true": "1", "false": "0"}.get(match[2].lower(), match[2])) for match in found
        }


def keyed_hash(key: str, name: str) -> str:
    """An identifier of 80 bits. Stored builds hold these, so a change would rename everything."""
    import hmac

    return "n" + hmac.digest(os.fsencode(key), name.encode(errors="surrogatepass"), "sha256")[:10].hex()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def flag(option: str, value: object) -> bool:
    if value not in (True, False):
        raise UsageError(f"{option}: expected true or false, not {value!r}")
    return bool(value)


def _texts(option: str, value: object) -> tuple[str, ...]:
    texts = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else (value,)
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{option}: expected a string or a list of strings, not {value!r}")
    return tuple(map(str, texts))


def _rules(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        if nested := [glob for glob, dtype in value.items() if isinstance(dtype, Mapping)]:
            raise UsageError(f"{option}: put quotes around the glob that starts with {nested[0]!r}")
        value = [f"{glob}={choose_dtype(option, dtype, DTYPES)}" for glob, dtype in value.items()]
    rules = []
    for rule in _texts(option, value):
        glob, _, dtype = rule.rpartition("=")
        if not glob:
            raise UsageError(f"{option}: {rule!r} is not GLOB=DTYPE, such as 'encoder.*=f16'")
        rules.append(f"{glob}={choose_dtype(f'{option} {rule!r}', dtype, DTYPES)}")
    return tuple(rules)


def _input(option: str, text: str) -> tuple[str, tuple[int | None, ...] | None]:
    name, has_shape, shape = text.rpartition("=")
    if not has_shape:
        return text, None
    sizes = re.split(r"\s*[,xX]\s*", shape.strip(" []()").rstrip(",")) if shape.strip(" []()") else []
    if not name or not all(re.fullmatch(r"[0-9]{1,15}|-1|\?|None", size) for size in sizes):
        raise UsageError(f"{option}: {text!r} is not NAME or NAME=SHAPE, such as 'image=?,224,224,3'")
    return name, tuple(int(size) if size.isdigit() else None for size in sizes)


def _nodes(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{name}={shape}" if shape is not None else name for name, shape in value.items()]
    texts = _texts(option, value)
    names = (
        [text.rpartition("=")[0] if _FIXED.fullmatch(text) else _input(option, text)[0] for text in texts]
        if option == "--input-node"
        else texts
    )
    if len(set(names)) < len(names):
        raise UsageError(f"{option} names a node twice")
    return texts


def _net_arguments(option: str, value: object) -> tuple[str, ...]:
    texts = _texts(
        option, [f"{name}={given}" for name, given in value.items()] if isinstance(value, Mapping) else value
    )
    if malformed := [text for text in texts if not re.match(r"\w+=", text, re.ASCII)]:
        raise UsageError(f"{option}: {malformed[0]!r} is not NAME=VALUE")
    return texts


def _raw_dtypes(option: str, value: object) -> tuple[str, ...]:
    names = {choose_dtype(option, text, RAW_DTYPES) for text in _texts(option, value)}
    if len(names - {"bfloat16"}) > 1:
        raise UsageError(f"{option}: only one type can stand for 1-byte records")
    return tuple(sorted(names))


def _subtree(option: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip("./"):
        raise UsageError(f"{option}: expected a name, such as state_dict, not {value!r}")
    return value


def _shard_size(option: str, value: object) -> int:
    if not (size := _size(option, value)):
        raise UsageError(f"{option}: {value!r} is not a positive size")
    return size


def _tag(option: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,63}", value, re.ASCII):
        raise UsageError(
            f"{option}: {value!r} cannot name files; use up to 64 ASCII letters, digits, '_', '.' or '-'"
        )
    return value


def _path(option: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise UsageError(f"{option}: {value!r} is not a path")
    return path


def _key(option: str, value: object) -> str:
    if isinstance(value, str) and value.startswith("env:"):
        if not (key := os.environ.get(value[4:])):
            raise UsageError(f"{option}: the environment variable {value[4:]!r} is empty or not set")
        return key
    if not isinstance(value, str) or not value:
        raise UsageError(f"{option}: expected a key, or env:NAME for the variable that holds it")
    return value


def _size(option: str, value: object) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmg])(?:i?b)?|b)?", str(value).strip().lower())
    if not match:
        raise UsageError(f"{option}: {value!r} is not a size, such as 4096, 64M or 1G")
    return int(float(match[1]) * {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[match[2]])


def _align(option: str, value: object) -> int:
    align = _size(option, value)
    if align.bit_count() != 1 or align > MAX_ALIGN:
        raise UsageError(f"{option}: {value!r} is not a power of two from 1 to 2M")
    return align


def _memory(option: str, value: object) -> int:
    size = _size(option, value)
    if size < MIN_MEMORY:
        raise UsageError(f"{option}: {value!r} is below the minimum of 1M; a bare number counts bytes")
    return size


def _jobs(option: str, value: object) -> int:
    if not re.fullmatch(r"[1-9]\d{0,5}", str(value)):
        raise UsageError(f"{option}: {value!r} is not a positive whole number")
    return int(str(value))


def _address(option: str, value: object) -> str | None:
    """An empty one lets a flag switch off what the config file asks for."""
    if not isinstance(value, str) or not re.fullmatch(r"(\w+://\S+|\S+:\d+)?", value.strip()):
        raise UsageError(f"{option}: {value!r} is not an address, such as tcp://head:8786")
    return value.strip() or None


_PARSERS: dict[str, Any] = {
    "target": lambda _, value: str(value).strip().lower(),  # the table of targets checks the name
    "dtype": lambda option, value: choose_dtype(option, value, (*DTYPES, "uint8")),
    "on_overflow": lambda option, value: choose(option, value, OVERFLOW_POLICIES),
    "rule": _rules,
    "include": _texts,
    "exclude": _texts,
    "tag": _tag,
    "align": _align,
    "embed": lambda option, value: choose(option, value, EMBEDDINGS),
    "templates": _path,
    "obfuscate": _key,
    "name_map": _path,
    "jobs": _jobs,
    "scheduler": _address,
    "max_memory": _memory,
    "subtree": _subtree,
    # f32 lets a flag switch off what the config file asks for.
    "compute": lambda option, value: choose_dtype(option, value, ("f16", "f32")).removeprefix("f32") or None,
    "keep_f32": _texts,
    "input_node": _nodes,
    "output_node": _nodes,
    "runtime": lambda option, value: choose(option, value, RUNTIMES),
    "winograd": lambda option, value: int(choose(option, value, ("0", "2", "4"))) or None,
    "ranges": _path,
    "id": lambda _, value: str(value),
    "net_arg": _net_arguments,
    "report": _path,
    "raw_dtype": _raw_dtypes,
    "max_shard_size": _shard_size,
}
