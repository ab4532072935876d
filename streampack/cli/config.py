"""streampack.toml: the settings of one build, or of several, for a command that names no source."""

import os
import re
from pathlib import Path
from typing import Any

from streampack.commands.build import DEFAULT_OUTPUT
from streampack.commands.watching.options import WATCH_OPTIONS
from streampack.core.errors import UsageError, name_some, os_errors_as
from streampack.core.option import boolean, is_url
from streampack.core.option_table import option_table, parse_options
from streampack.core.spelling import suggestion

CONFIG_NAME = "streampack.toml"
_WATCH_KEYS = [option.name for option in WATCH_OPTIONS]
_OWN_KEYS = ("source", "output", "watch", *_WATCH_KEYS)

# The settings of each build, by the name of its model. That is empty unless the file has [models.NAME].
Builds = dict[str, dict[str, Any]]


def config_path(flags: dict[str, Any]) -> Path | None:
    if flags["config"] is not None:
        return Path(flags["config"])
    if flags["source"] is not None and not flags["model"]:
        return None
    if not os.path.lexists(CONFIG_NAME):
        wanted = "--model names a model" if flags["model"] else "name a SOURCE, or set 'source'"
        raise UsageError(f"{wanted} in {CONFIG_NAME}; the current folder has no such file")
    return Path(CONFIG_NAME)


def builds(flags: dict[str, Any], config: Path | None) -> Builds:
    """The file's settings under the flags, for the models that --model names, or else for all."""
    given = {
        key: value for key, value in flags.items() if value is not None and key not in ("config", "model")
    }
    models = _read(config) if config else {"": {}}
    for name in flags["model"] or ():
        if "" in models:
            raise UsageError(f"--model {name!r}: {config} has no [models.NAME] tables")
        if name not in models:
            hint = suggestion(name, models) or f"; it has {name_some(list(models), 10)}"
            raise UsageError(f"--model {name!r}: {config} has no such model{hint}")
    chosen = {
        name: _merged(settings, given, f"{config}: [models.{name}]" if name else str(config))
        for name, settings in models.items()
        if not flags["model"] or name in flags["model"]
    }
    # A build would also replace the output of a model that is not chosen.
    _refuse_shared("output", models | chosen, config)
    for key in ("report", "name_map", "depfile"):
        _refuse_shared(key, chosen, config)
    return chosen


def _merged(from_file: dict[str, Any], given: dict[str, Any], where: str) -> dict[str, Any]:
    """Unless `watch` is true, `ready` is the only watch option left."""
    settings = {"output": DEFAULT_OUTPUT, "watch": False} | from_file | given
    if "source" not in settings:
        raise UsageError(f"{where} does not set 'source'; add source = \"PATH\", or name a SOURCE")
    if ("check" in given or "dry_run" in given) and "watch" not in given:
        settings["watch"] = False
    if not settings["watch"]:
        for key in _WATCH_KEYS:
            if key in given:
                raise UsageError(f"--{key.replace('_', '-')} needs --watch")
            if key != "ready":
                settings.pop(key, None)
    return settings


def _refuse_shared(key: str, models: Builds, config: Path | None) -> None:
    owners: dict[str, str] = {}
    for name, settings in models.items() if len(models) > 1 else ():
        if (path := settings.get(key)) and (other := owners.setdefault(os.path.realpath(path), name)) != name:
            raise UsageError(
                f"{config}: the models {other!r} and {name!r} have the same {key.replace('_', ' ')}, {path}; "
                "give each its own"
            )


def _read(path: Path) -> Builds:
    import tomllib

    with os_errors_as(UsageError, f"cannot read {path}"):
        content = path.read_bytes()
    try:
        return _models(tomllib.loads(content.decode("utf-8-sig")), path.parent)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {str(error).removeprefix('--')}") from None


def _models(table: dict[str, Any], folder: Path) -> Builds:
    defaults = _normalized(table, "models")
    if (tables := defaults.pop("models", None)) is None:
        return {"": _settings({"output": DEFAULT_OUTPUT} | defaults, folder)}
    if not (isinstance(tables, dict) and tables and all(isinstance(own, dict) for own in tables.values())):
        raise UsageError("models: expected a table [models.NAME] for each model")
    models = {}
    for name, own in tables.items():
        # The name is also that of the default output folder.
        if not re.fullmatch(r"\w[\w .+-]*", name):
            raise UsageError(f"{name!r} cannot name a model; use letters, digits, '-' and '_'")
        try:
            if "watch" in (own := _normalized(own)):
                raise UsageError(
                    "'watch' holds for all models, so it stands at the top; --model chooses some"
                )
            models[name] = _settings({"output": f"{DEFAULT_OUTPUT}/{name}"} | defaults | own, folder)
        except UsageError as error:
            raise UsageError(f"[models.{name}]: {str(error).removeprefix('--')}") from None
    return models


def _normalized(table: dict[str, Any], *more_keys: str) -> dict[str, Any]:
    """With each key as a Python keyword."""
    settings: dict[str, Any] = {}
    own_keys = (*_OWN_KEYS, *more_keys)
    keys = {written: written.lower().replace("-", "_") for written in table}
    options = option_table(key for key in keys.values() if key not in own_keys)
    for written, key in keys.items():
        value = table[written]
        if key not in options and key not in own_keys:
            hint = ""
            if isinstance(value, dict) and more_keys:
                hint = "; settings stand at the top, in no [table], or under [models.NAME]"
            elif isinstance(value, dict):
                hint = "; put quotes around a model's name that has a dot"
            raise UsageError(f"unknown key {written!r}{suggestion(key, [*own_keys, *options]) or hint}")
        if key in settings:
            raise UsageError(f"{written!r} is set twice")
        settings[key] = value
    return settings


def _settings(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Checks them, and joins their paths to the folder."""
    options = option_table(key for key in settings if key not in _OWN_KEYS)
    paths = {option.name: option for option in (*options.values(), *WATCH_OPTIONS) if option.is_path}
    for key in settings.keys() & {"source", "output", *paths}:
        value = settings[key]
        is_list = key in paths and isinstance(paths[key].default, tuple) and isinstance(value, list | dict)
        # Between double quotes, a Windows path's backslashes turn into control characters.
        for text in value if is_list else [value]:
            if not isinstance(text, str) or not re.fullmatch(r"[^\0-\x1f]+", text):
                raise UsageError(f"{key}: expected a path in quotes, with forward slashes, not {text!r}")
        if key == "source" and is_url(value):
            continue
        settings[key] = (
            paths[key].relative_to(folder, value) if key in paths else str(folder / os.path.expanduser(value))
        )
    boolean("watch", settings.get("watch", False))
    # The key and --compute may still come from a flag.
    checked = (settings.keys() & options.keys()) - {"obfuscate", "name_map", "keep_f32"}
    parse_options({key: settings[key] for key in checked})
    return settings
