"""All options, the formats' included, and turning what a user gave into `Options`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from streampack.core import registry
from streampack.core.errors import UsageError
from streampack.core.format import Format
from streampack.core.option import Option
from streampack.core.options import COMMON_OPTIONS, Options
from streampack.core.parsers import DTYPES
from streampack.core.spelling import choose_dtype, dtype_name, suggestion
from streampack.core.system import usable_cores


def declared_by(formats: Iterable[Format]) -> dict[str, Option[Any]]:
    """The common options and those of these formats, by name."""
    table = {option.name: option for option in COMMON_OPTIONS}
    for owner in formats:
        for option in (*owner.reading_options, *owner.writing_options):
            if table.setdefault(option.name, option) is not option:
                raise UsageError(f"the format {owner.name!r} declares {option.flag}, which exists already")
    return table


def option_table(names: Iterable[str]) -> dict[str, Option[Any]]:
    """The built-in options, and those of the plugins that own one of these names."""
    table = declared_by(registry.built_in())
    if unknown := set(names) - table.keys():
        owners = [plugin for plugin in registry.plugins() if unknown & declared_by([plugin]).keys()]
        table = declared_by([*registry.built_in(), *owners])
    return table


def parse_options(given: Mapping[str, Any], others: Collection[str] = ()) -> Options:
    """From keywords as a user writes them. None means the default, and `others` are skipped."""
    given = {name: value for name, value in given.items() if name not in others}
    target = registry.target(_implied_target(given) if given.get("target") is None else given["target"])
    table = option_table([*given, *declared_by([target])])
    values: dict[str, Any] = {"jobs": usable_cores()}
    for name, value in given.items():
        if name not in table:
            known = [*declared_by(registry.formats()), *others]
            raise UsageError(f"unknown option {name!r}{suggestion(name, known)}")
        if value is not None:
            values[name] = table[name].parse(table[name].flag, value)
    values.update(target=target.name, dtype=_dtype(values.get("dtype", "keep"), target))
    if "rule" in values:
        values["rule"] = tuple(_rule(rule, target) for rule in values["rule"])
    if values.get("check"):
        values.update(incremental=True, dry_run=True)
    options = target.complete(Options(values, tuple(table.values())))
    if options.name_map and not options.obfuscate:
        raise UsageError("--name-map needs --obfuscate")
    if options.keep_f32 and not options.compute:
        raise UsageError("--keep-f32 needs --compute f16")
    if options.compute and options.dtype in ("f32", "bf16"):
        raise UsageError(f"--compute f16 stores weights in f16 or int8, not with --dtype {options.dtype}")
    return options


def refuse_unused(options: Options) -> None:
    """An option of another target would silently do nothing."""
    target = registry.target(options.target)
    involves_plugin = not declared_by(registry.built_in()).keys() >= {
        option.name for option in options.declared
    }
    for owner in registry.formats() if involves_plugin else registry.built_in():
        for option in owner.writing_options:
            if options[option] != option.default and option not in target.writing_options:
                raise UsageError(f"--target {target.name} does not use {option.flag}")


def _implied_target(given: Mapping[str, Any]) -> str:
    rules = Options.rule.parse(Options.rule.flag, given["rule"]) if given.get("rule") is not None else ()
    typed = {dtype_name(given.get("dtype")), *(dtype_name(rule.rpartition("=")[2]) for rule in rules)}
    owners = (
        owner for owner in registry.built_in() if owner.rule_dtypes and not typed.isdisjoint(owner.dtypes)
    )
    return next((owner.name for owner in owners), registry.DEFAULT_TARGET)


def _dtype(typed: object, target: Format) -> str:
    """A message lists only the target's own choices, since another format can have dozens."""
    special = {
        name: owner for owner in registry.built_in() for name in owner.dtypes if name not in target.dtypes
    }
    listed = [*DTYPES, *target.dtypes, *(name for name, owner in special.items() if not owner.rule_dtypes)]
    if (dtype := dtype_name(typed)) not in special:
        dtype = choose_dtype("--dtype", typed, dict.fromkeys(listed))
    if dtype in special:
        owners = " or ".join(owner.name for owner in registry.built_in() if dtype in owner.dtypes)
        raise UsageError(f"--dtype {dtype} is for --target {owners}; {target.name} has {', '.join(DTYPES)}")
    return dtype


def _rule(rule: str, target: Format) -> str:
    glob, _, typed = rule.rpartition("=")
    return f"{glob}={choose_dtype(f'--rule {rule!r}', typed, (*DTYPES, *target.rule_dtypes))}"
