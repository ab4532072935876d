"""The options of one build. Those that every build has are declared here, and a format declares its own."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from streampack.core import parsers
from streampack.core.option import Option, boolean, one_of, path_text, texts, weighted_paths

T = TypeVar("T")

OVERFLOW_POLICIES = ("error", "clamp", "inf")


def _as_typed(option: str, value: object) -> str:
    """The valid values depend on the formats, so `parse_options` checks them."""
    return cast(str, value)


class Options:
    """`options.dtype` gives the value of a common option, and `options[OPTION]` that of any."""

    # How the source is read.
    subtree: Option[str | None] = Option(
        "subtree",
        None,
        parsers.parse_subtree,
        "read only this part of a checkpoint, and drop its prefix",
        "NAME",
    )
    raw_dtype: Option[tuple[str, ...]] = Option(
        "raw_dtype", (), parsers.parse_raw_dtypes, "of arrays saved as raw records, such as bfloat16", "DTYPE"
    )
    input_node: Option[tuple[str, ...]] = Option(
        "input_node", (), parsers.parse_nodes, "cut the graph here, or fix a shape", "NAME[=SHAPE]"
    )
    output_node: Option[tuple[str, ...]] = Option(
        "output_node", (), parsers.parse_nodes, "keep only what this needs", "NAME"
    )

    # What is merged into it. A build follows these files by their stamps, as it does the source.
    lora: Option[tuple[str, ...]] = Option(
        "lora", (), weighted_paths, "merge this adapter", "ADAPTER[=SCALE]", decides_output=False
    )
    average: Option[tuple[str, ...]] = Option(
        "average",
        (),
        weighted_paths,
        "take the weighted mean with this model; SOURCE has the weight 1",
        "OTHER[=WEIGHT]",
        decides_output=False,
    )

    # What is written.
    rename: Option[tuple[str, ...]] = Option(
        "rename",
        (),
        parsers.parse_renames,
        "rename tensors; globs see the new names",
        "REGEX=REPLACEMENT",
        omits_default=True,
    )
    target = Option("target", "", _as_typed, "the format to write", "FORMAT")
    dtype = Option(
        "dtype", "keep", _as_typed, "how float weights are stored (default: keep)", "|".join(parsers.DTYPES)
    )
    rule: Option[tuple[str, ...]] = Option(
        "rule", (), parsers.parse_rules, "beats --dtype, and the last match wins", "GLOB=DTYPE"
    )
    on_overflow = Option(
        "on_overflow",
        "error",
        one_of(OVERFLOW_POLICIES),
        "for a value too large for its dtype (default: error)",
        "|".join(OVERFLOW_POLICIES),
    )
    compute: Option[str | None] = Option(
        "compute",
        None,
        parsers.parse_compute,
        "also do the graph's arithmetic in f16; inputs and outputs keep their types",
        "f16",
    )
    keep_f32: Option[tuple[str, ...]] = Option(
        "keep_f32", (), texts, "with --compute: op types or nodes to leave", "GLOB"
    )
    include: Option[tuple[str, ...]] = Option("include", (), texts, "store only these tensors", "GLOB")
    exclude: Option[tuple[str, ...]] = Option("exclude", (), texts, "leave these tensors out", "GLOB")
    weights_only = Option("weights_only", False, boolean, "drop the graph")
    tag = Option("tag", "model", parsers.parse_tag, "names the files and C symbols (default: model)", "NAME")
    align = Option("align", 64, parsers.parse_align, "of each tensor in the data file (default: 64)", "BYTES")
    # The key must stay out of the manifest, which only records that names are hashed.
    obfuscate: Option[str | None] = Option(
        "obfuscate",
        None,
        parsers.parse_key,
        "hash the inner names with KEY, or with env:NAME; encrypts nothing",
        "KEY",
        decides_output=False,
    )
    name_map: Option[str | None] = Option(
        "name_map",
        None,
        path_text,
        "write what each obfuscated name stands for",
        "FILE",
        decides_output=False,
    )

    # How the build runs.
    incremental = Option(
        "incremental",
        False,
        boolean,
        "reuse the build in DIR; write only what changed",
        negatable=True,
        decides_output=False,
    )
    jobs = Option(
        "jobs", 0, parsers.parse_jobs, "worker threads (default: the usable cores)", "N", decides_output=False
    )
    max_memory = Option(
        "max_memory",
        64 << 20,
        parsers.parse_memory,
        "for weight buffers (default: 64M)",
        "SIZE",
        decides_output=False,
    )
    scheduler: Option[str | None] = Option(
        "scheduler",
        None,
        parsers.parse_address,
        "do the work on this dask cluster, which shares the files",
        "ADDRESS",
        decides_output=False,
    )
    no_mmap = Option(
        "no_mmap", False, boolean, "read the source by position, not through mappings", decides_output=False
    )
    no_compact = Option(
        "no_compact", False, boolean, "keep appending, however many bytes are dead", decides_output=False
    )
    dry_run = Option(
        "dry_run", False, boolean, "say what would be done, and write nothing", decides_output=False
    )
    check = Option(
        "check", False, boolean, "a dry, incremental run that exits 1 if DIR is stale", decides_output=False
    )
    report: Option[str | None] = Option(
        "report",
        None,
        path_text,
        "write a page with each tensor's size, range and error",
        "FILE.html",
        decides_output=False,
    )
    depfile: Option[str | None] = Option(
        "depfile",
        None,
        path_text,
        "write the files that were read as a make rule",
        "FILE",
        decides_output=False,
    )
    explain = Option(
        "explain", False, boolean, "give one reason for each thing rebuilt", decides_output=False
    )
    quiet = Option("quiet", False, boolean, "print only errors", negatable=True, decides_output=False)

    def __init__(self, values: Mapping[str, Any] = {}, declared: Sequence[Option[Any]] = ()) -> None:
        """`values` are parsed ones, by name. `declared` are all the options that this build knows."""
        self._values, self.declared = values, declared
        # Some are read for each of a million tensors, and a plain attribute is quicker than a descriptor.
        vars(self).update({option.name: self[option] for option in COMMON_OPTIONS})

    def __getitem__(self, option: Option[T]) -> T:
        return cast(T, self._values.get(option.name, option.default))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self._values == other._values

    def is_given(self, option: Option[Any]) -> bool:
        return option.name in self._values

    def replace(self, **values: Any) -> "Options":
        return Options({**self._values, **values}, self.declared)

    def for_output(self) -> dict[str, Any]:
        """What the manifest and the stamps record, as JSON values."""
        values = {
            option.name: self[option]
            for option in self.declared
            if option.decides_output and not (option.omits_default and self[option] == option.default)
        }
        if key := self.obfuscate:
            # Globs give names away.
            values["rule"] = [f"{keyed_hash(key, glob)}={dtype}" for glob, dtype in self.rules]
            for name in ("include", "exclude", "keep_f32"):
                values[name] = [keyed_hash(key, glob) for glob in values[name]]
            if self.rename:
                values["rename"] = [f"{keyed_hash(key, text)}=" for text in self.rename]
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    @property
    def rules(self) -> list[tuple[str, str]]:
        return [(glob, dtype) for glob, _, dtype in (rule.rpartition("=") for rule in self.rule)]

    @property
    def inputs(self) -> dict[str, tuple[int | None, ...] | None]:
        """Each --input-node, and its shape if it has one."""
        shaped = (text for text in self.input_node if not parsers.FIXED_INPUT.fullmatch(text))
        return dict(parsers.parse_input("--input-node", text) for text in shaped)

    @property
    def fixed_inputs(self) -> dict[str, float]:
        """Each --input-node that has a value in place of a shape."""
        found = filter(None, map(parsers.FIXED_INPUT.fullmatch, self.input_node))
        return {
            match[1]: float({"true": "1", "false": "0"}.get(match[2].lower(), match[2])) for match in found
        }


COMMON_OPTIONS = tuple(option for option in vars(Options).values() if isinstance(option, Option))


def keyed_hash(key: str, name: str) -> str:
    """An identifier of 80 bits. Stored builds hold these, so a change would rename everything."""
    import hmac

    return "n" + hmac.digest(os.fsencode(key), name.encode(errors="surrogatepass"), "sha256")[:10].hex()
