"""Reading a model's assets, and reading and changing its config.json."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from streampack.core.dtypes import BF16, F16, F32, DType
from streampack.core.errors import SourceError
from streampack.core.model import Asset, Model
from streampack.formats.huggingface.assets import CONFIG, MAX_ASSET_BYTES
from streampack.storage.files import refuse_lfs_pointer
from streampack.storage.remote.urls import lexists
from streampack.storage.sources import SourceFiles

Config = dict[str, Any]

QUANTIZATION = "quantization_config"
# transformers 5 writes the first, which wins. Older versions write the second.
_DTYPE_KEYS = "dtype", "torch_dtype"


def open_assets(paths: Mapping[str, Path], files: SourceFiles) -> dict[str, Asset]:
    """All are stamped now. One that cannot be read is only an error for a build that needs it."""
    for path in paths.values():
        try:
            files.open(path)
        except SourceError:
            if not lexists(path):  # Its checkpoint is being deleted.
                raise
    return {name: Asset(path, partial(_content, path, files)) for name, path in paths.items()}


def _content(path: Path, files: SourceFiles) -> bytes:
    if (file := files.open(path)).size > MAX_ASSET_BYTES:
        raise SourceError(f"{path} is above the limit of 128 MiB")
    with file.open() as descriptor:
        refuse_lfs_pointer(file, descriptor)
        return file.read_at(descriptor, 0, file.size)


def read_json(asset: Asset, kind: type = dict) -> Any:
    try:
        parsed = json.loads(asset.read())
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{asset.path} is truncated or not valid JSON ({error})") from None
    if not isinstance(parsed, kind):
        raise SourceError(f"{asset.path} does not have the form that transformers gives it")
    return parsed


def config_of(model: Model) -> Config:
    """A copy that the caller may change. It is empty if the model has none."""
    config: Config = read_json(model.assets[CONFIG]) if CONFIG in model.assets else {}
    return config


def with_config(model: Model, config: Config) -> Model:
    if CONFIG not in model.assets or config == config_of(model):
        return model
    return replace(
        model, assets=model.assets | {CONFIG: Asset(model.assets[CONFIG].path, lambda: as_text(config))}
    )


def as_text(config: Config) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()


def text_parts(config: Config) -> list[Config]:
    """The config itself and, for a model that also takes images or sound, that of its language model."""
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]


def setting(config: Config, key: str) -> Any:
    return next((part[key] for part in text_parts(config) if part.get(key) is not None), None)


def dtype_in(config: Config) -> DType | None:
    named = next(filter(None, (setting(config, key) for key in _DTYPE_KEYS)), None)
    return next((dtype for dtype in (F32, F16, BF16) if dtype.name == named), None)


def set_dtype(config: Config, dtype: DType) -> None:
    """transformers casts the weights to the config's dtype as it loads them."""
    for part in _with_its_parts(config):
        part |= {key: dtype.name for key in _DTYPE_KEYS if key in part}
    if "model_type" in config and not config.keys() & _DTYPE_KEYS:
        config[_DTYPE_KEYS[0]] = dtype.name


def _with_its_parts(config: Config) -> Iterator[Config]:
    yield config
    for key, part in config.items():
        if (
            isinstance(part, dict)
            and key != QUANTIZATION
            and (key.endswith("_config") or "model_type" in part)
        ):
            yield from _with_its_parts(part)
