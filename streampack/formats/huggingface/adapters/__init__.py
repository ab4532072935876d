"""PEFT's LoRA adapters. This module finds one, and `merging` adds it to a model."""

import json
import os
import shlex
from contextlib import suppress
from pathlib import Path

from streampack.core.errors import NoModelError, SourceError, name_some
from streampack.formats.huggingface import trainer
from streampack.formats.huggingface.assets import ADAPTER_CONFIG, assets_in
from streampack.storage.remote.urls import lexists, names_in

_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"


def locate(path: Path) -> Path:
    """The file of weights, given an adapter's folder or one of its two files."""
    if not path.is_dir():
        if not lexists(path):
            raise SourceError(f"the adapter {path} is missing")
        if ADAPTER_CONFIG not in assets_in(path.parent):
            raise _without_config(path.parent)
        return locate(path.parent) if path.name.lower() == ADAPTER_CONFIG else path
    names = {name.lower(): name for name in names_in(path)}
    if ADAPTER_CONFIG in names:
        if weights := [names[name] for name in _WEIGHTS if name in names]:
            return path / weights[0]
        raise NoModelError(f"{path} has an {ADAPTER_CONFIG}, but no {_WEIGHTS[0]}")
    # PEFT saves an adapter that has a name in a folder of that name.
    inner = (
        []
        if trainer.checkpoints_in(path)
        else [name for name in names.values() if (path / name / ADAPTER_CONFIG).is_file()]
    )
    if len(inner) > 1:
        raise SourceError(f"{path} holds several adapters ({name_some(inner)}); name the folder of one")
    if not inner:
        raise _without_config(path)
    return locate(path / inner[0])


def _without_config(folder: Path) -> NoModelError:
    return NoModelError(f"{folder} has no {ADAPTER_CONFIG}; --lora takes an adapter as PEFT saves it")


def command_for(given: Path, config: Path | None) -> str:
    """What to type instead, for a user who named an adapter as the source."""
    base = None
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        base = config and json.loads(config.read_bytes()).get("base_model_name_or_path")
    is_local = isinstance(base, str) and os.path.isdir(base)
    command = shlex.join(["streampack", "build", str(base) if is_local else "BASE", "--lora", str(given)])
    return f"run: {command}" + (f" (BASE is the folder of {base!r})" if base and not is_local else "")
