"""The small files beside a model's weights, and the values in its config."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streampack.core.errors import ConversionError, SourceError
from streampack.core.model import Asset
from streampack.formats.huggingface.config import read_json

_LARGEST_COUNT = (1 << 31) - 1
_LARGEST_REAL = 3e38


class Assets:
    def __init__(self, folder: Path, assets: Mapping[str, Asset]) -> None:
        self.folder, self._assets = folder, assets

    def path(self, name: str) -> Path:
        """An adapter's tokenizer lies in another folder than the base's config."""
        return self._assets[name].path if name in self._assets else self.folder / name

    def content(self, name: str) -> bytes | None:
        """None if there is no such file."""
        return self._assets[name].read() if name in self._assets else None

    def text(self, name: str) -> str | None:
        if (content := self.content(name)) is None:
            return None
        try:
            return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
        except UnicodeDecodeError:
            raise SourceError(f"{self.path(name)} is not UTF-8 text; save it as UTF-8") from None

    def json(self, name: str, kind: type = dict) -> Any:
        return read_json(self._assets[name], kind) if name in self._assets else None


class Config:
    """An object in config.json. A null counts as a missing key."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self.values = path, values

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def part(self, key: str) -> "Config":
        if not isinstance(values := self.get(key, {}), dict):
            raise self._wrong(key, "an object")
        return Config(self.path, values)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= _LARGEST_COUNT or value % 1:
            raise self._wrong(key, "a positive whole number")
        return int(value)

    def real(self, key: str, default: float | None = None) -> float:
        if not _is_positive(value := self.get(key, default)):
            raise self._wrong(key, "a positive number")
        return float(value)

    def reals(self, key: str, length: int) -> list[float]:
        if not (
            isinstance(values := self.get(key), list)
            and len(values) == length
            and all(map(_is_positive, values))
        ):
            raise self._wrong(key, f"a list of {length} positive numbers")
        return values

    def require(self, key: str, *allowed: object) -> None:
        """For what llama.cpp has no key for. The first value is also transformers' default."""
        if self.get(key, allowed[0]) not in allowed:
            raise self.unsupported(f"{key} is {self.get(key)!r}", " or ".join(map(repr, allowed)))

    def unsupported(self, what: str, supported: str) -> ConversionError:
        return ConversionError(f"{self.path}: {what}, and for gguf it has to be {supported}")

    def _wrong(self, key: str, expected: str) -> SourceError:
        found = "missing" if self.get(key) is None else repr(self.get(key))
        return SourceError(f"{self.path}: {key} is {found}, and should be {expected}")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < _LARGEST_REAL
