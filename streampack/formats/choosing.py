"""Refusing to guess among the models of a folder."""

from pathlib import Path

from streampack.core.errors import SourceError, name_some


def only_one(folder: Path, models: list[str]) -> str:
    if len(models) > 1:
        raise SourceError(f"{folder} holds several models ({name_some(models)}); name the file that you want")
    return models[0]
