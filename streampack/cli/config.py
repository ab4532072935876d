"""streampack.toml: a build's settings, for a command that names no source."""

import os
import re
from pathlib import Path
from typing import Any

from streampack.commands.build import DEFAULT_OUTPUT
from streampack.commands.watching.options import WATCH_OPTIONS
from streampack.core.errors import UsageError, os_errors_as
from streampack.core.option import boolean, is_url
from streampack.core.option_table import option_table, parse_options
from streampack.core.spelling import suggestion

CONFIG_NAME = "streampack.toml"
_WATCH_KEYS = [option.name for option in WATCH_OPTIONS]
_OWN_KEYS = ("source", "output", "watch", *_WATCH_KEYS)


def config_path(flags: dict[str, Any]) -> Path | None:
    if flags["config"] is not None:
        return Path(flags["config"])
    if flags["source"] is not None:
        return None
    if not os.path.lexists(CONFIG_NAME):
        raise UsageError(
            f"name a SOURCE, or set 'source' in {CONFIG_NAME}; the current folder has no such file"
        )
    return Path(CONFIG_NAME)


def merged(flags: dict[str, Any], config: Path | None) -> dict[str, Any]:
    """The file's settings under the flags. Unless `watch` is true, `ready` is the only watch option left."""
    given = {key: value for key, value in flags.items() if value is not None and key != "config"}
    settings = {"output": DEFAULT_OUTPUT, "watch": False} | (_read(config) if config else {}) | given
    if "source" not in settings:
        raise UsageError(f"{config} does not set 'source'; add source = \"PATH\", or name a SOURCE")
    if ("check" in given or "dry_run" in given) and "watch" not in given:
        settings["watch"] = False
    if not settings["watch"]:
        for key in _WATCH_KEYS:
            if key in given:
                raise UsageError(f"--{key.replace('_', '-')} needs --watch")
            if key != "ready":
                settings.pop(key, None)
    return settings


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    with os_errors_as(UsageError, f"cannot read {path}"):
        content = path.read_bytes()
    try:
        return _settings(tomllib.loads(content.decode("utf-8-sig")), path.parent)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {str(error).removeprefix('--')}") from None


def _settings(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    keys = {written: written.lower().replace("-", "_") for written in table}
    options = option_table(key for key in keys.values() if key not in _OWN_KEYS)
    for written, key in keys.items():
        value = table[written]
        if key not in options and key not in _OWN_KEYS:
            hint = "; settings stand at the top, in no [table]" if isinstance(value, dict) else ""
            raise UsageError(f"unknown key {written!r}{suggestion(key, [*_OWN_KEYS, *options]) or hint}")
        if key in settings:
            raise UsageError(f"{written!r} is set twice")
        settings[key] = value
    settings.setdefault("output", DEFAULT_OUTPUT)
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
